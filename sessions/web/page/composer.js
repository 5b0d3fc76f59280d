// The foot of the chat: the message box, Send and Stop, a waiting change and the last error.

import * as actions from "./actions.js";
import { opened } from "./conversation.js";
import { $, fitHeight, focusMessageBox, setEnabled, setText, submitOnEnter } from "./dom.js";
import * as transcript from "./transcript.js";
import * as turns from "./turns.js";

const query = $("#query");

export function drawProblem(error) {
  $("#problem").hidden = !error;
  setText($("#problem p"), error?.message ?? "");
}

export function draw({ unsaved, turn, turns: inProgress, pending, isBusy }) {
  if (query.value !== unsaved.draft) {
    query.value = unsaved.draft;
    fitHeight(query);
  }
  const focused = document.activeElement;
  // Stop appears beside Send and not in its place, where a second click would hit it.
  setEnabled($("#send"), !isBusy);
  $("#stop").hidden = !turn;
  // A change without a label has a dialog, which shows that it waits.
  const isWaiting = Boolean(pending?.label && pending.isSlow);
  $("#pending").hidden = !isWaiting;
  const cause = inProgress.length ? "the reply in progress" : "the service";
  setText($("#pending p"), isWaiting ? `${pending.label} is waiting for ${cause}.` : "");
  if (focused.closest("#stop[hidden], #pending[hidden]")) focusMessageBox();
}

export function stop() {
  if (opened.turn) actions.attempt(opened, turns.stop, opened.turn.id);
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  const line = query.value;
  if (opened.isBusy || !line.trim()) return;
  opened.loadsAllMessages = false;
  opened.keep({ draft: "" });
  actions.attempt(opened, turns.say, line);
  transcript.show(opened);
  if (document.activeElement !== query) focusMessageBox();
};
submitOnEnter(query);
query.oninput = () => {
  fitHeight(query);
  opened.keep({ draft: query.value });
};
query.onkeydown = (event) => {
  const isPlain = !(event.ctrlKey || event.metaKey || event.altKey || event.isComposing);
  if (event.key !== "ArrowUp" || query.value || !isPlain) return;
  event.preventDefault();
  transcript.editLastQuery();
};
$("#stop").onclick = stop;
$("#pending button").onclick = () => actions.cancelChange(opened);
$("#problem button").onclick = () =>
  opened ? opened.update({ problem: null, loadProblem: null }) : drawProblem(null);
