// The messages of the open conversation. Only a stretch of a long one is drawn.

import { $, button, element, followingEnd, setChildren, showProblem } from "./dom.js";
import { bubble, storedMessage } from "./message.js";
import { counted } from "./wording.js";

const STRETCH = 100;
const view = $("#transcript");
const windowEdge = element("p", { className: "window-edge" }, "The model’s window starts here");
let conversation, stretch, dropped, growing;
let drawn = new Map();

/** Shows the end of a conversation, or the message with that id. */
export async function show(opened, messageId) {
  if (opened !== conversation) [drawn, dropped] = [new Map(), 0];
  conversation = opened;
  const place = () => opened.messages.findIndex((message) => message.id === messageId);
  const isSystem = opened.system.some((message) => message.id === messageId);
  if (messageId && !isSystem && place() < 0) await loadAll();
  if (opened !== conversation) return;
  // Both ends count back from the newest message, so that loading older ones moves neither.
  const after = place() < 0 ? 0 : opened.messages.length - 1 - place();
  stretch = { from: Math.max(after + STRETCH / 2, STRETCH), to: Math.max(after - STRETCH / 2, 0) };
  draw();
  view.scrollTop = view.scrollHeight;
  $(".found", view)?.classList.remove("found");
  const found = messageId && $(`[data-id="${messageId}"]`, view);
  if (!found) return;
  found.classList.add("found");
  found.scrollIntoView({ block: "center" });
}

export function markDropped(count) {
  dropped = count;
  draw();
}

export function drawText() {
  followingEnd(view, () => growing && (growing.textContent = conversation.turn.text.trimStart()));
}

export function editLastQuery() {
  [...view.querySelectorAll(".user .edit")].at(-1)?.click();
}

export function draw() {
  if (!conversation) return;
  const { system, messages, turn, unloaded } = conversation;
  const before = drawn;
  drawn = new Map();
  const kept = (key, make) => drawn.set(key, before.get(key) ?? make()).get(key);
  const stored = (message) =>
    kept(JSON.stringify(message), () => storedMessage(conversation, message));
  const wide = (label, action) =>
    kept(label, () => button(label, () => action().catch(showProblem), "quiet wide"));

  const start = Math.max(messages.length - stretch.from, 0);
  const nodes = system.filter((message) => message.content).map(stored);
  if (start + unloaded > 0)
    nodes.push(wide(`Show earlier (${counted(start + unloaded, "message")})`, showEarlier));
  messages.slice(start, messages.length - stretch.to).forEach((message, n) => {
    const position = unloaded + start + n;
    if (dropped && position === dropped) nodes.push(windowEdge);
    if (message.id === turn?.replaces) return;
    nodes.push(stored(message));
    nodes.at(-1).classList.toggle("dropped", position < dropped);
  });
  growing = null;
  if (stretch.to) {
    nodes.push(wide(`Show later (${counted(stretch.to, "message")})`, showLater));
  } else if (turn) {
    if (turn.query)
      nodes.push(kept(`query ${turn.key}`, () => bubble({ role: "user", content: turn.query })));
    nodes.push(kept(`reply ${turn.key}`, () => bubble({ role: "assistant", content: turn.text })));
    nodes.at(-1).ariaBusy = "true";
    growing = $(".content", nodes.at(-1));
  } else if (messages.length) {
    nodes.push(kept(`after ${messages.at(-1).id}`, () => lastActions(messages.at(-1))));
  } else {
    nodes.push(element("p", { className: "note" }, "Nothing has been said yet."));
  }
  const hadFocus = view.contains(document.activeElement);
  followingEnd(view, () => setChildren(view, nodes));
  if (hadFocus && !view.contains(document.activeElement)) view.focus({ preventScroll: true });
}

function lastActions(last) {
  const action = (label, run) =>
    button(
      label,
      () => {
        showProblem(null);
        run().catch(showProblem);
      },
      "",
    );
  return element(
    "p",
    { className: "last-actions" },
    last.role === "assistant"
      ? action("Regenerate", () => conversation.regenerate(last))
      : action("Answer", () => conversation.say()),
    action("Undo", () => conversation.change("POST", "/undo", {})),
  );
}

async function loadAll() {
  if (conversation.unloaded <= 0) return;
  conversation.wantsAll = true;
  await conversation.load();
}

async function showEarlier() {
  if (stretch.from + STRETCH > conversation.messages.length) await loadAll();
  const fromEnd = view.scrollHeight - view.scrollTop;
  stretch.from += STRETCH;
  draw();
  view.scrollTop = view.scrollHeight - fromEnd;
}

async function showLater() {
  const top = view.scrollTop;
  stretch.to = Math.max(stretch.to - STRETCH, 0);
  draw();
  view.scrollTop = top;
}
