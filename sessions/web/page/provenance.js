// The dialog "Why did it say that?", which shows what a reply was generated from.

import { linkTo } from "./conversation.js";
import { $, element } from "./dom.js";
import { excerpt } from "./format.js";

const dialog = $("#why");

/** A node that becomes a link to the message once that is fetched, or says that it was deleted. */
export function messageLink(conversation, id) {
  const node = element("span", {}, `Message ${id}`);
  conversation.fetchMessage(id).then(
    (message) =>
      node.replaceChildren(
        message
          ? element("a", { href: linkTo(conversation.uuid, id) }, excerpt(message))
          : element("i", {}, `Message ${id} was deleted.`),
      ),
    (error) => node.append(`: ${error.message}`),
  );
  return node;
}

export function explain(conversation, provenance) {
  const link = (id) => messageLink(conversation, id);
  const params = Object.entries(provenance.params).map(
    ([name, value]) => `${name}=${JSON.stringify(value)}`,
  );
  const links = (ids) =>
    ids.length ? element("ul", {}, ...ids.map((id) => element("li", {}, link(id)))) : "nothing";
  const { window_start: start, pins = [], has_summary: hasSummary } = provenance;
  const rows = {
    Model: provenance.model,
    Adapter: provenance.adapter || "none",
    Sampling: element("code", {}, params.join(" ")),
    Seed: JSON.stringify(provenance.seed), // A large seed is raw JSON.
    Summary: hasSummary ? "in the prompt" : "none",
    Pinned: links(pins),
    "Window start": start ? link(start) : "unknown",
    Recalled: links(provenance.recalled),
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
