// The page's own turns. Each has an idempotency key, so it runs once however often it is sent.

import { attempt, ifUnchanged } from "./actions.js";
import * as api from "./api.js";
import { conversationNamed } from "./conversation.js";
import { uuidsWithUnsaved } from "./storage.js";
import { unlessAborted } from "./timing.js";

const OUTDATED_MS = 3_600_000; // A browser can restore a tab long after the user has left it.

/** The options of every turn. The preview sends them too. */
export const OPTIONS = { reasoning: "separate" };

export const say = (conversation, query) => start(conversation, "add", { query });
export const answer = (conversation) => start(conversation, "add", ifUnchanged(conversation));
export const regenerate = (conversation) =>
  start(conversation, "regenerate", ifUnchanged(conversation));
export const continueReply = (conversation) =>
  start(conversation, "continue", ifUnchanged(conversation));

function start(conversation, action, body) {
  const id = api.newIdempotencyKey();
  const created = conversation.details?.created;
  return run(conversation, { id, sent: Date.now(), created, action, body });
}

/** Takes up the turns that a reload interrupted. */
export function resume() {
  for (const conversation of uuidsWithUnsaved().map(conversationNamed)) {
    if (conversation.unsaved.turn) attempt(conversation, run, conversation.unsaved.turn);
  }
}

/** Records how far the turn's request has got, so that a reload knows it too. */
function note(conversation, facts) {
  conversation.keep({ turn: Object.assign(conversation.turn.request, facts) });
}

async function run(conversation, request) {
  const { id, action, body } = request;
  const turn = { id, request, text: "", reasoning: "", controller: new AbortController() };
  const { signal } = turn.controller;
  const isChat = action === "add";
  async function before() {
    // After a reload or an outage, first see whether the conversation is still the same one.
    if (request.wasSent || !conversation.details || !api.isReachable()) await conversation.load();
    signal.throwIfAborted();
    const isReplaced = request.created && request.created !== conversation.details?.created;
    if (isReplaced || Date.now() - request.sent > OUTDATED_MS) request.isStopped = true;
    note(conversation, { wasSent: true });
    // Only the server knows whether an earlier attempt was stored. So a stopped turn is withdrawn
    // and still sent: the response is the stored reply, or `withdrawn`.
    if (request.isStopped) await cancel(conversation, id, { withdraw: true });
  }
  conversation.turn = turn;
  note(conversation, {});
  let reply;
  try {
    reply = await api.stream(
      isChat ? "chat" : conversation.path(`/${action}`),
      { ...body, ...OPTIONS, ...(isChat && { uuid: conversation.uuid }) },
      {
        idempotencyKey: id,
        signal,
        before,
        onText: (soFar) => conversation.update({ turn: Object.assign(turn, soFar) }),
      },
    );
    turn.replyId = reply.reply_id;
    await unlessAborted(conversation.load(), signal);
  } catch (error) {
    if (error.error === "not_found") await conversation.load();
    if (error.error !== "withdrawn") throw error;
  } finally {
    Object.assign(conversation, { turn: null, endedTurnId: id });
    end(conversation, { isStored: Boolean(reply?.query_id) });
  }
}

/** A line that was not stored goes back into the message box, unless a deletion has taken it. */
function end(conversation, { isStored }) {
  const { draft, turn } = conversation.unsaved;
  const unsent = !isStored && turn?.body.query;
  conversation.keep({ turn: null, draft: [unsent, draft].filter(Boolean).join("\n") });
}

const cancel = (conversation, turn, { withdraw }) =>
  api.call("POST", conversation.path("/cancel"), { body: { turn, withdraw } });

/** Stops the turn with that id, which may be another client's. */
export async function stop(conversation, id) {
  const own = conversation.turn?.id === id ? conversation.turn : null;
  if (own && !own.request.wasSent) return own.controller.abort();
  if (own?.request.isStopped) return;
  if (own) note(conversation, { isStopped: true });
  await cancel(conversation, id, { withdraw: Boolean(own) });
}
