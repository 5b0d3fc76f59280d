// The dialog "Why did it say that?", which shows what a reply was generated from.

import * as api from "./api.js";
import { linkTo } from "./conversation.js";
import { $, element } from "./dom.js";
import { excerpt } from "./format.js";

const dialog = $("#why");

/** A node that shows what `path` has once that is fetched, or says that it was deleted. */
function fetched(name, path, show) {
  const node = element("span", {}, name);
  api.get(path).then(
    (found) => node.replaceChildren(...show(found)),
    (error) =>
      error.error === "not_found"
        ? node.replaceChildren(element("i", {}, `${name} was deleted.`))
        : node.append(`: ${error.message}`),
  );
  return node;
}

/** A message of another room than `here` says which. */
export const messageLink = (here, { id, uuid = here }) =>
  fetched(`Message ${id}`, api.sessionPath(uuid, `/messages/${id}`), (message) => [
    uuid === here ? "" : element("b", {}, `${uuid}: `),
    element("a", { href: linkTo(uuid, id) }, excerpt(message)),
  ]);

/** The messages that a prompt or a provenance has recalled, from here and from other rooms. */
export const recalledBy = ({ recalled = [], recalled_elsewhere: elsewhere = [] }) => [
  ...elsewhere,
  ...recalled.map((id) => ({ id })),
];

export const passageParts = ({ document, heading, text }) => [
  element("b", {}, `${[document, heading].filter(Boolean).join(" > ")}: `),
  text,
];

export function explain(conversation, provenance) {
  const link = (id) => messageLink(conversation.uuid, { id });
  const passage = (id) =>
    fetched("A passage", api.botPath(conversation.details.bot, `/passages/${id}`), passageParts);
  const params = Object.entries(provenance.params).map(
    ([name, value]) => `${name}=${JSON.stringify(value)}`,
  );
  const listOf = (nodes) =>
    nodes.length ? element("ul", {}, ...nodes.map((node) => element("li", {}, node))) : "nothing";
  const { window_start: start, pins = [], sources = [], has_summary: hasSummary } = provenance;
  const rows = {
    Model: provenance.model,
    Adapter: provenance.adapter || "none",
    Sampling: element("code", {}, params.join(" ")),
    Seed: JSON.stringify(provenance.seed), // A large seed is raw JSON.
    Summary: hasSummary ? "in the prompt" : "none",
    Pinned: listOf(pins.map(link)),
    "Window start": start ? link(start) : "unknown",
    Recalled: listOf(recalledBy(provenance).map((each) => messageLink(conversation.uuid, each))),
    ...(conversation.details.bot && { Passages: listOf(sources.map(passage)) }),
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
