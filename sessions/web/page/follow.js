// Keeps the list and the open conversation in step with the server, by polling GET /live.
// A poll is answered at once, so an open page holds none of the server's request places.

import * as api from "./api.js";
import { conversationNamed, opened } from "./conversation.js";
import * as list from "./list.js";
import { owner, restart, uuidsWithUnsaved } from "./storage.js";
import { sleep } from "./timing.js";

const IDLE_MS = 1000;
const REPLYING_MS = 250;
const TIMEOUT_MS = 5000;

let isWanted = false;
let wake = () => {};
let unverified = [];
let verifiedList;

export const poll = (params) =>
  api.call("GET", `live?${new URLSearchParams(params)}`, { timeoutMs: TIMEOUT_MS });

/** Polls now instead of after the interval. */
export function pollSoon() {
  isWanted = true;
  wake();
}

export async function followForever() {
  document.addEventListener("visibilitychange", pollSoon);
  for (;;) {
    isWanted = false;
    if (!document.hidden) await step().catch(list.showProblem);
    if (isWanted) continue;
    await new Promise((resolve) => {
      wake = resolve;
      if (!document.hidden) setTimeout(resolve, opened?.liveTurns.length ? REPLYING_MS : IDLE_MS);
    });
  }
}

async function step() {
  const conversation = opened;
  const live = await poll({ limit: list.size(), ...(conversation && { uuid: conversation.uuid }) });
  if (live.owner !== owner) return restart(); // The key was given another name.
  list.follow(live);
  if (conversation) {
    const isStale = live.version !== (conversation.details?.version ?? null);
    // Load first, so that a finished reply does not vanish for a moment. But the polls must go on
    // while a load hangs, as they are what notices an outage.
    if (isStale) await Promise.race([conversation.load(), sleep(IDLE_MS)]);
    if (live.turns.length || conversation.liveTurns.length)
      conversation.update({ liveTurns: live.turns });
  }
  await findDeleted(live.list);
}

/** After a change of the list, checks the conversations with unsaved work, one at each poll. */
async function findDeleted(listVersion) {
  if (!unverified.length && listVersion !== verifiedList) {
    verifiedList = listVersion;
    unverified = uuidsWithUnsaved().filter((uuid) => uuid !== opened?.uuid);
  }
  const uuid = unverified.pop();
  if (uuid && (await poll({ uuid, limit: 1 })).version === null)
    conversationNamed(uuid).markDeleted();
}
