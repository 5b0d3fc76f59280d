// Asks for the API key, and stores it for this tab or this device.

import { $, openDialog } from "./dom.js";

const STORAGE_NAME = "sessions-key";
let key = "";
let pendingDialog;

function withStorage(use) {
  try {
    use();
  } catch {
    // A browser that blocks storage throws. The key then lasts until a reload.
  }
}

function storeKey(value, remember) {
  key = value;
  withStorage(() => {
    for (const storage of [localStorage, sessionStorage]) storage.removeItem(STORAGE_NAME);
    if (key) (remember ? localStorage : sessionStorage).setItem(STORAGE_NAME, key);
  });
  $("#forget-key").hidden = !key;
}

export const currentKey = () => key;

/** Asks for a key to replace a rejected one. Concurrent callers share one dialog. */
export async function replaceKey(rejectedKey) {
  if (rejectedKey !== key) return;
  pendingDialog ??= new Promise((resolve) => {
    const dialog = $("#key");
    dialog.onclose = () => {
      pendingDialog = undefined;
      resolve();
    };
    openDialog(dialog, (fields) => {
      const typed = fields.key.value.trim().replace(/^Bearer\s+/i, "");
      if (!/^[ -~]+$/.test(typed))
        throw new Error("A key has only ASCII letters, digits and punctuation.");
      storeKey(typed, fields.remember.checked);
      fields.key.value = "";
    });
    if (rejectedKey) $(".error", dialog).textContent = "The service does not know that key.";
  });
  await pendingDialog;
}

withStorage(
  () => (key = sessionStorage.getItem(STORAGE_NAME) ?? localStorage.getItem(STORAGE_NAME) ?? ""),
);
$("#forget-key").hidden = !key;
$("#forget-key").onclick = () => {
  storeKey("");
  location.replace(location.pathname);
};
