// What the browser keeps across a reload: the API key, and the user's unsaved work.

const KEY = "sessions-key";
// "Forget key" leaves a new mark for all tabs. A tab's own key is void once the mark has changed.
const MARK = "sessions-key-forgotten";

function withStorage(use) {
  try {
    return use();
  } catch {
    return null; // Storage is blocked or full. The page then remembers only until a reload.
  }
}

export const lastForgetting = () => withStorage(() => localStorage.getItem(MARK));

export function readKey() {
  const read = () => {
    if (sessionStorage.getItem(MARK) !== lastForgetting()) sessionStorage.removeItem(KEY);
    return sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);
  };
  return withStorage(read) ?? "";
}

export function writeKey(key, remember) {
  withStorage(() => {
    for (const storage of [localStorage, sessionStorage]) storage.removeItem(KEY);
    if (lastForgetting()) sessionStorage.setItem(MARK, lastForgetting());
    (remember ? localStorage : sessionStorage).setItem(KEY, key);
  });
}

export function forgetKeyInAllTabs() {
  withStorage(() => {
    for (const storage of [localStorage, sessionStorage]) storage.removeItem(KEY);
    localStorage.setItem(MARK, Date.now());
  });
}

/** The name of the API key in use. Unsaved work is filed under it. */
export let owner = null;

// Unsaved work by uuid. Each tab has its own, so that no tab overwrites or sends another's.
const work = new Map();
const prefix = () => `sessions-unsaved ${JSON.stringify(owner)} `;
const isBlank = (value) => !value || (typeof value === "object" && !Object.keys(value).length);

export function setOwner(name) {
  owner = name;
  for (const [item, json] of withStorage(() => Object.entries(sessionStorage)) ?? []) {
    if (item.startsWith(prefix())) work.set(item.slice(prefix().length), JSON.parse(json));
  }
}

export const readUnsaved = (uuid) => work.get(uuid);

/** `created` only tells whose work it is, so it is not kept on its own. */
export function writeUnsaved(uuid, unsaved) {
  if (Object.values({ ...unsaved, created: null }).every(isBlank)) work.delete(uuid);
  else work.set(uuid, unsaved);
  withStorage(() => {
    sessionStorage.removeItem(prefix() + uuid);
    if (work.has(uuid)) sessionStorage.setItem(prefix() + uuid, JSON.stringify(unsaved));
  });
}

export const uuidsWithUnsaved = () => [...work.keys()].filter(Boolean);

/** Holds the work that belongs to no conversation. It is filed under the empty name. */
export const pageWide = {
  get unsaved() {
    return { forms: {}, leftovers: [], ...readUnsaved("") };
  },
  keep(fields) {
    writeUnsaved("", { ...this.unsaved, ...fields });
  },
};

// The work ends with the tab, so the browser asks first.
window.onbeforeunload = (event) => {
  if (work.size) event.preventDefault();
};

/** Loads the page anew, with no question: the tab stays, and so does its work. */
export function restart() {
  window.onbeforeunload = null;
  location.reload();
}
