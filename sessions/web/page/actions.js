// Everything that the page changes on the server. Each action names its conversation, and the
// message that the user saw, and fails if that is no longer what the server holds.

import * as api from "./api.js";
import { conversationNamed } from "./conversation.js";
import { asTyped } from "./dom.js";
import { uuidsWithUnsaved } from "./storage.js";
import { isAbort, unlessAborted } from "./timing.js";

const MOVED_ON =
  "The conversation had moved on, so nothing was changed. Look at its newest messages.";
const SLOW_AFTER_MS = 500;
const RESUMABLE_MS = 3_600_000; // A browser can restore a tab after its idempotency key has expired.

/** The options of every turn. The preview sends them too. */
export const TURN_OPTIONS = { reasoning: "separate" };

/** Runs an action that has no dialog, and shows its error in its conversation. */
export async function attempt(conversation, action, ...args) {
  conversation.update({ problem: null });
  try {
    await action(conversation, ...args);
  } catch (error) {
    if (isAbort(error) || conversation.isGone) return;
    // Answer's query is missed only if another client has answered first.
    const isAnswered = action === answer && error.field === "query";
    const hasMovedOn = isAnswered || ["if_last", "if_updated"].includes(error.field);
    conversation.update({ problem: hasMovedOn ? { message: MOVED_ON } : error });
  }
}

const ifUnchanged = ({ last, details }) => ({ if_last: last.id, if_updated: details.updated });

export const say = (conversation, query) => startTurn(conversation, "add", { query });
export const answer = (conversation) => startTurn(conversation, "add", {});
export const regenerate = (conversation) =>
  startTurn(conversation, "regenerate", ifUnchanged(conversation));
export const continueReply = (conversation) =>
  startTurn(conversation, "continue", ifUnchanged(conversation));

const startTurn = (conversation, action, body) =>
  runTurn(conversation, { id: api.newIdempotencyKey(), sent: Date.now(), action, body });

/** Takes up the turns that a reload interrupted. Their idempotency keys keep each to one run. */
export function resumeTurns() {
  for (const conversation of uuidsWithUnsaved().map(conversationNamed)) {
    const { turn } = conversation.unsaved;
    if (!turn) continue;
    if (Date.now() - turn.sent < RESUMABLE_MS) attempt(conversation, runTurn, turn);
    else endTurn(conversation, { isStored: false });
  }
}

async function runTurn(conversation, request) {
  const { id, action, body } = request;
  const turn = { id, request, text: "", reasoning: "", controller: new AbortController() };
  const isChat = action === "add";
  // After a reload or an outage, first see whether the conversation is still the same one.
  const before = async () => (conversation.details && api.isReachable()) || conversation.load();
  conversation.turn = turn;
  conversation.keep({ turn: request });
  let reply;
  try {
    reply = await api.stream(
      isChat ? "chat" : conversation.path(`/${action}`),
      { ...body, ...TURN_OPTIONS, ...(isChat && { uuid: conversation.uuid }) },
      {
        idempotencyKey: id,
        signal: turn.controller.signal,
        before,
        onText: (soFar) => conversation.update({ turn: Object.assign(turn, soFar) }),
      },
    );
    turn.replyId = reply.reply_id;
    await unlessAborted(conversation.load(), turn.controller.signal);
  } catch (error) {
    if (error.error === "not_found") await conversation.load();
    if (error.error !== "withdrawn") throw error;
  } finally {
    Object.assign(conversation, { turn: null, endedTurnId: id });
    endTurn(conversation, { isStored: Boolean(reply?.query_id) });
  }
}

/** A line that was not stored goes back into the message box, unless a deletion has dropped it. */
function endTurn(conversation, { isStored }) {
  const { draft, turn } = conversation.unsaved;
  const unsent = !isStored && turn?.body.query;
  conversation.keep({ turn: null, draft: [unsent, draft].filter(Boolean).join("\n") });
}

/** Stops the turn with that id, which may be another client's. */
export async function stop(conversation, id) {
  const own = conversation.turn?.id === id ? conversation.turn : null;
  if (own && !api.isReachable()) own.controller.abort();
  if (own?.stopping) return;
  if (own) conversation.update({ turn: Object.assign(own, { stopping: true }) });
  const body = { turn: id, withdraw: Boolean(own) };
  await api.call("POST", conversation.path("/cancel"), { body });
}

/**
 * Sends a change, unless `check` throws. Before each attempt the conversation is loaded again, so
 * nothing is left queued at a service that hangs, and `check` sees what happened in an outage.
 *
 * No idempotency key is sent, as the server would then go on after Cancel has closed the
 * connection. Repeating one of these changes does no harm.
 */
