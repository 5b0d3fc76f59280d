// The inspector's memory section: the budgets, the pins, the summary and the recalled messages.

import * as actions from "./actions.js";
import { opened } from "./conversation.js";
import { confirmDeletion } from "./dialog.js";
import { $, element, setItems, setText } from "./dom.js";
import { openForm } from "./form.js";
import { messageLine, pluralize } from "./format.js";
import { messageLink } from "./provenance.js";

const recalled = $("#recalled");

export function draw(conversation) {
  const { details, pins, summary, preview } = conversation;
  $("#memory").hidden = !details;
  if (!details) return;
  const budget = (tokens) => (tokens ? pluralize(tokens, "token") : "off");
  const budgets = `Recall: ${budget(details.memory.recall)} · Summary: ${budget(details.memory.summary)}`;
  setText($("#memory-settings"), budgets);

  $("#pins").hidden = !pins.length;
  setText($("#pins summary"), pluralize(pins.length, "pin"));
  setItems($("#pins ul"), pins, messageLine);

  // A stored summary can be read and cleared even after summaries were turned off.
  $("#summary").hidden = !(summary || details.memory.summary);
  setText($("#summary-text"), summary || "None yet.");
  $("#clear-summary").hidden = !summary;

  const ids = preview?.prompt?.recalled ?? [];
  recalled.hidden = !ids.length;
  setText($("summary", recalled), `${pluralize(ids.length, "message")} recalled`);
  // The texts are fetched only while the list is open, as every pause in typing changes them.
  const listed = recalled.open ? ids.map((id) => [id, details.revision]) : [];
  setItems($("ul", recalled), listed, ([id]) => element("li", {}, messageLink(conversation, id)));
}

export function openSummaryEditor(conversation) {
  openForm($("#summary-editor"), conversation, {
    stored: () => ({
      text: conversation.summary,
      instruction: conversation.details.memory.instruction,
    }),
    async save({ text, instruction }, options) {
      if (text !== undefined) await actions.saveSummary(conversation, text, options);
      if (instruction !== undefined)
        await actions.saveSettings(
          conversation,
          { memory: { instruction } },
          { signal: options.signal },
        );
    },
  });
}

function askToClearSummary(conversation) {
  const seen = conversation.summary;
  function check() {
    if (![seen, ""].includes(conversation.summary))
      throw new Error("A newer summary has replaced this one, so nothing was deleted.");
  }
  confirmDeletion("Delete the summary?", seen, (signal) =>
    actions.saveSummary(conversation, "", { check, signal }),
  );
}

recalled.ontoggle = () => opened && draw(opened);
$("#edit-summary").onclick = () => openSummaryEditor(opened);
$("#clear-summary").onclick = () => askToClearSummary(opened);
