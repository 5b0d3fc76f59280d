// The entry point: opens the conversation in the URL, and redraws the views when it changes.
//
// conversation.js is the one model: what the server holds, what is in progress, and unsaved work.
// follow.js and preview.js keep it in step with the server. turns.js and actions.js make changes,
// each with a condition that names what the user saw. The views update their nodes in place.

import * as actions from "./actions.js";
import { openBots } from "./bots.js";
import * as catalog from "./catalog.js";
import * as composer from "./composer.js";
import { onChange, open, opened } from "./conversation.js";
import { confirmDeletion, leaveDialogs } from "./dialog.js";
import {
  $,
  element,
  fitHeight,
  focusMessageBox,
  guardButtons,
  setEnabled,
  setItems,
  setText,
} from "./dom.js";
import { followForever, poll, pollSoon } from "./follow.js";
import { drawForm } from "./form.js";
import { number, pluralize } from "./format.js";
import * as inspector from "./inspector.js";
import * as leftovers from "./leftovers.js";
import * as list from "./list.js";
import * as matches from "./matches.js";
import { openSummaryEditor } from "./memory.js";
import { refreshPreview } from "./preview.js";
import { hasUnsavedCreation, openCreation, openSettings } from "./settings.js";
import { setOwner } from "./storage.js";
import * as transcript from "./transcript.js";
import * as turns from "./turns.js";

const FORMS = { settings: openSettings, "summary-editor": openSummaryEditor };

/** The conversation that the views show: the open one, unless that does not exist. */
let shown = null;
let shownDetails = null;
let wasBusy = false;

function showPane(name) {
  const wasHidden = [$("#transcript"), $("#prompt")].filter((view) => !view.clientHeight);
  document.body.dataset.pane = name;
  for (const tab of $("#tabs").children) tab.ariaPressed = String(tab.dataset.pane === name);
  for (const view of wasHidden) view.scrollTop = view.scrollHeight;
  fitHeight($("#query"));
}

function openFromUrl() {
  const params = new URLSearchParams(location.hash.slice(1));
  open(params.get("uuid"));
  opened?.load().then(pollSoon);
  showPane(shown ? "chat" : "list");
  if (!shown) return;
  const messageId = Number(params.get("message"));
  transcript.show(shown, messageId);
  matches.show(shown, messageId, params.get("q"));
  focusMessageBox();
}

function draw() {
  const existing = opened?.isGone ? null : opened;
  if (existing !== shown) switchTo(existing);
  composer.drawProblem(opened?.problem ?? opened?.loadProblem);
  drawModel();
  refreshPreview();
  if (shown) {
    composer.draw(shown);
    transcript.draw();
    inspector.draw(shown);
    for (const each of [$("#open-settings"), $("#delete")]) setEnabled(each, shown.details);
    if (shown.details !== shownDetails) drawLoaded();
    if (wasBusy && !shown.isBusy) pollSoon(); // The user's own change has reordered the list.
    wasBusy = shown.isBusy;
  }
}

function switchTo(conversation) {
  if (shown) leaveDialogs();
  if (shown?.isGone) list.remove(shown.uuid);
  matches.show(null);
  shown = conversation;
  shownDetails = null;
  document.body.classList.toggle("open", Boolean(shown));
  document.title = shown ? `${shown.uuid} · Sessions` : "Sessions";
  $("#title").textContent = $("#title").title = shown?.uuid ?? "";
  showPane(shown ? "chat" : "list");
  list.draw();
  if (shown) transcript.show(shown);
}

function drawLoaded() {
  const { details, last, unsaved } = shown;
  const before = shownDetails;
  shownDetails = details;
  drawForm();
  if (before) {
    // Announce the complete reply to screen readers, not each streamed piece.
    setText($("#announcer"), last?.role === "assistant" ? last.content : "");
  } else if (!$("dialog[open]")) {
    FORMS[Object.keys(unsaved.forms)[0]]?.(shown);
  }
}

function drawModel() {
  const name = shown?.details?.settings.model;
  catalog.requestInfo(name);
  const info = catalog.infoOf(name);
  const about = info ? `${info.type} · ${number(info.context_length)} tokens` : "";
  const parts = [
    ["b", info?.model ?? name],
    ["span", about],
  ];
  setItems($("#model"), parts, ([tag, text]) => element(tag, {}, text));
}

function askToDelete(conversation) {
  const seen = conversation.details;
  let warnedOf;
  function check() {
    const { created, updated } = conversation.details;
    // One warning covers later messages, or a conversation with a busy bot could never be deleted.
    if (updated === seen.updated || created === warnedOf) return;
    warnedOf = created;
    throw new Error(
      "The conversation has changed since you chose this. Delete it, with all that is added?",
    );
  }
  const detail = `It has ${pluralize(seen.message_count, "message")}.`;
  confirmDeletion(`Delete “${conversation.uuid}”?`, detail, async (signal) => {
    await actions.deleteConversation(conversation, { check, signal });
    if (conversation === opened) location.hash = "";
  });
}

function onKey(event) {
  const { key, target } = event;
  if ($("dialog[open]") || event.ctrlKey || event.metaKey || event.altKey || event.isComposing)
    return;
  if (key === "Escape" && shown && !event.repeat && !target.closest("#list-pane")) {
    if (shown.turn) composer.stop();
    else if (target === $("#query")) $("#transcript").focus();
  } else if (key === "/" && !target.matches("input, textarea")) {
    event.preventDefault();
    showPane("list");
    $("#search").focus();
    $("#search").select();
  } else if (/^\S$/u.test(key) && target.matches("#transcript, #transcript :not(textarea)")) {
    $("#query").focus(); // Or the line's first space would press the focused button, such as Undo.
  }
}

guardButtons();
try {
  setOwner((await poll({ limit: 1 })).owner);
  await catalog.refresh();
} catch (error) {
  composer.drawProblem(error);
  throw error;
}

onChange(draw);
catalog.onChange(drawModel);
catalog.onChange(drawForm);
addEventListener("keydown", onKey);
addEventListener("hashchange", openFromUrl);
for (const tab of $("#tabs").children) tab.onclick = () => showPane(tab.dataset.pane);
for (const each of [$("#new"), $("#start")]) {
  each.onclick = openCreation;
  setEnabled(each, true);
}
$("#open-bots").onclick = openBots;
setEnabled($("#open-bots"), true);
$("#open-settings").onclick = () => openSettings(shown);
$("#delete").onclick = () => askToDelete(shown);
// A link to the present URL fires no hashchange, but the user may have moved away from its target.
addEventListener("click", ({ target }) => {
  if (target.closest("a")?.href === location.href) openFromUrl();
});

leftovers.draw();
turns.resume();
openFromUrl();
if (hasUnsavedCreation()) openCreation();
followForever();
