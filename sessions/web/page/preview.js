// Fetches the open conversation's next prompt, whenever the conversation or its draft has changed.

import * as api from "./api.js";
import { opened } from "./conversation.js";
import { isAbort, serialized, sleep } from "./timing.js";
import * as turns from "./turns.js";

const REST_MS = 200; // Between two previews, so that typing does not send one for each key.
let request = { conversation: null, controller: new AbortController() };

/** The query of the turn that the user would start next. Undefined: Answer, which sends none. */
function nextQuery({ turn, unsaved, awaitsReply }) {
  const query = turn?.request.body.query ?? unsaved.draft;
  if (query.trim()) return query;
  return awaitsReply ? undefined : "";
}

const inputOf = (conversation) =>
  JSON.stringify([conversation.details.version, nextQuery(conversation)]);
const isStale = (conversation) =>
  conversation?.details && conversation.preview?.input !== inputOf(conversation);

const fetchPreview = serialized(async () => {
  const conversation = opened;
  if (!isStale(conversation)) return;
  request = { conversation, controller: new AbortController() };
  const { signal } = request.controller;
  const query = nextQuery(conversation);
  const preview = { input: inputOf(conversation), isAnswer: query === undefined };
  try {
    const body = { query, parts: true, ...turns.OPTIONS };
    preview.prompt = await api.call("POST", conversation.path("/prompt"), { body, signal });
  } catch (error) {
    if (isAbort(error)) return;
    preview.problem = error;
  }
  conversation.update({ preview });
  await sleep(REST_MS, signal).catch(() => {});
});

export function refreshPreview() {
  if (request.conversation !== opened) request.controller.abort();
  if (isStale(opened)) fetchPreview();
}

/** The index in `messages` at which the window starts. -1: none fell out, or it is not loaded. */
export function windowIndex({ preview, messages }) {
  const { window_start: start, dropped_messages: dropped } = preview?.prompt ?? {};
  if (!dropped) return -1;
  return start ? messages.findIndex(({ id }) => id === start) : messages.length;
}
