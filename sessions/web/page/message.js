// The views of one message: a stored one with its actions, and a reply in progress.

import * as actions from "./actions.js";
import { sessionPath } from "./api.js";
import { drawContent, splitThought } from "./content.js";
import { linkTo } from "./conversation.js";
import { confirmDeletion, openDialog } from "./dialog.js";
import { $, asTyped, button, element, setChildren, setEnabled, setItems, setText } from "./dom.js";
import { Editor } from "./editor.js";
import { excerpt, number, pluralize, speaker, speed, time } from "./format.js";
import { pictureNode } from "./pictures.js";
import { explain } from "./provenance.js";
import * as turns from "./turns.js";

const FINISH_REASON_LABELS = { length: "cut at the token limit", cancelled: "stopped" };

const collapsible = (title, body) => element("details", {}, element("summary", {}, title), body);

/** What every message has. `draw` updates it in place. */
export class Bubble {
  #text;

  constructor(message) {
    this.header = element(
      "header",
      {},
      element("b", {}, speaker(message)),
      message.created && time(message.created),
    );
    this.reasoning = collapsible("Reasoning", element("div", { dir: "auto" }));
    const images = message.images ?? [];
    this.pictures = element("div", { className: "pictures" }, ...images.map(pictureNode));
    this.content = element("div", { className: "content" });
    this.calls = element("div");
    this.footer = element("footer");
    this.node = element("article", { className: `message ${message.role}`, tabIndex: -1 });
  }

  /** `body` has the nodes that take the place of the text, if any. */
  draw(message, { footer = "", body = [this.content] } = {}) {
    const { thought, answer } = splitThought(message);
    setText(this.reasoning.lastChild, thought);
    if (answer !== this.#text) drawContent(this.content, (this.#text = answer));
    const calls = (message.tool_calls ?? []).map((call, n) => [n, call.function]);
    setItems(this.calls, calls, ([, call]) =>
      collapsible(`Calls ${call.name}`, element("pre", {}, call.arguments)),
    );
    setText(this.footer, footer);
    setChildren(this.node, [
      this.header,
      thought && this.reasoning,
      this.pictures.firstChild && this.pictures,
      ...body,
      calls.length && this.calls,
      footer && this.footer,
    ]);
    return this.node;
  }
}

/** The reply of a turn in progress. Its reasoning is open until the answer starts. */
export class LiveReply {
  #bubble = new Bubble({ role: "assistant" });
  #wasThinking;

  constructor(conversation, turn) {
    this.#bubble.node.ariaBusy = "true";
    if (turn.isOwn) return;
    const stop = () => actions.attempt(conversation, turns.stop, turn.id);
    this.#bubble.header.append(button("Stop this reply", stop, "quiet stop"));
  }

  /** `extended` is the stored reply that the turn continues. */
  draw(turn, extended) {
    const message = {
      role: "assistant",
      content: (extended?.content ?? "") + (turn.text ?? ""),
      reasoning: (extended?.reasoning ?? "") + (turn.reasoning ?? ""),
      tool_calls: turn.tool_calls,
    };
    // Open or close it only when the phase changes, so that the user's own choice stays.
    const isThinking = !splitThought(message).answer.trim();
    if (isThinking !== this.#wasThinking) this.#bubble.reasoning.open = isThinking;
    this.#wasThinking = isThinking;
    const waiting = turn.state === "waiting" ? "Waiting…" : "";
    return this.#bubble.draw(message, { footer: turn.stopping ? "Stopping…" : waiting });
  }
}

/** A stored message, or a deleted one whose editor is still open. */
export class StoredMessage {
  #conversation;
  #message;
  #bubble;
  #editor = null;
  #drawn = [];
  #isPinned;
  #tag = element("span", { className: "tag" }, "Pinned");
  #buttons = element("span", { className: "actions" });
  #why = button("Why?", () => explain(this.#conversation, this.#message.provenance));
  #edit = button("Edit", () => this.edit(), "quiet edit");
  #fork = button("Fork", () => askToFork(this.#conversation, this.#message));
  #delete = button("Delete", () => askToDelete(this.#conversation, this.#message));
  #pin = button("Pin", () =>
    actions.attempt(this.#conversation, actions.setPinned, this.#message, !this.#isPinned),
  );

  constructor(conversation, message) {
    this.#conversation = conversation;
    this.#bubble = new Bubble(message);
    this.#bubble.header.append(this.#tag, this.#buttons);
    this.#bubble.node.dataset.id = message.id;
  }

  edit() {
    const { id, role, name, created, content } = this.#message;
    if (!this.#editor) {
      const edit = {
        message: { id, role, name, created },
        original: content,
        text: asTyped(content),
      };
      this.#conversation.keepEdit(id, edit);
    }
    this.#editor.focus();
  }

  /** `pin` is the message's entry in the pins, which also hold the rest of a pinned tool call. */
  draw(message, { pin, isDeleted, isRewritten }) {
    const { pending, unsaved, system } = this.#conversation;
    const edit = unsaved.edits[message.id];
    const inputs = [message, pin, pending, edit, isDeleted, isRewritten];
    if (inputs.every((input, n) => input === this.#drawn[n])) return this.#bubble.node;
    this.#drawn = inputs;
    this.#message = message;
    this.#isPinned = Boolean(pin?.pinned);

    this.#tag.hidden = !pin;
    setText(this.#pin, this.#isPinned ? "Unpin" : "Pin");
    for (const each of [this.#pin, this.#fork, this.#delete]) setEnabled(each, !pending);
    const why = message.provenance && this.#why;
    const pinButton = !system.includes(message) && this.#pin;
    const buttons = [why, this.#edit, pinButton, this.#fork, this.#delete];
    setChildren(this.#buttons, isDeleted ? [] : buttons);

    this.#editor = edit ? (this.#editor ?? new Editor(this.#conversation, message.id)) : null;
    const body = this.#editor?.draw(isDeleted ? null : message, this.#bubble.content, isRewritten);
    return this.#bubble.draw(message, { footer: formatStats(message.stats), body });
  }
}

function formatStats(stats) {
  if (!stats) return "";
  if (stats.edited) return "edited";
  const parts = [
    pluralize(stats.tokens, "token"),
    `${speed(stats)} tokens/s`,
    `${number(stats.cached_tokens)} of ${number(stats.prompt_tokens)} cached`,
    FINISH_REASON_LABELS[stats.finish_reason],
  ];
  return parts.filter(Boolean).join(" · ");
}

function askToDelete(conversation, message) {
  confirmDeletion("Delete this message?", excerpt(message), (signal) =>
    actions.deleteMessage(conversation, message, signal),
  );
}

function askToFork(conversation, message) {
  const name = $("#fork input");
  name.value = `${conversation.uuid}-fork`;
  openDialog($("#fork"), async (_, signal) => {
    const uuid = name.value.trim() || null;
    if (uuid) sessionPath(uuid); // Throws for a name that the page could not open.
    const copy = await actions.fork(conversation, message, uuid, signal);
    location.hash = linkTo(copy.uuid);
  });
  name.select();
}
