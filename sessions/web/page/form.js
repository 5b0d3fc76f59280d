// A dialog that edits stored values. It shows what the server holds now, except in the fields that
// the user has edited. Only those fields are saved, and they are kept as unsaved work until then.

import { failure } from "./api.js";
import { openDialog } from "./dialog.js";
import { $, asTyped } from "./dom.js";

let redraw = null;

/** Brings the open form, if any, up to date. */
export const drawForm = () => redraw?.();

/**
 * `holder` is the conversation, or `pageWide`. All values are strings, by the
 * name of their field. `edited` has those that the user changed, and `values` all that are shown.
 *
 * - `stored(edited)` returns the server's values.
 * - `draw(values, edited)` adds the fields and options that the values need.
 * - `follow(name, edited)` returns the further edits that an edit brings. Null drops one.
 * - `save(edited, { check, signal })` sends them.
 */
export function openForm(dialog, holder, { stored, draw, follow, save }) {
  const form = $("form", dialog);
  // For each edited field: its `value`, and in `base` the stored value that the user saw.
  const edits = { ...holder.unsaved.forms[dialog.id] };
  const hasTyped = () => Object.keys(edits).length > 0;
  const edited = () => mapValues(edits, ({ value }) => value);
  const storedNow = () => mapValues(stored(edited()), asTyped);

  function keep(isWanted = hasTyped()) {
    const forms = { ...holder.unsaved.forms, [dialog.id]: edits };
    if (!isWanted) delete forms[dialog.id];
    holder.keep({ forms });
  }
  function edit(name, value) {
    const now = storedNow()[name] ?? "";
    if (value === null || value === now) delete edits[name];
    else edits[name] = { base: now, ...edits[name], value };
  }
  /** A field that both sides changed is saved only once the user has been told. */
  function check() {
    const now = storedNow();
    for (const [name, { base, value }] of Object.entries(edits)) {
      // An earlier attempt may have stored the value, which the server may have trimmed.
      if ([base, value, value.trim()].includes(now[name] ?? "")) continue;
      edits[name].base = now[name] ?? "";
      keep();
      const options = [...(form.elements.namedItem(name).options ?? [])];
      const text = options.find((option) => option.value === now[name])?.text ?? now[name] ?? "";
      const message = `${name} was changed by another client, to “${text}”. Save again to replace that.`;
      throw failure(message, { field: name });
    }
  }
  function fill() {
    const values = { ...storedNow(), ...edited() };
    draw?.(values, edited());
    for (const [name, value] of Object.entries(values)) {
      const field = form.elements.namedItem(name);
      if (field.value !== value) field.value = value;
    }
  }

  form.oninput = ({ target: { name, value } }) => {
    for (const each of Object.entries(follow?.(name, edited()) ?? {})) edit(...each);
    edit(name, value);
    keep();
    fill();
  };
  redraw = () => dialog.open && fill();
  fill();
  openDialog(dialog, (_, signal) => save(edited(), { check, signal }), {
    onDone: () => keep(false),
    hasTyped,
    isPageWide: !holder.uuid,
  });
}

const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value)]));

/** Gives a select element these `[value, label]` options. */
export function setOptions(select, options) {
  const shown = [...select.options].map(({ value, text }) => [value, text]);
  if (JSON.stringify(shown) === JSON.stringify(options)) return;
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
}
