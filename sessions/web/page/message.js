// Renders one message, with its actions.

import * as api from "./api.js";
import { linkTo } from "./conversation.js";
import { $, button, element, fitHeight, openDialog, showProblem, submitOnEnter } from "./dom.js";
import { pluralize, number, speaker, speed, time } from "./format.js";
import { whyButton } from "./provenance.js";

const FINISH_REASON_LABELS = { length: "cut at the token limit", cancelled: "stopped" };

const collapsible = (title, text) =>
  element("details", {}, element("summary", {}, title), element("div", { dir: "auto" }, text));

export function bubble(message) {
  return element(
    "article",
    { className: `message ${message.role}`, tabIndex: -1 },
    element(
      "header",
      {},
      element("b", {}, speaker(message)),
      message.created && time(message.created),
      message.pinned && element("span", { className: "tag" }, "Pinned"),
    ),
    message.reasoning && collapsible("Reasoning", message.reasoning),
    element("p", { className: "content", dir: "auto" }, message.content?.trim()),
    ...(message.tool_calls ?? []).map((call) =>
      collapsible(`Calls ${call.function.name}`, call.function.arguments),
    ),
  );
}

/** Updates the bubble of a streaming reply. Its reasoning is open until the answer starts. */
export function updateStreaming(node, { text, reasoning }) {
  const content = $(".content", node);
  content.textContent = text.trimStart();
  if (!reasoning) return $("details", node)?.remove();
  if (!$("details", node)) content.before(collapsible("Reasoning"));
  const details = $("details", node);
  $("div", details).textContent = reasoning;
  // Open or close it only when the phase changes, so that the user's own choice stays.
  const phase = text ? "answer" : "thought";
  if (details.dataset.phase !== phase) details.open = phase === "thought";
  details.dataset.phase = phase;
}

export function storedMessage(conversation, message) {
  const node = bubble(message);
  const actions = element(
    "span",
    { className: "actions" },
    message.provenance && whyButton(conversation, message.provenance),
    button("Edit", () => edit(conversation, message, node), "quiet edit"),
    button("Fork", () => fork(conversation, message)),
    button("Delete", () => confirmDeletion("Delete this message?", remove)),
  );
  const remove = () => conversation.change("DELETE", `/messages/${message.id}`);
  $("header", node).append(actions);
  if (message.stats) node.append(element("footer", {}, formatStats(message.stats)));
  node.dataset.id = message.id;
  return node;
}

export function confirmDeletion(question, remove) {
  $("#confirm-title").textContent = question;
  openDialog($("#confirm"), remove);
}

function formatStats(stats) {
  const parts = [
    pluralize(stats.tokens, "token"),
    `${speed(stats)} tokens/s`,
    `${number(stats.cached_tokens)} of ${number(stats.prompt_tokens)} cached`,
    FINISH_REASON_LABELS[stats.finish_reason],
  ];
  return parts.filter(Boolean).join(" · ");
}

function edit(conversation, message, node) {
  if ($("form", node)) return $("textarea", node).focus();
  const text = element("textarea", {
    value: message.content,
    ariaLabel: "Edit message",
    dir: "auto",
    rows: 1,
  });
  const original = text.value; // A textarea normalizes CRLF, which must not count as an edit.
  const buttons = [
    button("Cancel", close, ""),
    element("button", { className: "primary" }, "Save"),
  ];
  const form = element("form", {}, text, element("footer", {}, ...buttons));

  function close() {
    form.remove();
    $(`[data-id="${message.id}"] .edit`)?.focus();
  }

  form.onkeydown = (event) => {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    close();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    if (text.value === original) return close();
    showProblem(null);
    conversation
      .change("PATCH", `/messages/${message.id}`, { content: text.value })
      .then(close, showProblem);
  };
  text.oninput = () => fitHeight(text);
  submitOnEnter(text);
  $(".content", node).after(form);
  fitHeight(text);
  text.focus();
}

function fork(conversation, message) {
  const name = $("#fork input");
  name.value = `${conversation.uuid}-fork`;
  openDialog($("#fork"), async () => {
    const uuid = name.value.trim() || null;
    if (uuid) api.sessionPath(uuid); // Throws for a name that the page could not open.
    const copy = await api.change("POST", api.sessionPath(conversation.uuid, "/fork"), {
      at: message.id,
      uuid,
    });
    location.hash = linkTo(copy.uuid);
  });
  name.select();
}
