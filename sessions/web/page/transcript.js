// The messages of the open conversation. Only part of a long conversation is rendered.

import { $, button, element, keepScrolledToEnd, setChildren, showProblem } from "./dom.js";
import { bubble, storedMessage, updateStreaming } from "./message.js";
import { pluralize } from "./format.js";

const PAGE_SIZE = 100;
const view = $("#transcript");
const windowEdge = element("p", { className: "window-edge" }, "The model’s window starts here");
let conversation, range, windowStart, streamingReply;
let drawn = new Map();

/** Shows the end of a conversation, or the message with that id. */
export async function show(opened, messageId) {
  if (opened !== conversation) {
    drawn = new Map();
    windowStart = -1;
  }
  conversation = opened;
  const messageIndex = () => opened.messages.findIndex((message) => message.id === messageId);
  const isSystem = opened.system.some((message) => message.id === messageId);
  if (messageId && !isSystem && messageIndex() < 0) await loadAll();
  if (opened !== conversation) return;
  // Both ends of the range count back from the newest message, so loading older ones keeps them.
  const after = messageIndex() < 0 ? 0 : opened.messages.length - 1 - messageIndex();
  range = {
    from: Math.max(after + PAGE_SIZE / 2, PAGE_SIZE),
    to: Math.max(after - PAGE_SIZE / 2, 0),
  };
  draw();
  view.scrollTop = view.scrollHeight;
  $(".found", view)?.classList.remove("found");
  const found = messageId && $(`[data-id="${messageId}"]`, view);
  if (!found) return;
  found.classList.add("found");
  found.scrollIntoView({ block: "center" });
}

/** Marks the window's start, at this index of the loaded messages. -1: nowhere. */
export function markWindow(index) {
  windowStart = index < 0 ? -1 : conversation.unloaded + index; // Survives loading older messages.
  draw();
}

export function drawText() {
  keepScrolledToEnd(view, () => {
    if (streamingReply) updateStreaming(streamingReply, conversation.turn);
  });
}

export function editLastQuery() {
  [...view.querySelectorAll(".user .edit")].at(-1)?.click();
}

export function draw() {
  if (!conversation) return;
  const { system, messages, turn, unloaded, pinnedIds } = conversation;
  const edge = windowStart - unloaded;
  const isDropped = (message, index) => index < edge && !pinnedIds.has(message.id);
  const before = drawn;
  drawn = new Map();
  const cached = (key, make) => drawn.set(key, before.get(key) ?? make()).get(key);
  const stored = (message) =>
    cached(JSON.stringify(message), () => storedMessage(conversation, message));
  const wideButton = (label, action) =>
    cached(label, () => button(label, () => action().catch(showProblem), "quiet wide"));

  const start = Math.max(messages.length - range.from, 0);
  const nodes = system.filter((message) => message.content).map(stored);
  if (start + unloaded > 0)
    nodes.push(wideButton(`Show earlier (${pluralize(start + unloaded, "message")})`, showEarlier));
  messages.slice(start, messages.length - range.to).forEach((message, n) => {
    if (start + n === edge) nodes.push(windowEdge);
    if (message.id === turn?.replaces) return;
    nodes.push(stored(message));
    nodes.at(-1).classList.toggle("dropped", isDropped(message, start + n));
  });
  streamingReply = null;
  if (range.to) {
    nodes.push(wideButton(`Show later (${pluralize(range.to, "message")})`, showLater));
  } else if (turn) {
    if (turn.query)
      nodes.push(cached(`query ${turn.key}`, () => bubble({ role: "user", content: turn.query })));
    streamingReply = cached(`reply ${turn.key}`, () => bubble({ role: "assistant" }));
    streamingReply.ariaBusy = "true";
    updateStreaming(streamingReply, turn);
    nodes.push(streamingReply);
  } else if (messages.length) {
    nodes.push(cached(`after ${messages.at(-1).id}`, () => lastActions(messages.at(-1))));
  } else {
    nodes.push(element("p", { className: "note" }, "Nothing has been said yet."));
  }
  const hadFocus = view.contains(document.activeElement);
  keepScrolledToEnd(view, () => setChildren(view, nodes));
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
  conversation.loadsAllMessages = true;
  await conversation.load();
}

async function showEarlier() {
  if (range.from + PAGE_SIZE > conversation.messages.length) await loadAll();
  const fromEnd = view.scrollHeight - view.scrollTop;
  range.from += PAGE_SIZE;
  draw();
  view.scrollTop = view.scrollHeight - fromEnd;
}

async function showLater() {
  const top = view.scrollTop;
  range.to = Math.max(range.to - PAGE_SIZE, 0);
  draw();
  view.scrollTop = top;
}
