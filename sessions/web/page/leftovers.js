// What the user had typed in conversations that were then deleted. It stays until it is discarded.

import { $, button, element, setItems } from "./dom.js";
import { pageWide } from "./storage.js";

export function add(uuid, texts) {
  if (texts.length) keep([...pageWide.unsaved.leftovers, { at: Date.now(), uuid, texts }]);
}

function keep(leftovers) {
  pageWide.keep({ leftovers });
  draw();
}

export function draw() {
  setItems($("#leftovers"), pageWide.unsaved.leftovers, (leftover) =>
    element(
      "li",
      { className: "warning" },
      element("p", {}, `“${leftover.uuid}” was deleted. You had typed this there:`),
      button("Discard", () => keep(pageWide.unsaved.leftovers.filter((each) => each !== leftover))),
      ...leftover.texts.map((text) => element("pre", { dir: "auto" }, text)),
    ),
  );
}
