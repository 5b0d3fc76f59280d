// What the service offers: models, their adapters and defaults, named formats, and bots.

import * as api from "./api.js";
import { serialized } from "./timing.js";

export let templates = [];
export let bots = [];
let entries = [];
const infos = new Map();
const listeners = [];

export const onChange = (listener) => listeners.push(listener);

function announce() {
  for (const listener of listeners) listener();
}

/** SIGHUP can change the offer, so the settings ask for it anew. */
export const refresh = serialized(async () => {
  const [named, models] = await Promise.all([api.get("templates"), api.get("v1/models")]);
  templates = named.templates;
  bots = models.data.filter((entry) => entry.type === "bot").map(({ id }) => id);
  entries = models.data.filter((entry) => entry.type === "chat");
  await fetchInfo(entryOf("").id);
  announce();
});

/** The models, without their adapters. */
export const models = () => entries.filter((entry) => !entry.parent);

/** The model that a name in the settings selects. A server with one model ignores the name. */
export function entryOf(name) {
  const plain = (text) => text.toLowerCase().replace(/:latest$/, "");
  if (!name || models().length === 1) return models().find((entry) => entry.default);
  return models().find((entry) => plain(entry.id) === plain(name));
}

export function adaptersOf(name) {
  const model = entryOf(name);
  return entries
    .filter((entry) => model && entry.parent === model.id)
    .map(({ id }) => (model.default ? id : id.slice(model.id.length + 1)));
}

/** The response of GET /model, if that has been fetched. */
export const infoOf = (name) => infos.get(entryOf(name)?.id);

/** This loads a model that has never been loaded, as a preview does. */
export async function requestInfo(name) {
  const id = entryOf(name)?.id;
  if (!id || infos.has(id)) return;
  infos.set(id, undefined);
  await fetchInfo(id).then(announce, () => {}); // If the model fails, the preview says why.
}

async function fetchInfo(id) {
  infos.set(id, await api.get(`model?${new URLSearchParams({ model: id })}`));
}
