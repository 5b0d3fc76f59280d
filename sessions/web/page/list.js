// The list of conversations, and the search.

import * as api from "./api.js";
import { linkTo } from "./conversation.js";
import { $, element, setChildren } from "./dom.js";
import { counted, time } from "./wording.js";

const PAGE = 50;
const [list, search, more] = [$("#list"), $("#search"), $("#more")];
let request, next, openUuid, typing;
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
      title: counted(session.message_count, "message"),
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
    const page = await api.get(
      `sessions?${new URLSearchParams({ limit, cursor, q })}`,
      request.signal,
    );
    const before = drawn;
    drawn = new Map(cursor ? before : []);
    for (const session of page.sessions) {
      // An unchanged entry stays, or a refresh could swallow a click on it.
      const key = JSON.stringify([session, q]);
      drawn.set(key, before.get(key) ?? entry(session, q));
    }
    setChildren(list, [...drawn.values()]);
    if (cursor) links()[before.size]?.focus();
    next = page.next;
    more.hidden = !next;
    const none = q ? "No message has all of these words." : "No conversations yet.";
    $("#list-note").textContent = list.children.length ? "" : none;
    markOpen(openUuid);
  } catch (error) {
    if (error.name !== "AbortError") $("#list-note").textContent = error.message;
  }
}

export const refresh = () => load(Math.max(PAGE, list.children.length));

export function markOpen(uuid) {
  openUuid = uuid;
  for (const link of links()) link.ariaCurrent = link.dataset.uuid === uuid ? "page" : null;
}

more.onclick = () => load(PAGE, next);
search.oninput = () => {
  more.hidden = true; // Its cursor belongs to the search before.
  clearTimeout(typing);
  typing = setTimeout(() => load(PAGE), 150);
};
$("#list-pane").onkeydown = (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const stops = [search, ...links()];
  if (!step || !stops.includes(event.target)) return;
  event.preventDefault();
  stops[stops.indexOf(event.target) + step]?.focus();
};
