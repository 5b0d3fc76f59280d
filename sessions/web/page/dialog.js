// Modal dialogs. Closing a dialog calls off the request that it is waiting for.

import { $, escapeHandler, focusMessageBox, setEnabled } from "./dom.js";
import { isAbort } from "./timing.js";

const WAITING_NOTE = "Waiting for the service. Cancel calls this off.";
const WAITING_AFTER_MS = 500;
const leaving = new Map();

/**
 * Opens a dialog. It closes if `submit(fields, signal)` succeeds, or shows the error and keeps
 * the input. `onDone` runs when it is submitted or cancelled, but not after `leaveDialogs`.
 * `hasTyped` tells whether cancelling drops text. A page-wide dialog belongs to no conversation.
 */
export function openDialog(dialog, submit, { onDone, hasTyped = () => false, isPageWide } = {}) {
  const form = $("form", dialog);
  const confirm = $("[type=submit]", form);
  const note = $(".waiting", form);
  const controller = new AbortController();

  function leave() {
    controller.abort();
    leaving.delete(dialog);
    dialog.close();
    // The button that opened the dialog may have gone with what it deleted.
    const focused = document.activeElement;
    if (focused === document.body || !focused.checkVisibility()) focusMessageBox();
  }
  function finish() {
    leave();
    onDone?.();
  }
  function setWaiting(isWaiting) {
    setEnabled(confirm, !isWaiting);
    // What is typed now would not be part of the request.
    for (const field of form.querySelectorAll("input, textarea")) field.readOnly = isWaiting;
    for (const field of form.querySelectorAll("select")) field.inert = isWaiting;
    note.textContent = "";
  }

  const cancel = $(".cancel", form);
  if (cancel) cancel.onclick = finish;
  dialog.onkeydown = escapeHandler(() => cancel?.click(), hasTyped, note);
  // A phone's back button. If the browser insists on closing, the typed text stays for next time.
  dialog.oncancel = (event) => (event.cancelable ? dialog.onkeydown(event) : leave());
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (confirm.ariaDisabled) return;
    setWaiting(true);
    showError(form, null);
    const timer = setTimeout(() => (note.textContent = WAITING_NOTE), WAITING_AFTER_MS);
    controller.signal.onabort = () => clearTimeout(timer);
    try {
      await submit(form.elements, controller.signal);
      if (!controller.signal.aborted) finish();
    } catch (error) {
      if (controller.signal.aborted) return;
      clearTimeout(timer);
      setWaiting(false);
      if (!isAbort(error)) showError(form, error);
    }
  };
  setWaiting(false);
  showError(form, null);
  if (!isPageWide) leaving.set(dialog, leave);
  dialog.showModal();
}

/** Closes the dialogs of a conversation that is no longer shown. */
export function leaveDialogs() {
  for (const leave of [...leaving.values()]) leave();
  $("#why").close();
}

export function confirmDeletion(question, detail, remove) {
  $("#confirm-title").textContent = question;
  $("#confirm-detail").replaceChildren(detail);
  openDialog($("#confirm"), (_, signal) => remove(signal));
}

/** Shows an error, with the form's label in place of the API's name for the field. */
function showError(form, error) {
  const problem = $(".error", form);
  for (const field of form.elements) field.ariaInvalid = null;
  problem.textContent = error?.message ?? "";
  if (!error) return;
  const name = error.field?.split(".").pop();
  const field = name && form.elements.namedItem(name);
  if (field) {
    const label = field.labels[0].firstChild.textContent.trim();
    const [first] = error.message.split(" ", 1);
    const isAboutField = first === error.field || first === name;
    problem.textContent = isAboutField
      ? label + error.message.slice(first.length)
      : `${label}: ${error.message}`;
    field.ariaInvalid = "true";
    field.focus();
  }
}
