// The inspector's memory section: budgets, pins, the summary, recalled messages and passages.

import * as actions from "./actions.js";
import { opened } from "./conversation.js";
import { confirmDeletion } from "./dialog.js";
import { $, element, setItems, setText } from "./dom.js";
import { openForm } from "./form.js";
import { messageLine, number, pluralize } from "./format.js";
import { messageLink, passageParts, recalledBy } from "./provenance.js";

const recalled = $("#recalled");

export function draw(conversation) {
  const { details, pins, preview } = conversation;
  $("#memory").hidden = !details;
  if (!details) return;
  const prompt = preview?.prompt;
  setText($("#memory-settings"), prompt ? budgets(prompt.memory, details.memory) : "");

  $("#pins").hidden = !pins.length;
  setText($("#pins summary"), pluralize(pins.length, "pin"));
  setItems($("#pins ul"), pins, messageLine);

  drawSummary(conversation, prompt?.summary ?? "");

  const lines = recalledBy(prompt ?? {});
  recalled.hidden = !lines.length;
  setText($("summary", recalled), `${pluralize(lines.length, "message")} recalled`);
  // The texts are fetched only while the list is open, as every pause in typing changes them.
  const listed = recalled.open ? lines.map((line) => [line, details.revision]) : [];
  setItems($("ul", recalled), listed, ([line]) =>
    element("li", {}, messageLink(conversation.uuid, line)),
  );

  const sources = prompt?.sources ?? [];
  $("#sources").hidden = !sources.length;
  setText($("#sources summary"), `${pluralize(sources.length, "passage")} of ${details.bot}`);
  setItems($("#sources ul"), sources, (each) => element("li", {}, ...passageParts(each)));
}

/** A small context grants less than the conversation asks for. */
function budgets(inForce, asked) {
  function budget(name) {
    const text = inForce[name] ? pluralize(inForce[name], "token") : "off";
    return inForce[name] === asked[name] ? text : `${text} (${number(asked[name])} asked for)`;
  }
  const documents = inForce.documents ? ` · Documents: ${budget("documents")}` : "";
  return `Recall: ${budget("recall")} · Summary: ${budget("summary")}${documents}`;
}

function drawSummary({ details, summary, newestSummary }, inPrompt) {
  const isStored = Boolean(summary.text || newestSummary);
  // A stored summary can be read and cleared even after summaries were turned off.
  $("#summary").hidden = !(isStored || details.memory.summary);
  $("#clear-summary").hidden = !isStored;
  setText($("#summary-text"), inPrompt || (isStored ? "None in this prompt." : "None yet."));
  $("#newest-summary").hidden = !newestSummary || newestSummary === inPrompt;
  setText($("#newest-summary b"), summary.next ? "After the window moves" : "Stored");
  setText($("#newest-summary p"), newestSummary);
}

export function openSummaryEditor(conversation) {
  openForm($("#summary-editor"), conversation, {
    stored: () => ({
      text: conversation.newestSummary,
      instruction: conversation.details.memory.instruction,
    }),
    draw: () => ($("#both-summaries").hidden = !conversation.summary.next),
    async save({ text, instruction }, options) {
      if (text !== undefined) await actions.saveSummary(conversation, text, options);
      if (instruction !== undefined)
        await actions.saveSettings(conversation, { memory: { instruction } }, options);
    },
  });
}

function askToClearSummary(conversation) {
  const seen = conversation.newestSummary || conversation.summary.text;
  function check() {
    if (![seen, ""].includes(conversation.newestSummary))
      throw new Error("A newer summary has replaced this one, so nothing was deleted.");
  }
  confirmDeletion("Delete the summary?", seen, (signal) =>
    actions.saveSummary(conversation, "", { check, signal }),
  );
}

recalled.ontoggle = () => opened && draw(opened);
$("#edit-summary").onclick = () => openSummaryEditor(opened);
$("#clear-summary").onclick = () => askToClearSummary(opened);
