// The list of conversations, and the search.

import * as api from "./api.js";
import { linkTo, opened } from "./conversation.js";
import { $, element, Recycler, setChildren, setItems, setText } from "./dom.js";
import { pluralize, time } from "./format.js";
import { isAbort } from "./timing.js";

const PAGE_SIZE = 50;
const MAX_PAGE_SIZE = 1000;
const REST_PER_LOAD_TIME = 4; // A slow search must not keep the server busy while bots talk.
// GET /live does not tell of an old conversation's deletion, so a search is repeated now and then.
const REPEAT_PER_LOAD_TIME = 50;
const SOONEST_REPEAT_MS = 2000;
const list = $("#list");
const search = $("#search");
const more = $("#more");
const rows = new Recycler();

let shown = { sessions: [], query: "", hasMore: false };
let wanted = PAGE_SIZE;
let replying = [];
let request, searchTimer, loadedVersion;
let restUntil = 0;
let repeatAt = Infinity;

export const size = () => wanted;

export function showProblem(error) {
  setText($("#list-note"), error.message);
  loadedVersion = null; // The next poll tries again.
}

/** Takes a response of GET /live. */
export function follow(live) {
  replying = live.replying;
  draw();
  const now = performance.now();
  if ((live.list === loadedVersion && now < repeatAt) || request || now < restUntil) return;
  loadedVersion = live.list;
  load();
}

/** Takes out a conversation that is known to be gone, without waiting for a search. */
export function remove(uuid) {
  shown.sessions = shown.sessions.filter((session) => String(session.uuid) !== uuid);
  load();
}

async function load() {
  request?.abort();
  const { signal } = (request = new AbortController());
  const query = search.value.trim();
  const began = performance.now();
  const found = new Map();
  let cursor = "";
  try {
    // A search that reaches its time limit can return an empty page with a cursor.
    while (cursor !== null && found.size < wanted) {
      const limit = Math.min(wanted - found.size, MAX_PAGE_SIZE);
      const params = new URLSearchParams({ limit, cursor, q: query, everywhere: true });
      const page = await api.get(`sessions?${params}`, signal);
      for (const session of page.sessions) found.set(String(session.uuid), session);
      cursor = page.next;
    }
    shown = { sessions: [...found.values()], query, hasMore: cursor !== null };
    const none = query ? "Nothing has all of these words." : "No conversations yet.";
    setText($("#list-note"), found.size ? "" : none);
    draw();
  } catch (error) {
    if (isAbort(error)) return;
    showProblem(error);
  }
  request = null;
  const now = performance.now();
  const took = now - began;
  restUntil = query ? now + Math.min(REST_PER_LOAD_TIME * took, 30_000) : 0;
  repeatAt = query ? now + Math.max(REPEAT_PER_LOAD_TIME * took, SOONEST_REPEAT_MS) : Infinity;
}

export function draw() {
  setChildren(
    list,
    shown.sessions.map((session) => drawRow(session, String(session.uuid))),
  );
  rows.endDrawing();
  more.hidden = !shown.hasMore;
}

function drawRow(session, uuid) {
  const row = rows.get(uuid, () => element("li", {}, element("a")));
  const link = row.firstChild;
  link.href = linkTo(uuid, session.message_id, shown.query);
  link.title = pluralize(session.message_count, "message");
  link.ariaCurrent = uuid === opened?.uuid ? "page" : null;
  link.classList.toggle("replying", replying.includes(uuid));
  const parts = [
    ["b", uuid, shown.query],
    ["time", session.updated],
    ["span", session.excerpt ?? "", shown.query],
  ];
  setItems(link, parts, ([tag, text, query]) =>
    tag === "time" ? time(text) : element(tag, { dir: "auto" }, ...highlighted(text, query)),
  );
  return row;
}

function highlighted(text, query) {
  const words = query.match(/[\p{L}\p{N}]+/gu);
  if (!words) return [text];
  const pieces = text.split(new RegExp(`(?<![\\p{L}\\p{N}])(${words.join("|")})`, "iu"));
  return pieces.map((piece, n) => (n % 2 ? element("mark", {}, piece) : piece));
}

const links = () => [...list.querySelectorAll("a")];

more.onclick = async () => {
  const before = shown.sessions.length;
  wanted = before + PAGE_SIZE;
  await load();
  if ([more, document.body].includes(document.activeElement)) links()[before]?.focus();
};
search.oninput = () => {
  wanted = PAGE_SIZE;
  clearTimeout(searchTimer);
  searchTimer = setTimeout(load, 150);
};
$("#list-pane").onkeydown = (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const focusable = [search, ...links()];
  if (!step || !focusable.includes(event.target)) return;
  event.preventDefault();
  focusable[focusable.indexOf(event.target) + step]?.focus();
};
