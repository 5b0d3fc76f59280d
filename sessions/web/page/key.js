// Asks for the API key.

import { openDialog } from "./dialog.js";
import { $ } from "./dom.js";
import * as storage from "./storage.js";

let key = storage.readKey();
let pendingDialog;

export const currentKey = () => key;

function storeKey(value, remember) {
  key = value;
  storage.writeKey(key, remember);
  $("#forget-key").hidden = !key;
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
      if (storage.owner === null) {
        storeKey(typed, fields.remember.checked);
        resolve();
      } else {
        // The new key may be another owner's, so no waiting request may be sent with it.
        storage.writeKey(typed, fields.remember.checked);
        location.reload();
      }
    }
    openDialog($("#key"), submit, { isPageWide: true });
    if (rejectedKey) $("#key .error").textContent = "The service does not know that key.";
  });
}

// A browser without `closedby` lets Esc close the dialog.
$("#key").addEventListener("cancel", (event) => event.preventDefault());
$("#forget-key").hidden = !key;
$("#forget-key").onclick = () => {
  storeKey("");
  location.replace(location.pathname);
};
