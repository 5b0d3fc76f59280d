// Joins the panes: which conversation is open, the message box, and the keyboard.

import * as api from "./api.js";
import { Conversation } from "./conversation.js";
import { $, element, fitHeight, isTouch, showProblem, submitOnEnter } from "./dom.js";
import * as inspector from "./inspector.js";
import * as list from "./list.js";
import { confirmDeletion } from "./message.js";
import { openSettings } from "./settings.js";
import * as transcript from "./transcript.js";
import { number } from "./wording.js";

const query = $("#query");
let model, open, listening, typing;
let visits = 0;

function showPane(name) {
  const wasHidden = ["#transcript", "#prompt"]
    .map((id) => $(id))
    .filter((view) => !view.clientHeight);
  document.body.dataset.pane = name;
  for (const tab of $("#tabs").children) tab.ariaPressed = String(tab.dataset.pane === name);
  for (const view of wasHidden) view.scrollTop = view.scrollHeight;
}

async function followAddress() {
  const address = new URLSearchParams(location.hash.slice(1));
  const uuid = address.get("uuid");
  const visit = ++visits;
  showProblem(null);
  list.markOpen(uuid);
  let conversation = uuid ? Conversation.named(uuid) : null;
  try {
    await conversation?.load();
  } catch (error) {
    conversation = null;
    const message =
      error.error === "not_found" ? `There is no conversation named “${uuid}”.` : error.message;
    if (visit === visits) showProblem({ message });
  }
  if (visit !== visits) return;

  listening?.abort();
  const { signal } = (listening = new AbortController());
  open = conversation;
  document.body.classList.toggle("open", Boolean(open));
  document.title = open ? `${uuid} · Sessions` : "Sessions";
  showPane(open ? "chat" : "list");
  inspector.clear();
  if (!open) return;
  $("#title").textContent = $("#title").title = uuid;
  open.addEventListener("change", drawChange, { signal });
  open.addEventListener("turn", drawTurn, { signal });
  open.addEventListener("text", transcript.drawText, { signal });
  drawComposer();
  if (!isTouch) query.focus();
  await transcript.show(open, Number(address.get("message")));
  inspect();
}

const inspect = () => open && inspector.inspect(open, model);

function drawComposer() {
  if (query.value !== open.draft) query.value = open.draft;
  fitHeight(query);
  const hadFocus = $("#composer").contains(document.activeElement);
  $("#send").hidden = Boolean(open.turn);
  $("#stop").hidden = !open.turn;
  if (hadFocus && !isTouch) query.focus();
}

function drawTurn() {
  drawComposer();
  transcript.show(open);
  inspect();
}

function drawChange() {
  // For screen readers: a whole reply, not each piece of its stream.
  const last = open.messages.at(-1);
  const spoken = last?.role === "assistant" ? last.content : "";
  if ($("#announcer").textContent !== spoken) $("#announcer").textContent = spoken;
  drawComposer();
  transcript.draw();
  inspect();
  list.refresh();
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  const line = query.value;
  if (open.turn || !line.trim()) return;
  showProblem(null);
  Object.assign(open, { draft: "", wantsAll: false });
  open.say(line).catch(showProblem);
};
submitOnEnter(query);
query.oninput = () => {
  open.draft = query.value;
  fitHeight(query);
  clearTimeout(typing);
  typing = setTimeout(inspect, 200);
};

const stop = () => open?.stop().catch(showProblem);
$("#stop").onclick = stop;
$("#new").onclick = $("#start").onclick = () => openSettings().catch(showProblem);
$("#open-settings").onclick = () => openSettings(open).catch(showProblem);
$("#problem button").onclick = () => showProblem(null);
$("#delete").onclick = () =>
  confirmDeletion(`Delete “${open.uuid}”?`, async () => {
    await open.remove();
    location.hash = "";
  });
for (const tab of $("#tabs").children) tab.onclick = () => showPane(tab.dataset.pane);
// A link to what is open already changes no address, but a phone still has to leave the list.
$("#list").onclick = ({ target }) => {
  if (target.closest("a")?.href === location.href) followAddress().catch(showProblem);
};

addEventListener("keydown", (event) => {
  if ($("dialog[open]") || event.ctrlKey || event.metaKey || event.altKey || event.isComposing)
    return;
  if (event.key === "Escape") {
    if (open?.turn) stop();
    else if (event.target === query) $("#transcript").focus();
  } else if (event.key === "/" && !event.target.matches("input, textarea")) {
    event.preventDefault();
    showPane("list");
    $("#search").focus();
    $("#search").select();
  } else if (event.key === "ArrowUp" && event.target === query && !query.value) {
    event.preventDefault();
    transcript.editLastQuery();
  }
});

model = await api.get("model").catch((error) => {
  showProblem(error);
  throw error;
});
$("#model").append(
  element("b", {}, model.model),
  `${model.type} · ${number(model.context_length)} tokens`,
);

addEventListener("hashchange", () => {
  followAddress().catch(showProblem);
  list.refresh();
});
// Bots go on talking while their author is in another window.
addEventListener("focus", () => {
  if (open && !open.turn) open.refresh().catch(showProblem);
  else list.refresh();
});
list.refresh();
followAddress().catch(showProblem);
