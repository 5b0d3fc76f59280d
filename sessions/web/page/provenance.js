// The dialog "Why did it say that?", which shows what a reply was generated from.

import { linkTo } from "./conversation.js";
import { $, button, element, showProblem } from "./dom.js";
import { excerpt } from "./format.js";

const dialog = $("#why");

export const whyButton = (conversation, provenance) =>
  button("Why?", () => explain(conversation, provenance).catch(showProblem));

/** Fetches a message, and resolves to a link to it, or to a note that it was deleted. */
export async function messageLink(conversation, id, signal) {
  const message = await conversation.fetchMessage(id, signal);
  if (!message) return element("i", {}, `Message ${id} was deleted.`);
  return element("a", { href: linkTo(conversation.uuid, id) }, excerpt(message));
}

async function explain(conversation, provenance) {
  const link = (id) => messageLink(conversation, id);
  const [start, ...recalled] = await Promise.all([
    provenance.window_start ? link(provenance.window_start) : "unknown",
    ...provenance.recalled.map(link),
  ]);
  const params = Object.entries(provenance.params).map(
    ([name, value]) => `${name}=${JSON.stringify(value)}`,
  );
  const items = recalled.map((each) => element("li", {}, each));
  const rows = {
    Model: provenance.model,
    Adapter: provenance.adapter || "none",
    Sampling: element("code", {}, params.join(" ")),
    Seed: JSON.stringify(provenance.seed), // A large seed is raw JSON.
    "Window start": start,
    Recalled: items.length ? element("ul", {}, ...items) : "nothing",
  };
  $("dl", dialog).replaceChildren(
    ...Object.entries(rows).flatMap(([name, value]) => [
      element("dt", {}, name),
      element("dd", {}, value),
    ]),
  );
  dialog.showModal();
}

dialog.onclick = ({ target }) => {
  if (target.closest("a, .cancel")) dialog.close();
};
