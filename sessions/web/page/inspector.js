// The prompt inspector: the next prompt, its use of the context, and recent replies' statistics.

import * as api from "./api.js";
import { $, element, keepScrolledToEnd } from "./dom.js";
import * as memory from "./memory.js";
import { whyButton } from "./provenance.js";
import { markWindow } from "./transcript.js";
import { pluralize, formatName, messageLine, number, speed } from "./format.js";

const LISTED_DROPPED = 20;
const LISTED_REPLIES = 4;
const view = $("#prompt");
let request, prompt;

export function clear() {
  request?.abort();
  prompt = null;
  view.replaceChildren();
  $("#context").hidden = true;
  $("#recalled").hidden = true;
}

export async function inspect(conversation, model) {
  request?.abort();
  request = new AbortController();
  $("#format").textContent = `Format: ${formatName(conversation.details.template)}`;
  drawReplies(conversation);
  memory.draw(conversation, request.signal);
  try {
    const query = conversation.turn?.query ?? conversation.draft;
    prompt = await api.preview(conversation.uuid, query, request.signal);
  } catch (error) {
    if (error.name === "AbortError") return;
    clear();
    $("#prompt-problem").textContent = error.message;
    return;
  }
  $("#prompt-problem").textContent = "";
  const windowIndex = prompt.dropped_messages ? conversation.windowIndex(prompt) : -1;
  keepScrolledToEnd(view, () => {
    drawContext(Number(conversation.details.settings.max_length ?? model.defaults.max_length));
    drawDropped(conversation, windowIndex);
    memory.drawRecalled(conversation, prompt.recalled, request.signal);
    drawPrompt();
  });
  markWindow(windowIndex);
}

function setBarWidth(bar, part, whole) {
  bar.style.width = `${(100 * part) / whole}%`;
  return bar;
}

function drawContext(maxLength) {
  const used = prompt.tokens.length;
  const length = prompt.context_length;
  // The tokens reserved for the reply, by the server's rule in docs/templates.md.
  const reserved = Math.min(
    maxLength > 0 ? maxLength : length,
    Math.floor(length / 4),
    length - used,
  );
  $("#context").hidden = false;
  $("#used").textContent = number(used);
  $("#length").textContent = number(length);
  $("#percent").textContent = `${number((100 * used) / length)}% full`;
  $("#reserved").textContent = `${number(reserved)} kept for the reply`;
  $("#free").textContent = `${number(length - used - reserved)} free`;
  Object.assign($("#meter"), { ariaValueNow: used, ariaValueMax: length });
  setBarWidth($("#meter .used"), used, length);
  setBarWidth($("#meter .reserved"), reserved, length);
}

function drawDropped({ messages, pinnedIds }, windowIndex) {
  const count = prompt.dropped_messages;
  const newest = messages
    .slice(0, Math.max(windowIndex, 0))
    .filter((message) => !pinnedIds.has(message.id))
    .slice(-LISTED_DROPPED);
  $("#dropped").hidden = !count;
  $("#dropped summary").textContent = `${pluralize(count, "message")} fell out of the window`;
  $("#dropped ol").start = count - newest.length + 1;
  $("#dropped ol").replaceChildren(...newest.map(messageLine));
}

function drawPrompt() {
  if (!prompt) return;
  if ($("#show-ids").checked) return view.replaceChildren(prompt.tokens.join(" "));
  const marked = new DocumentFragment();
  for (const { text, control } of prompt.parts) {
    if (control) {
      marked.append(element("mark", { title: "Control token" }, text));
      continue;
    }
    // CSS draws the line break symbol, so copying a selection gives the exact text.
    for (const piece of text.split(/(\n)/)) {
      marked.append(piece === "\n" ? element("span", { className: "break" }, piece) : piece);
    }
  }
  view.replaceChildren(marked);
}

function drawReplies(conversation) {
  const row = ({ content, stats, provenance }) =>
    element(
      "tr",
      {},
      element("td", {}, content.slice(0, 80)),
      element("td", {}, speed(stats)),
      element(
        "td",
        {},
        element(
          "div",
          { className: "bar" },
          setBarWidth(
            element("i", { className: "used" }),
            stats.cached_tokens,
            stats.prompt_tokens,
          ),
        ),
      ),
      element("td", {}, `${number(stats.cached_tokens)} / ${number(stats.prompt_tokens)}`),
      element("td", {}, provenance && whyButton(conversation, provenance)),
    );
  const replies = conversation.messages.filter((message) => message.stats).slice(-LISTED_REPLIES);
  $("#replies").hidden = !replies.length;
  $("#replies tbody").replaceChildren(...replies.map(row));
}

$("#show-ids").onchange = drawPrompt;
$("#copy").hidden = !navigator.clipboard; // It exists only on localhost and over HTTPS.
$("#copy").onclick = async ({ target }) => {
  await navigator.clipboard.writeText(view.textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
};
