// The form that edits a message in place. Its text is part of the conversation's unsaved work.

import * as actions from "./actions.js";
import { button, element, fitHeight, setEnabled, setText, submitOnEnter } from "./dom.js";

const CHANGED = "Meanwhile this message has changed to the text above. Save replaces that.";
const DELETED = "This message was deleted, so your edit cannot be saved. Copy what you need.";

export class Editor {
  #conversation;
  #id;
  #message;
  #text = element("textarea", { ariaLabel: "Edit message", dir: "auto", rows: 1 });
  #note = element("p", { className: "warning", role: "status" });
  #save = element("button", { className: "primary" }, "Save");

  constructor(conversation, edit) {
    const text = this.#text;
    const id = edit.message.id;
    const discard = () => actions.discardEdit(conversation, id);
    this.#conversation = conversation;
    this.#id = id;
    const footer = element("footer", {}, button("Cancel", discard, ""), this.#save);
    this.node = element("form", {}, this.#note, text, footer);

    this.node.onkeydown = (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation();
      discard();
    };
    this.node.onsubmit = (event) => {
      event.preventDefault();
      if (!this.#save.ariaDisabled) actions.attempt(conversation, actions.saveEdit, this.#message);
    };
    text.value = edit.text;
    text.oninput = () => {
      fitHeight(text);
      conversation.keepEdit(id, { ...edit, text: text.value });
    };
    submitOnEnter(text);
    requestAnimationFrame(() => fitHeight(text)); // It has no height before it is on the page.
  }

  focus() {
    fitHeight(this.#text);
    this.#text.focus();
  }

  /** Returns the nodes to show. `message` is null if it was deleted, and `content` is its text. */
  draw(message, content) {
    const { pending, unsaved } = this.#conversation;
    const { original, text } = unsaved.edits[this.#id];
    const hasChanged = message && ![original, text].includes(message.content);
    this.#message = message;
    setText(this.#note, message ? (hasChanged ? CHANGED : "") : DELETED);
    setEnabled(this.#save, message && !pending);
    this.#text.readOnly = pending?.messageId === this.#id;
    return [hasChanged && content, this.node];
  }
}
