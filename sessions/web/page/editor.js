// The form that edits a message in place. Its text is part of the conversation's unsaved work.

import * as actions from "./actions.js";
import { typedIn } from "./conversation.js";
import {
  button,
  element,
  escapeHandler,
  fitHeight,
  focusMessageBox,
  setEnabled,
  setText,
  submitOnEnter,
} from "./dom.js";

const CHANGED = "Meanwhile this message has changed to the text below. Saving replaces that.";
const REWRITING = "This reply is being rewritten or continued.";
const DELETED = "This message was deleted, so your edit cannot be saved. Copy what you need.";

export class Editor {
  #conversation;
  #id;
  #message;
  #text = element("textarea", { ariaLabel: "Edit message", dir: "auto", rows: 1 });
  #note = element("p", { className: "warning", role: "status" });
  #save = element("button", { className: "primary" }, "Save");

  constructor(conversation, id) {
    this.#conversation = conversation;
    this.#id = id;
    const text = this.#text;
    const question = element("p", { className: "waiting", role: "status" });
    const discard = () => {
      focusMessageBox();
      actions.discardEdit(conversation, id);
    };
    const footer = element("footer", {}, question, button("Cancel", discard, ""), this.#save);
    this.node = element("form", {}, text, this.#note, footer);

    this.node.onkeydown = escapeHandler(discard, () => typedIn(this.#edit) !== null, question);
    this.node.onsubmit = (event) => {
      event.preventDefault();
      if (this.#save.ariaDisabled) return;
      focusMessageBox(); // At once, as the next line may be typed before the server has answered.
      actions.attempt(conversation, actions.saveEdit, this.#message);
    };
    text.value = this.#edit.text;
    text.oninput = () => {
      fitHeight(text);
      conversation.keepEdit(id, { ...this.#edit, text: text.value });
    };
    submitOnEnter(text);
    requestAnimationFrame(() => fitHeight(text)); // It has no height before it is on the page.
  }

  get #edit() {
    return this.#conversation.unsaved.edits[this.#id];
  }

  focus() {
    fitHeight(this.#text);
    this.#text.focus();
  }

  /**
   * Returns the nodes to show. `message` is null if it was deleted. `content` is its text, which
   * comes last, so that it cannot push the editor or the warning out of view.
   */
  draw(message, content, isRewritten) {
    const { pending } = this.#conversation;
    const { original, text, isOvertaken } = this.#edit;
    const hasChanged =
      message && message.content !== text && (isOvertaken || message.content !== original);
    this.#message = message;
    this.#warn(!message ? DELETED : isRewritten ? REWRITING : hasChanged ? CHANGED : "");
    setEnabled(this.#save, message && !pending);
    this.#text.readOnly = pending?.editId === this.#id;
    return [this.node, hasChanged && content];
  }

  #warn(warning) {
    if (warning === this.#note.textContent) return;
    setText(this.#note, warning);
    if (warning && this.node.contains(document.activeElement))
      requestAnimationFrame(() => this.#note.scrollIntoView({ block: "nearest" }));
  }
}
