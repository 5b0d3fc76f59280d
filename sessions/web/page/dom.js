// DOM helpers. Strings are always inserted as text nodes, never parsed as HTML.
// The views redraw often, so the setters touch only what differs: focus and selection stay.

const NEAR_END_PX = 40;

export const $ = (selector, within = document) => within.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const button = (label, onclick, className = "quiet") =>
  element("button", { type: "button", className, onclick }, label);

/** Unlike a `disabled` button, such a button keeps the focus. `guardButtons` drops its clicks. */
export function setEnabled(node, isEnabled) {
  node.ariaDisabled = isEnabled ? null : "true";
}

/** The second click of a double click, or a held key, must not act on what the first brought up. */
export function guardButtons() {
  function drop(event) {
    event.preventDefault();
    event.stopPropagation();
  }
  function onClick(event) {
    const target = event.target.closest("button");
    const isSecond = event.detail > 1 && !target?.matches(".repeatable");
    if (target && (target.ariaDisabled || isSecond)) drop(event);
  }
  function onKey(event) {
    if (event.repeat && event.key === "Enter" && event.target.matches("button")) drop(event);
  }
  addEventListener("click", onClick, { capture: true });
  addEventListener("keydown", onKey, { capture: true });
}

export function setText(node, text) {
  const old = node.textContent;
  if (text === old) return;
  if (old && text.startsWith(old)) node.lastChild.appendData(text.slice(old.length));
  else node.textContent = text;
}

/** Like replaceChildren, but existing children stay in place. Falsy entries are left out. */
export function setChildren(parent, entries) {
  const nodes = entries.filter(Boolean);
  const kept = new Set(nodes);
  const focused = document.activeElement;
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
  // Moving a node drops its focus.
  if (focused.isConnected && document.activeElement !== focused)
    focused.focus({ preventScroll: true });
}

/** Keeps what was made for a key from one drawing to the next, for as long as the key is drawn. */
export class Recycler {
  #previous = new Map();
  #current = new Map();

  get(key, make) {
    if (!this.#current.has(key)) this.#current.set(key, this.#previous.get(key) ?? make());
    return this.#current.get(key);
  }

  endDrawing() {
    this.#previous = this.#current;
    this.#current = new Map();
  }
}

const recyclers = new WeakMap();

/** Gives `parent` a child for each item. The child of an unchanged item stays. */
export function setItems(parent, items, make) {
  if (!recyclers.has(parent)) recyclers.set(parent, new Recycler());
  const recycler = recyclers.get(parent);
  setChildren(
    parent,
    items.map((item) => recycler.get(JSON.stringify(item), () => make(item))),
  );
  recycler.endDrawing();
}

/** Keeps a scrolling view at its end, unless the user has scrolled away or is working in it. */
export class EndFollower {
  #view;
  #height = 0; // Before the latest resize.

  constructor(view) {
    this.#view = view;
    new ResizeObserver(() => {
      if (this.#height) this.during(() => {});
      this.#height = view.clientHeight;
    }).observe(view);
  }

  get isFollowing() {
    const view = this.#view;
    const selection = getSelection();
    if (!selection.isCollapsed && view.contains(selection.anchorNode)) return false;
    if ($("textarea:focus", view)) return false;
    const height = Math.max(this.#height, view.clientHeight);
    return view.scrollHeight - view.scrollTop - height < NEAR_END_PX;
  }

  during(change) {
    const wasFollowing = this.isFollowing;
    change();
    if (wasFollowing) this.#view.scrollTop = this.#view.scrollHeight;
  }
}

export function fitHeight(textarea) {
  textarea.style.height = "";
  if (!(textarea.value && textarea.scrollHeight)) return;
  const borders = textarea.offsetHeight - textarea.clientHeight;
  textarea.style.height = `${textarea.scrollHeight + borders}px`;
}

/** A text as a textarea would return it. */
export const asTyped = (text) => text.replace(/\r\n?/g, "\n");

export const isTouch = matchMedia("(pointer: coarse)").matches;

/** Where the focus goes when a task is done. On a touch screen that would raise the keyboard. */
export const focusMessageBox = () =>
  $(isTouch ? "#transcript" : "#query").focus({ preventScroll: true });

/** Makes a handler for Esc that calls `cancel`. If that would drop typed text, it first asks. */
export function escapeHandler(cancel, hasTyped, note) {
  const question = "Press Esc again to discard what you typed.";
  return (event) => {
    if (event.type === "keydown" && (event.key !== "Escape" || event.isComposing)) {
      if (note.textContent === question) note.textContent = "";
      return;
    }
    event.preventDefault();
    event.stopPropagation();
    if (event.repeat) return;
    if (hasTyped() && note.textContent !== question) note.textContent = question;
    else cancel();
  };
}

/** Enter submits the form, except with Shift, on a touch keyboard or during IME composition. */
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch) return;
    event.preventDefault();
    if (!event.repeat) textarea.form.requestSubmit(); // A held key must not also send the draft.
  });
}
