// The messages of the open conversation. Only part of a long conversation is rendered.

import * as actions from "./actions.js";
import {
  $,
  button,
  element,
  EndFollower,
  Recycler,
  setChildren,
  setEnabled,
  setText,
} from "./dom.js";
import { pluralize } from "./format.js";
import { Bubble, LiveReply, StoredMessage } from "./message.js";
import { windowIndex } from "./preview.js";
import { answer, continueReply, regenerate } from "./turns.js";

const PAGE_SIZE = 100;
const view = $("#transcript");
const end = new EndFollower(view);
const windowEdge = element("p", { className: "window-edge" }, "The model’s window starts here");
const note = element("p", { className: "note" });
const earlier = button("", showEarlier, "quiet wide");
const later = button("", showLater, "quiet wide");

// These buttons stay on the page, so that they keep the focus.
const act = (action) => () => actions.attempt(conversation, action);
const lastButtons = {
  generate: button("", () => act(hasReply() ? regenerate : answer)(), ""),
  extend: button("Continue", act(continueReply), ""),
  undo: button("Undo", act(actions.undo), ""),
};
const lastActions = element("p", { className: "last-actions" }, ...Object.values(lastButtons));

// But not out of view, where Space or Enter would act on messages that the user has not seen.
new IntersectionObserver((entries) => {
  if (!entries.at(-1).isIntersecting && lastActions.contains(document.activeElement))
    view.focus({ preventScroll: true });
}).observe(lastActions);

let conversation, views;
/** The rendered messages, counted from the oldest. `start` is null until the next drawing. */
let range;
/** The id of a message to scroll to, once it has been loaded. */
let wantedId;

const hasReply = () => conversation.last?.role === "assistant";
const total = () => conversation.unloaded + conversation.messages.length;

/** Shows the end of a conversation, or the message with that id. */
export async function show(shown, messageId) {
  if (shown !== conversation) views = new Recycler();
  conversation = shown;
  range = { start: null, end: Infinity };
  wantedId = messageId;
  $(".found", view)?.classList.remove("found");
  draw();
  view.scrollTop = view.scrollHeight;
  if (!messageId) return;
  if (!shown.find(messageId)) await shown.load();
  if (!shown.find(messageId)) await shown.loadAll();
  if (shown === conversation && messageId === wantedId) scrollTo(messageId);
}

function scrollTo(messageId) {
  const index = conversation.messages.findIndex(({ id }) => id === messageId);
  if (index >= 0) {
    const after = conversation.unloaded + index + 1;
    setRange(after - PAGE_SIZE / 2, after + PAGE_SIZE / 2);
  }
  const found = $(`[data-id="${messageId}"]`, view);
  found?.classList.add("found");
  found?.scrollIntoView({ block: "center" });
}

function setRange(start, stop) {
  range = { start, end: stop < total() ? stop : Infinity };
  draw();
}

async function showEarlier() {
  const [shown, start] = [conversation, range.start - PAGE_SIZE];
  if (start < shown.unloaded) await shown.loadAll();
  if (shown !== conversation) return;
  const fromEnd = view.scrollHeight - view.scrollTop;
  setRange(start, range.end);
  view.scrollTop = view.scrollHeight - fromEnd;
}

function showLater() {
  const top = view.scrollTop;
  setRange(range.start, range.end + PAGE_SIZE);
  view.scrollTop = top;
}

export function editLastQuery() {
  [...view.querySelectorAll(".user .edit")].at(-1)?.click();
}

export function draw() {
  const { details, messages, unloaded } = conversation;
  if (details) fitRange();
  const start = (range.start ?? 0) - unloaded;
  const following = Math.max(total() - range.end, 0);
  const turns = following ? [] : conversation.turns;
  setText(earlier, `Show earlier (${pluralize(start + unloaded, "message")})`);
  setText(later, `Show later (${pluralize(following, "message")})`);
  setText(note, details ? "Nothing has been said yet." : "Loading…");

  const hadFocus = view.contains(document.activeElement);
  end.during(() => {
    const { system, rest } = storedNodes(start, range.end - unloaded, turns);
    const keepsActions = messages.length || lastActions.contains(document.activeElement);
    setChildren(view, [
      ...system,
      start + unloaded > 0 && earlier,
      ...rest,
      following && later,
      ...turns.flatMap(turnNodes),
      !(messages.length || turns.length) && note,
      !following && keepsActions && drawLastActions(),
    ]);
  });
  views.endDrawing();
  if (hadFocus && !view.contains(document.activeElement)) view.focus({ preventScroll: true });
}

/** The range grows as bots talk, and is cut back only while the user is at the end. */
function fitRange() {
  const lastPage = Math.min(range.end, total()) - PAGE_SIZE;
  const isLong = range.end === Infinity && lastPage - range.start > 2 * PAGE_SIZE;
  if (range.start === null || (isLong && end.isFollowing)) range.start = lastPage;
  range.start = Math.max(Math.min(range.start, lastPage), conversation.unloaded);
}

function storedNodes(start, stop, turns) {
  const { details, system, messages, pins, unsaved } = conversation;
  const pinOf = new Map(pins.map((pin) => [pin.id, pin]));
  const edge = windowIndex(conversation);
  const rewritten = turns.find((turn) => turn.state === "running")?.message_id;
  const isEdited = (message) => message.id in unsaved.edits;
  const nodeOf = (message, isDeleted) =>
    views
      .get(message.id, () => new StoredMessage(conversation, message))
      .draw(message, {
        pin: pinOf.get(message.id),
        isDeleted,
        isRewritten: message.id === rewritten,
      });

  // An editor stays open wherever its message is, and also once the message has been deleted.
  const orphans = Object.values(unsaved.edits)
    .filter(({ message }) => details && !conversation.find(message.id))
    .map(({ message }) => message);
  const rest = [];
  messages.forEach((message, index) => {
    if ((index < start || index >= stop) && !isEdited(message)) return;
    while (orphans[0]?.id < message.id) rest.push(nodeOf(orphans.shift(), true));
    if (index === edge) rest.push(windowEdge);
    if (message.id === rewritten && !isEdited(message)) return;
    rest.push(nodeOf(message));
    rest.at(-1).classList.toggle("dropped", index < edge && !pinOf.has(message.id));
  });
  rest.push(...orphans.map((message) => nodeOf(message, true)));
  const persona = system.filter((message) => message.content || isEdited(message));
  return { system: persona.map((message) => nodeOf(message)), rest };
}

function turnNodes(turn) {
  const queries = turn.messages.map((message, n) =>
    views.get(`query ${n} ${turn.id}`, () => new Bubble(message)).draw(message),
  );
  const extended = turn.action === "continue" ? conversation.find(turn.message_id) : null;
  const reply = views.get(`reply ${turn.id}`, () => new LiveReply(conversation, turn));
  return [...queries, reply.draw(turn, turn.state === "running" ? extended : null)];
}

function drawLastActions() {
  const { last, turns, isBusy, hasJustMoved, awaitsReply } = conversation;
  const { generate, extend, undo } = lastButtons;
  const isAtRest = last && !(isBusy || turns.length || hasJustMoved);
  setText(generate, hasReply() ? "Regenerate" : "Answer");
  setEnabled(generate, isAtRest && (hasReply() || awaitsReply));
  setEnabled(extend, isAtRest && hasReply() && !last.tool_calls);
  setEnabled(undo, isAtRest);
  return lastActions;
}
