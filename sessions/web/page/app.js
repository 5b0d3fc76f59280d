// The entry point: opens the conversation in the URL, and handles the message box and keyboard.

import * as api from "./api.js";
import { Conversation } from "./conversation.js";
import { $, element, fitHeight, isTouch, showProblem, submitOnEnter } from "./dom.js";
import * as inspector from "./inspector.js";
import * as list from "./list.js";
import { confirmDeletion } from "./message.js";
import { openSettings } from "./settings.js";
import * as transcript from "./transcript.js";
import { number } from "./format.js";

const query = $("#query");
let model, modelName, current, listeners, inspectTimer;
let latestNavigation = 0; // Lets a slow load see that the user has navigated elsewhere since.

function showPane(name) {
  const wasHidden = ["#transcript", "#prompt"]
    .map((id) => $(id))
    .filter((view) => !view.clientHeight);
  document.body.dataset.pane = name;
  for (const tab of $("#tabs").children) tab.ariaPressed = String(tab.dataset.pane === name);
  for (const view of wasHidden) view.scrollTop = view.scrollHeight;
}

async function openFromUrl() {
  const params = new URLSearchParams(location.hash.slice(1));
  const uuid = params.get("uuid");
  const navigation = ++latestNavigation;
  showProblem(null);
  list.markOpen(uuid);
  let conversation = uuid ? Conversation.named(uuid) : null;
  try {
    await conversation?.load();
  } catch (error) {
    conversation = null;
    const message =
      error.error === "not_found" ? `There is no conversation named “${uuid}”.` : error.message;
    if (navigation === latestNavigation) showProblem({ message });
  }
  if (navigation !== latestNavigation) return;

  listeners?.abort();
  const { signal } = (listeners = new AbortController());
  current = conversation;
  document.body.classList.toggle("open", Boolean(current));
  document.title = current ? `${uuid} · Sessions` : "Sessions";
  showPane(current ? "chat" : "list");
  inspector.clear();
  if (!current) return inspect();
  $("#title").textContent = $("#title").title = uuid;
  current.addEventListener("change", drawChange, { signal });
  current.addEventListener("turn", drawTurn, { signal });
  current.addEventListener("text", transcript.drawText, { signal });
  drawComposer();
  if (!isTouch) query.focus();
  await transcript.show(current, Number(params.get("message")));
  inspect();
}

function inspect() {
  if (current) inspector.inspect(current, model);
  const name = current?.details.settings.model || undefined;
  if (name === modelName) return;
  modelName = name;
  api.modelOf(current).then((found) => {
    if (name !== modelName) return;
    showModel(found);
    inspect();
  }, showProblem);
}

function showModel(found) {
  model = found;
  $("#model").replaceChildren(
    element("b", {}, model.model),
    `${model.type} · ${number(model.context_length)} tokens`,
  );
}

function drawComposer() {
  if (query.value !== current.draft) query.value = current.draft;
  fitHeight(query);
  const hadFocus = $("#composer").contains(document.activeElement);
  $("#send").hidden = Boolean(current.turn);
  $("#stop").hidden = !current.turn;
  if (hadFocus && !isTouch) query.focus();
}

function drawTurn() {
  drawComposer();
  transcript.show(current);
  inspect();
}

function drawChange() {
  // Announce the complete reply to screen readers, not each streamed piece.
  const last = current.messages.at(-1);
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
  if (current.turn || !line.trim()) return;
  showProblem(null);
  Object.assign(current, { draft: "", loadsAllMessages: false });
  current.say(line).catch(showProblem);
};
submitOnEnter(query);
query.oninput = () => {
  current.draft = query.value;
  fitHeight(query);
  clearTimeout(inspectTimer);
  inspectTimer = setTimeout(inspect, 200);
};

const stop = () => current?.stop().catch(showProblem);
$("#stop").onclick = stop;
$("#new").onclick = $("#start").onclick = () => openSettings().catch(showProblem);
$("#open-settings").onclick = () => openSettings(current).catch(showProblem);
$("#problem button").onclick = () => showProblem(null);
$("#delete").onclick = () =>
  confirmDeletion(`Delete “${current.uuid}”?`, async () => {
    await current.remove();
    location.hash = "";
  });
for (const tab of $("#tabs").children) tab.onclick = () => showPane(tab.dataset.pane);
// A link to the open conversation fires no hashchange, but a phone must still switch to the chat.
$("#list").onclick = ({ target }) => {
  if (target.closest("a")?.href === location.href) openFromUrl().catch(showProblem);
};

addEventListener("keydown", (event) => {
  if ($("dialog[open]") || event.ctrlKey || event.metaKey || event.altKey || event.isComposing)
    return;
  if (event.key === "Escape") {
    if (current?.turn) stop();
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

await api.get("model").then(showModel, (error) => {
  showProblem(error);
  throw error;
});

addEventListener("hashchange", () => {
  openFromUrl().catch(showProblem);
  list.refresh();
});
// Other clients may have added messages while this window was in the background.
addEventListener("focus", () => {
  if (current && !current.turn) current.refresh().catch(showProblem);
  else list.refresh();
});
list.refresh();
openFromUrl().catch(showProblem);
