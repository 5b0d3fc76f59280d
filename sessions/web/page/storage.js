// What the browser keeps across a reload: the API key, and the user's unsaved work.

const KEY_NAME = "sessions-key";

/** The name of the API key in use. Unsaved work is filed under it. */
export let owner = null;

export function setOwner(name) {
  owner = name;
}

function withStorage(use) {
  try {
    return use();
  } catch {
    return null; // Storage is blocked or full. The page then remembers only until a reload.
  }
}

export const readKey = () =>
  withStorage(() => sessionStorage.getItem(KEY_NAME) ?? localStorage.getItem(KEY_NAME)) ?? "";

export function writeKey(key, remember) {
  withStorage(() => {
    for (const storage of [localStorage, sessionStorage]) storage.removeItem(KEY_NAME);
    if (key) (remember ? localStorage : sessionStorage).setItem(KEY_NAME, key);
  });
}

// Unsaved work is kept for each tab, so that two tabs never overwrite or send each other's.
const prefix = () => `sessions-unsaved ${JSON.stringify(owner)} `;

export const readUnsaved = (uuid) =>
  withStorage(() => JSON.parse(sessionStorage.getItem(prefix() + uuid)));

/** Null removes it. */
export function writeUnsaved(uuid, unsaved) {
  withStorage(() => {
    sessionStorage.removeItem(prefix() + uuid);
    if (unsaved) sessionStorage.setItem(prefix() + uuid, JSON.stringify(unsaved));
  });
}

/** The form for a new conversation is filed under the empty name, and is left out. */
export const uuidsWithUnsaved = () =>
  (withStorage(() => Object.keys(sessionStorage)) ?? [])
    .filter((name) => name.startsWith(prefix()))
    .map((name) => name.slice(prefix().length))
    .filter(Boolean);
