// The bar that steps through a search's matches in the open conversation.

import * as api from "./api.js";
import { $, focusMessageBox, setEnabled, setText } from "./dom.js";
import { number } from "./format.js";
import * as transcript from "./transcript.js";

/** `ids` are those of the matching messages, oldest first, and `id` is that of the one shown. */
let search = null;

/** Without a query, there is no bar. */
export function show(conversation, id, query) {
  search = id && query ? { conversation, query, id, ids: [] } : null;
  draw();
  if (search) refresh(search);
}

async function refresh(asked) {
  const path = asked.conversation.path(`/matches?${new URLSearchParams({ q: asked.query })}`);
  try {
    asked.ids = (await api.get(path)).ids;
  } catch (problem) {
    if (problem.error !== "not_found") asked.conversation.update({ problem });
  }
  draw();
}

async function step(by) {
  const asked = search;
  await refresh(asked); // A bot may have added or removed matches.
  if (asked !== search || !asked.ids.length) return;
  const at = asked.ids.indexOf(asked.id);
  asked.id = at < 0 ? asked.ids.at(-1) : (asked.ids[at + by] ?? asked.id);
  draw();
  transcript.show(asked.conversation, asked.id);
}

function draw() {
  const { ids = [], id, query } = search ?? {};
  const at = ids.indexOf(id);
  $("#matches").hidden = ids.length < 2;
  setText($("#matches p"), `Match ${number(at + 1)} of ${number(ids.length)} for “${query}”`);
  setEnabled($("#older-match"), at !== 0);
  setEnabled($("#newer-match"), at < ids.length - 1);
}

$("#older-match").onclick = () => step(-1);
$("#newer-match").onclick = () => step(1);
$("#close-matches").onclick = () => {
  show(null);
  focusMessageBox();
};