async function change(conversation, { label, method, rest, body, check, signal, messageId }) {
  if (conversation.pending) throw new Error("Another change is still waiting. Cancel that first.");
  const pending = { label, messageId, controller: new AbortController() };
  const timer = setTimeout(
    () => conversation.update({ pending: Object.assign(pending, { isSlow: true }) }),
    SLOW_AFTER_MS,
  );
  signal = AbortSignal.any([pending.controller.signal, signal].filter(Boolean));
  async function before() {
    await conversation.load();
    if (conversation.loadProblem) throw new Error(conversation.loadProblem.message);
    check?.();
  }
  conversation.update({ pending });
  try {
    const result = await api.call(method, conversation.path(rest), { body, signal, before });
    // The change is made, whether or not the user waits for the load.
    await unlessAborted(conversation.load(), signal).catch(() => {});
    return result;
  } finally {
    clearTimeout(timer);
    conversation.update({ pending: null });
  }
}

export const cancelChange = (conversation) => conversation.pending?.controller.abort();

export async function undo(conversation) {
  const body = ifUnchanged(conversation);
  try {
    await change(conversation, { label: "Undo", method: "POST", rest: "/undo", body });
  } catch (error) {
    // If the response was lost, the repeat is refused although the message is gone.
    const isUndone = (conversation.last?.id ?? 0) < body.if_last;
    if (!(error.error === "conflict" && isUndone)) throw error;
  }
}

const changeMessage = (conversation, { id }, request) =>
  change(conversation, { method: "PATCH", rest: `/messages/${id}`, messageId: id, ...request });

/** Throws if the message has other text than the user saw, or is about to get some. */
function requireText(conversation, id, ...seen) {
  const stored = conversation.find(id);
  if (stored && !seen.includes(stored.content))
    throw new Error("Meanwhile this message has changed, so nothing was done.");
  if (conversation.turns.some((turn) => turn.message_id === id))
    throw new Error("This reply is being rewritten. Wait for its end, or stop it.");
}

export const setPinned = (conversation, message, pinned) =>
  changeMessage(conversation, message, { label: pinned ? "Pin" : "Unpin", body: { pinned } });

export async function saveEdit(conversation, message) {
  const content = conversation.unsaved.edits[message.id].text;
  if (content !== asTyped(message.content)) {
    await changeMessage(conversation, message, {
      label: "Your edit",
      body: { content },
      check: () => requireText(conversation, message.id, message.content, content),
    });
  }
  conversation.keepEdit(message.id, null);
}

export function discardEdit(conversation, id) {
  if (conversation.pending?.messageId === id) cancelChange(conversation);
  conversation.keepEdit(id, null);
}

export async function deleteMessage(conversation, message, signal) {
  const check = () => requireText(conversation, message.id, message.content);
  try {
    await changeMessage(conversation, message, { method: "DELETE", check, signal });
  } catch (error) {
    if (error.error !== "not_found") throw error;
  }
  conversation.keepEdit(message.id, null);
}

export const fork = (conversation, message, uuid, signal) =>
  change(conversation, { method: "POST", rest: "/fork", body: { at: message.id, uuid }, signal });

/** `body` has only the fields that were edited. `options` may have a `check` and a `signal`. */
export const saveSettings = (conversation, body, options) =>
  change(conversation, { method: "PATCH", body, ...options });

export const saveSummary = (conversation, text, options) =>
  change(conversation, { method: "PUT", rest: "/summary", body: { text }, ...options });

export async function deleteConversation(conversation, { check, signal }) {
  cancelChange(conversation);
  async function before() {
    await conversation.load();
    check();
  }
  const idempotencyKey = api.newIdempotencyKey();
  await api.call("DELETE", conversation.path(), { idempotencyKey, signal, before });
  conversation.markDeleted();
}

/** Resolves to the new conversation's uuid. */
export async function create(body, signal) {
  async function requireFreeName() {
    try {
      await api.get(api.sessionPath(body.uuid, "/messages?limit=1"), signal);
    } catch (error) {
      if (error.error === "not_found") return;
      throw error;
    }
    throw api.failure("A conversation has that name already. Choose another.", { field: "uuid" });
  }
  const created = await api.call("PUT", "prompt", {
    // Should a bot take the name at this very moment, `resume` keeps its history.
    body: { ...body, resume: true },
    idempotencyKey: api.newIdempotencyKey(),
    before: body.uuid ? requireFreeName : () => api.get("live?limit=1", signal),
    signal,
  });
  return created.uuid;
}
