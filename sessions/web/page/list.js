// The list of conversations, and the search.

import * as api from "./api.js";
import { linkTo } from "./conversation.js";
import { $, element, setChildren } from "./dom.js";
import { pluralize, time } from "./format.js";

const PAGE_SIZE = 50;
const list = $("#list");
const search = $("#search");
const more = $("#more");
let request, nextCursor, openUuid, searchTimer;
let drawn = new Map();

function highlighted(text, query) {
  const words = query.match(/[\p{L}\p{N}]+/gu);
  if (!words) return [text];
  const pieces = text.split(new RegExp(`(?<![\\p{L}\\p{N}])(${words.join("|")})`, "iu"));
  return pieces.map((piece, n) => (n % 2 ? element("mark", {}, piece) : piece));
}

function entry(session, query) {
  const link = element(
    "a",
    {
      href: linkTo(session.uuid, session.message_id),
      title: pluralize(session.message_count, "message"),
    },
    element("b", { dir: "auto" }, String(session.uuid)),
    time(session.updated),
    element("span", { dir: "auto" }, ...highlighted(session.excerpt ?? "", query)),
  );
  link.dataset.uuid = session.uuid;
  return element("li", {}, link);
}

const links = () => [...list.querySelectorAll("a")];

async function load(limit, cursor = "") {
  request?.abort();
  request = new AbortController();
  const q = search.value.trim();
  try {
    // A search that reaches its time limit can return an empty page with a cursor.
    let page = { sessions: [], next: cursor };
    while (!page.sessions.length && page.next !== null) {
      const query = new URLSearchParams({ limit, cursor: page.next, q });
      page = await api.get(`sessions?${query}`, request.signal);
    }
    const before = drawn;
    drawn = new Map(cursor ? before : []);
    for (const session of page.sessions) {
      // Reuse an unchanged entry's node, so that a refresh cannot swallow a click on it.
      const key = JSON.stringify([session, q]);
      drawn.set(key, before.get(key) ?? entry(session, q));
    }
    setChildren(list, [...drawn.values()]);
    if (cursor) links()[before.size]?.focus();
    nextCursor = page.next;
    more.hidden = !nextCursor;
    const none = q ? "No message has all of these words." : "No conversations yet.";
    $("#list-note").textContent = list.children.length ? "" : none;
    markOpen(openUuid);
  } catch (error) {
    if (error.name !== "AbortError") $("#list-note").textContent = error.message;
  }
}

export const refresh = () => load(Math.max(PAGE_SIZE, list.children.length));

export function markOpen(uuid) {
  openUuid = uuid;
  for (const link of links()) link.ariaCurrent = link.dataset.uuid === uuid ? "page" : null;
}

more.onclick = () => load(PAGE_SIZE, nextCursor);
search.oninput = () => {
  more.hidden = true; // Its cursor belongs to the previous search.
  clearTimeout(searchTimer);
  searchTimer = setTimeout(() => load(PAGE_SIZE), 150);
};
$("#list-pane").onkeydown = (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const focusable = [search, ...links()];
  if (!step || !focusable.includes(event.target)) return;
  event.preventDefault();
  focusable[focusable.indexOf(event.target) + step]?.focus();
};
