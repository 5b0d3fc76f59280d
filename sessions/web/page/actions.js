// Every change but a turn. Each action names its conversation and what the user saw, and carries a
// condition, so that the server refuses it if that is no longer what it holds.

import * as api from "./api.js";
import { asTyped } from "./dom.js";
import { isAbort, unlessAborted } from "./timing.js";

const MOVED_ON =
  "The conversation had moved on, so nothing was changed. Look at its newest messages.";
const SLOW_AFTER_MS = 500;

/** Runs an action that has no dialog, and shows its error in its conversation. */
export async function attempt(conversation, action, ...args) {
  conversation.update({ problem: null });
  try {
    await action(conversation, ...args);
  } catch (error) {
    if (isAbort(error) || conversation.isGone) return;
    const hasMovedOn = ["if_last", "if_updated"].includes(error.field);
    conversation.update({ problem: hasMovedOn ? { message: MOVED_ON } : error });
  }
}

/** The condition of an action on the last message. */
export const ifUnchanged = ({ last, details }) => ({
  if_last: last.id,
  if_updated: details.updated,
});

/**
 * Sends a change, unless `check` throws. Before each attempt the conversation is loaded again, so
 * nothing is left queued at a service that hangs, and `check` sees what happened in an outage.
 *
 * `condition` returns the fields that tie the request to what `check` saw, such as `if_version`. If
 * another client's change gets in between, the server refuses ours, and `check` decides again.
 */
async function sendChecked(conversation, { method, rest, check, condition, ...options }) {
  async function before() {
    await conversation.load();
    options.signal.throwIfAborted();
    if (conversation.loadProblem) throw new Error(conversation.loadProblem.message);
    check?.();
    return (sent = condition?.());
  }
  let sent, refused;
  for (;;) {
    try {
      return await api.call(method, conversation.path(rest), { ...options, before });
    } catch (error) {
      if (error.field !== "if_version" || sent.if_version === refused) throw error;
      refused = sent.if_version;
    }
  }
}

/**
 * Sends the conversation's one pending change. The page shows its `label` while it waits.
 * `messageId` names the message that it changes, and `editId` the editor whose text it saves.
 */
async function change(conversation, { label, messageId, editId, signal, ...request }) {
  if (conversation.pending) throw new Error("Another change is still waiting. Cancel that first.");
  const pending = { label, messageId, editId, controller: new AbortController() };
  const timer = setTimeout(
    () => conversation.update({ pending: Object.assign(pending, { isSlow: true }) }),
    SLOW_AFTER_MS,
  );
  signal = AbortSignal.any([pending.controller.signal, signal].filter(Boolean));
  conversation.update({ pending });
  try {
    const result = await sendChecked(conversation, { ...request, signal });
    // The change is made, whether or not the user waits for the load.
    await unlessAborted(conversation.load(), signal).catch(() => {});
    return result;
  } finally {
    clearTimeout(timer);
    conversation.update({ pending: null });
  }
}

export const cancelChange = (conversation) => conversation.pending?.controller.abort();

export const undo = (conversation) =>
  change(conversation, {
    label: "Undo",
    method: "POST",
    rest: "/undo",
    body: ifUnchanged(conversation),
    idempotencyKey: api.newIdempotencyKey(),
  });

export const addPictures = (conversation, images) =>
  change(conversation, {
    label: "The picture",
    method: "POST",
    rest: "/messages",
    body: { messages: [{ role: "user", images }] },
    idempotencyKey: api.newIdempotencyKey(),
  });

const changeMessage = (conversation, message, request) =>
  change(conversation, {
    method: "PATCH",
    rest: `/messages/${message.id}`,
    messageId: message.id,
    condition: () => ({ if_version: (conversation.find(message.id) ?? message).version }),
    ...request,
  });

export const setPinned = (conversation, message, pinned) =>
  changeMessage(conversation, message, { label: pinned ? "Pin" : "Unpin", body: { pinned } });

export async function saveEdit(conversation, message) {
  const edit = conversation.unsaved.edits[message.id];
  /** Another client's text is replaced only by a Save after this refusal. */
  function check() {
    const { content } = conversation.find(message.id) ?? message;
    if ([edit.original, edit.text].includes(content)) return;
    conversation.keepEdit(message.id, { ...edit, original: content, isOvertaken: true });
    throw new Error("Meanwhile this message has changed. Save again to replace its new text.");
  }
  if (edit.text !== asTyped(message.content)) {
    const request = { label: "Your edit", editId: message.id, body: { content: edit.text }, check };
    await changeMessage(conversation, message, request);
  }
  conversation.keepEdit(message.id, null);
}

export function discardEdit(conversation, id) {
  if (conversation.pending?.editId === id) cancelChange(conversation);
  conversation.keepEdit(id, null);
}

export async function deleteMessage(conversation, message, signal) {
  function check() {
    if ((conversation.find(message.id) ?? message).version !== message.version)
      throw new Error("Meanwhile this message has changed, so it was not deleted.");
  }
  try {
    await changeMessage(conversation, message, { method: "DELETE", check, signal });
  } catch (error) {
    if (error.error !== "not_found") throw error;
  }
}

export const fork = (conversation, message, uuid, signal) =>
  change(conversation, {
    method: "POST",
    rest: "/fork",
    body: { at: message.id, uuid },
    idempotencyKey: api.newIdempotencyKey(),
    signal,
  });

/** `body` has only the fields that were edited. `options` has a `check` and a `signal`. */
export const saveSettings = (conversation, body, options) =>
  change(conversation, {
    method: "PATCH",
    body,
    condition: () => ({ if_version: conversation.details.settings_version }),
    ...options,
  });

/** `text` also takes the place of the summary that waits, if there is one. */
export const saveSummary = (conversation, text, options) =>
  change(conversation, {
    method: "PUT",
    rest: "/summary",
    body: { text },
    condition() {
      const { version, next } = conversation.summary;
      return { if_version: version, through: next?.through };
    },
    ...options,
  });

export async function deleteConversation(conversation, options) {
  cancelChange(conversation);
  const condition = () => ({ if_version: conversation.details.version });
  await sendChecked(conversation, { method: "DELETE", condition, ...options });
  conversation.markDeleted();
}

/** Resolves to the new conversation's uuid. */
export async function create(body, signal) {
  if (body.uuid) api.sessionPath(body.uuid); // Throws for a name that the page could not open.
  try {
    const created = await api.call("PUT", "prompt", {
      body: { ...body, if_version: "" }, // Only if there is no such conversation.
      idempotencyKey: api.newIdempotencyKey(),
      before: async () => void (await api.get("live?limit=1", signal)),
      signal,
    });
    return created.uuid;
  } catch (error) {
    if (error.field !== "if_version") throw error;
    throw api.failure("A conversation has that name already. Choose another.", { field: "uuid" });
  }
}
