// Asks for the API key, and forgets it.

import { openDialog } from "./dialog.js";
import { $ } from "./dom.js";
import * as storage from "./storage.js";

let forgetting = storage.lastForgetting();
let key = storage.readKey();
let pendingDialog;

export function currentKey() {
  followOtherTabs(); // A tab that was frozen has missed the event.
  return key;
}

function followOtherTabs() {
  if (key && storage.lastForgetting() !== forgetting) signOut();
}

function signOut() {
  key = "";
  history.replaceState(null, "", location.pathname);
  storage.restart();
}

/** Asks for a key to replace a rejected one. Concurrent callers share one dialog. */
export async function replaceKey(rejectedKey) {
  if (rejectedKey !== key) return;
  pendingDialog ??= askForKey(rejectedKey).finally(() => (pendingDialog = undefined));
  await pendingDialog;
}

function askForKey(rejectedKey) {
  return new Promise((resolve) => {
    function submit(fields) {
      const typed = fields.key.value.trim().replace(/^Bearer\s+/i, "");
      if (!/^[ -~]+$/.test(typed))
        throw new Error("A key has only ASCII letters, digits and punctuation.");
      fields.key.value = "";
      storage.writeKey(typed, fields.remember.checked);
      // The new key may be another owner's, so no waiting request may be sent with it.
      if (storage.owner !== null) return storage.restart();
      [key, forgetting] = [typed, storage.lastForgetting()];
      $("#forget-key").hidden = false;
      resolve();
    }
    openDialog($("#key"), submit, { isPageWide: true });
    if (rejectedKey) $("#key .error").textContent = "The service does not know that key.";
  });
}

addEventListener("storage", followOtherTabs);
$("#forget-key").hidden = !key;
$("#forget-key").onclick = () => {
  storage.forgetKeyInAllTabs();
  signOut();
};
