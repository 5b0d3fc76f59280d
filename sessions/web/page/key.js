// The API key: asking for it, and keeping it for this tab or this device.

import { $, openDialog } from "./dom.js";

const NAME = "sessions-key";
let key = "";
let asking;

function withStorage(use) {
  try {
    use();
  } catch {
    // A browser that blocks storage throws. The key then lasts until a reload.
  }
}

function keep(value, remember) {
  key = value;
  withStorage(() => {
    for (const storage of [localStorage, sessionStorage]) storage.removeItem(NAME);
    if (key) (remember ? localStorage : sessionStorage).setItem(NAME, key);
  });
  $("#forget-key").hidden = !key;
}

export const currentKey = () => key;

/** Resolves once there is another key to try. Requests refused together share one question. */
export async function replaceKey(refused) {
  if (refused !== key) return;
  asking ??= new Promise((resolve) => {
    const dialog = $("#key");
    dialog.onclose = () => {
      asking = undefined;
      resolve();
    };
    openDialog(dialog, (fields) => {
      const typed = fields.key.value.trim().replace(/^Bearer\s+/i, "");
      if (!/^[ -~]+$/.test(typed))
        throw new Error("A key has only ASCII letters, digits and signs.");
      keep(typed, fields.remember.checked);
      fields.key.value = "";
    });
    if (refused) $(".error", dialog).textContent = "The service does not know that key.";
  });
  await asking;
}

withStorage(() => (key = sessionStorage.getItem(NAME) ?? localStorage.getItem(NAME) ?? ""));
$("#forget-key").hidden = !key;
$("#forget-key").onclick = () => {
  keep("");
  location.replace(location.pathname);
};
