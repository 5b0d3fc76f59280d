// The prompt inspector: the next prompt, its use of the context, and recent replies' statistics.

import { $, button, element, EndFollower, setItems, setText } from "./dom.js";
import { formatName, gist, messageLine, number, pluralize, speed } from "./format.js";
import * as memory from "./memory.js";
import { windowIndex } from "./preview.js";
import { explain } from "./provenance.js";

const LISTED_DROPPED = 20;
const LISTED_REPLIES = 4;
const view = $("#prompt");
const end = new EndFollower(view);
let drawn = {};

export function draw(conversation) {
  const { details, preview } = conversation;
  if (conversation === drawn.conversation && details === drawn.details && preview === drawn.preview)
    return;
  drawn = { conversation, details, preview };
  const prompt = preview?.prompt;
  $("#format").hidden = !details;
  $("#context").hidden = !prompt;
  setText($("#format"), details ? `Format: ${formatName(details)}` : "");
  setText($("#prompt-problem"), preview?.problem?.message ?? "");
  setText($("#prompt-title"), preview?.isAnswer ? "Prompt of Answer" : "Next prompt");
  end.during(() => {
    if (prompt) {
      drawContext(prompt);
      drawDropped(conversation, prompt.dropped_messages);
    }
    memory.draw(conversation);
    drawReplies(conversation);
    drawPrompt();
  });
}

function setBarWidth(bar, part, whole) {
  bar.style.width = `${(100 * part) / whole}%`;
  return bar;
}

function drawContext({ tokens, context_length: length, reserved, free }) {
  const used = tokens.length;
  const forReply = Math.min(reserved, length - used);
  const forMemory = Math.max(length - used - forReply - free, 0);
  setText($("#used"), number(used));
  setText($("#length"), number(length));
  setText($("#percent"), `${number((100 * used) / length)}% full`);
  setText($("#reserved"), `${number(forReply)} kept for the reply`);
  setText($("#set-aside"), `${number(forMemory)} kept for memory`);
  setText($("#free"), `${number(free)} free`);
  $("#set-aside").parentElement.hidden = !forMemory;
  Object.assign($("#meter"), { ariaValueNow: used, ariaValueMax: length });
  setBarWidth($("#meter .used"), used, length);
  setBarWidth($("#meter .set-aside"), forMemory, length);
  setBarWidth($("#meter .reserved"), forReply, length);
}

function drawDropped(conversation, count) {
  const pinned = new Set(conversation.pins.map(({ id }) => id));
  const newest = conversation.messages
    .slice(0, Math.max(windowIndex(conversation), 0))
    .filter(({ id }) => !pinned.has(id))
    .slice(-LISTED_DROPPED);
  $("#dropped").hidden = !count;
  setText($("#dropped summary"), `${pluralize(count, "message")} fell out of the window`);
  $("#dropped ol").start = count - newest.length + 1;
  setItems($("#dropped ol"), newest, messageLine);
}

function drawPrompt() {
  const { parts = [], tokens = [] } = drawn.preview?.prompt ?? {};
  // A node for each line, so that a selection survives while the prompt grows.
  const pieces = $("#show-ids").checked
    ? [{ text: tokens.join(" ") }]
    : parts.flatMap((part) =>
        part.control
          ? [part]
          : part.text
              .split(/(\n)/)
              .filter(Boolean)
              .map((text) => ({ text })),
      );
  setItems(view, [...pieces.entries()], ([, { text, control }]) => {
    if (control) return element("mark", { title: "Control token" }, text);
    // CSS draws the line break symbol, so copying a selection gives the exact text.
    return element("span", text === "\n" ? { className: "break" } : {}, text);
  });
}

function drawReplies(conversation) {
  function row(reply) {
    const { stats, provenance } = reply;
    const cached = element("i", { className: "used" });
    const cells = [
      gist(reply),
      speed(stats),
      element(
        "div",
        { className: "bar" },
        setBarWidth(cached, stats.cached_tokens, stats.prompt_tokens),
      ),
      `${number(stats.cached_tokens)} / ${number(stats.prompt_tokens)}`,
      provenance && button("Why?", () => explain(drawn.conversation, provenance)),
    ];
    return element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  }
  const replies = conversation.messages.filter((message) => message.stats).slice(-LISTED_REPLIES);
  $("#replies").hidden = !replies.length;
  setItems($("#replies tbody"), replies, row);
}

$("#show-ids").onchange = drawPrompt;
$("#copy").hidden = !navigator.clipboard; // It exists only on localhost and over HTTPS.
$("#copy").onclick = async ({ target }) => {
  await navigator.clipboard.writeText(view.textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
};
