// The dialogs for bots: their list, and one bot's persona, time zone and documents.

import * as api from "./api.js";
import * as catalog from "./catalog.js";
import { confirmDeletion, openDialog } from "./dialog.js";
import { $, asTyped, button, element, setText } from "./dom.js";
import { pluralize } from "./format.js";

const list = $("#bots");
const editor = $("#bot");
const fields = $("form", editor).elements;
const EDITABLE = ["system", "timezone"];
const NEW = { name: "", system: "", timezone: "", updated: "" };

const showProblemIn = (dialog) => (error) => setText($(".error", dialog), error.message);
const documentPath = (name, title) => api.botPath(name, `/documents/${api.segment(title)}`);
const change = (method, path, options) =>
  api.call(method, path, { idempotencyKey: api.newIdempotencyKey(), ...options });

export function openBots() {
  openDialog(list, () => openBot(NEW), { isPageWide: true });
  drawList().catch(showProblemIn(list));
}

async function drawList() {
  const { bots } = await api.get("bots");
  $("ul", list).replaceChildren(...bots.map(botEntry));
  catalog.refresh().catch(() => {});
}

function botEntry({ name, room_count: rooms, document_count: documents }) {
  async function open() {
    const bot = await api.get(api.botPath(name));
    $(".cancel", list).click();
    openBot(bot);
  }
  const about = `${pluralize(rooms, "room")} and ${pluralize(documents, "document")}`;
  const remove = () =>
    confirmDeletion(`Delete “${name}”?`, `That deletes its ${about}.`, async (signal) => {
      await change("DELETE", api.botPath(name), { body: { with_rooms: rooms > 0 }, signal });
      await drawList();
    });
  return entry(name, about, () => open().catch(showProblemIn(list)), remove);
}

function entry(name, about, open, remove) {
  const deletion = Object.assign(button("Delete", remove), { ariaLabel: `Delete ${name}` });
  return element("li", {}, button(name, open), element("small", {}, about), deletion);
}

function openBot(seen) {
  const edited = () => EDITABLE.filter((name) => fields[name].value !== asTyped(seen[name]));
  /** PUT replaces the whole bot, so the fields that were not edited are read again. */
  async function save(_, signal) {
    const name = seen.name || fields.name.value.trim();
    const now = seen.name ? await api.get(api.botPath(name), signal) : NEW;
    const body = { ...now, if_updated: now.updated };
    for (const field of edited()) {
      body[field] = fields[field].value;
      if (now[field] === seen[field]) continue;
      seen = { ...seen, [field]: now[field] };
      const problem = `was changed by another client, to “${now[field]}”.`;
      throw api.failure(`${field} ${problem} Save again to replace that.`, { field });
    }
    await change("PUT", api.botPath(name), { body, signal }).catch((error) => {
      if (seen.name || error.field !== "if_updated") throw error;
      throw api.failure("A bot has that name already. Choose another.", { field: "name" });
    });
  }

  setText($("h2", editor), seen.name || "New bot");
  for (const name of ["name", ...EDITABLE]) fields[name].value = seen[name];
  fields.name.parentElement.hidden = Boolean(seen.name);
  $("#documents").hidden = !seen.name;
  $("#documents ul").replaceChildren();
  $("#document-text").hidden = true;
  fields.files.onchange = () => addFiles(seen.name).catch(showProblemIn(editor));
  const hasTyped = () => edited().length > 0;
  openDialog(editor, save, { isPageWide: true, hasTyped, onDone: openBots });
  if (seen.name) drawDocuments(seen.name).catch(showProblemIn(editor));
}

async function drawDocuments(name) {
  function documentEntry({ title, passages }) {
    async function show() {
      $("#document-text").textContent = (await api.get(documentPath(name, title))).text;
      $("#document-text").hidden = false;
    }
    const remove = () =>
      confirmDeletion(`Delete “${title}”?`, "The bot will no longer know it.", async (signal) => {
        await change("DELETE", documentPath(name, title), { signal });
        $("#document-text").hidden = true;
        await drawDocuments(name);
      });
    const open = () => show().catch(showProblemIn(editor));
    return entry(title, pluralize(passages, "passage"), open, remove);
  }
  const { documents } = await api.get(api.botPath(name, "/documents"));
  $("#documents ul").replaceChildren(...documents.map(documentEntry));
}

async function addFiles(name) {
  const files = [...fields.files.files];
  fields.files.value = "";
  for (const file of files) {
    const text = await file.text();
    if (/[\0\ufffd]/.test(text)) throw new Error(`${file.name} is not text in UTF-8.`);
    await change("PUT", documentPath(name, file.name.replace(/(?<=.)\.\w+$/, "")), {
      body: { text },
    });
    await drawDocuments(name);
  }
}
