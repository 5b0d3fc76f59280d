// The inspector's memory section: the settings, the pins, the summary and the recalled messages.

import * as api from "./api.js";
import { $, element, openDialog, showProblem } from "./dom.js";
import { messageLine, pluralize } from "./format.js";
import { confirmDeletion } from "./message.js";
import { messageLink } from "./provenance.js";

let drawnFor;

function report(error) {
  if (error.name !== "AbortError") showProblem(error);
}

const fetchSummary = async ({ uuid }, signal) =>
  (await api.get(api.sessionPath(uuid, "/summary"), signal)).text;

export function draw(conversation, signal) {
  const { recall, summary } = conversation.details.memory;
  const budget = (tokens) => (tokens ? pluralize(tokens, "token") : "off");
  $("#memory-settings").textContent = `Recall: ${budget(recall)} · Summary: ${budget(summary)}`;
  drawPins(conversation, signal).catch(report);
  if (conversation !== drawnFor) $("#summary").hidden = true;
  drawnFor = conversation;
  drawSummary(conversation, signal).catch(report);
}

/** The texts are fetched only while the list is open, as every pause in typing changes them. */
export function drawRecalled(conversation, ids, signal) {
  const details = $("#recalled");
  async function fill() {
    if (!details.open) return $("ul", details).replaceChildren();
    const links = await Promise.all(ids.map((id) => messageLink(conversation, id, signal)));
    $("ul", details).replaceChildren(...links.map((link) => element("li", {}, link)));
  }
  details.hidden = !ids.length;
  $("summary", details).textContent = `${pluralize(ids.length, "message")} recalled`;
  details.ontoggle = () => fill().catch(report);
  fill().catch(report);
}

async function drawPins({ uuid }, signal) {
  const { messages: pins } = await api.get(api.sessionPath(uuid, "/messages?pinned=true"), signal);
  $("#pins").hidden = !pins.length;
  $("#pins summary").textContent = pluralize(pins.length, "pin");
  $("#pins ul").replaceChildren(...pins.map(messageLine));
}

async function drawSummary(conversation, signal) {
  const text = await fetchSummary(conversation, signal);
  // A stored summary can be read and cleared even after summaries were turned off.
  $("#summary").hidden = !(text || conversation.details.memory.summary);
  $("#summary-text").textContent = text || "None yet.";
  $("#clear-summary").hidden = !text;
  $("#edit-summary").onclick = () => editSummary(conversation).catch(showProblem);
  $("#clear-summary").onclick = () =>
    confirmDeletion("Delete the summary?", () => conversation.change("DELETE", "/summary"));
}

async function editSummary(conversation) {
  const { text, instruction } = $("#summary-editor form").elements;
  text.value = await fetchSummary(conversation);
  instruction.value = conversation.details.memory.instruction;
  const original = { text: text.value, instruction: instruction.value };
  // Only edits are sent, so that a newer summary stays, and a default instruction stays a default.
  openDialog($("#summary-editor"), async () => {
    const { uuid } = conversation;
    if (text.value !== original.text)
      await api.change("PUT", api.sessionPath(uuid, "/summary"), { text: text.value });
    if (instruction.value !== original.instruction) {
      const memory = { instruction: instruction.value };
      await api.change("PUT", "prompt", { uuid, resume: true, memory });
    }
    await conversation.refresh();
  });
}
