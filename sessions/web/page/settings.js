// The form for a conversation's persona, model, format, sampling, thinking and memory.

import * as actions from "./actions.js";
import * as affixes from "./affixes.js";
import * as catalog from "./catalog.js";
import { linkTo } from "./conversation.js";
import { $, element, setChildren, setText } from "./dom.js";
import { openForm, setOptions } from "./form.js";
import { pageWide } from "./storage.js";

const dialog = $("#settings");
const fields = $("form", dialog).elements;
const numbers = [...dialog.querySelectorAll("[data-number]")];
const MEMORY = ["recall", "summary"];
const EFFORTS = ["minimal", "low", "medium", "high", "xhigh", "max"];
/** The settings that are chosen from a list. Their options' values are JSON. Null: not set. */
const CHOICES = ["model", "lora", "think"];
const PERSONA = /^system\[(\d+)\]$/;
const GROUPED_DIGITS = /^-?[1-9]\d{0,2}([,. ]\d{3})+$/;

export function openSettings(conversation) {
  open(conversation, {
    title: "Settings",
    detailsOf: () => conversation.details,
    personaOf: () => conversation.system.map(({ content }) => content),
    async save(edited, options) {
      if (Object.keys(edited).length)
        await actions.saveSettings(conversation, changes(edited), options);
    },
  });
}

export const hasUnsavedCreation = () => dialog.id in pageWide.unsaved.forms;

export function openCreation() {
  function detailsOf(edited) {
    const { template } = catalog.infoOf(JSON.parse(edited.model ?? "null")) ?? catalog.infoOf("");
    const named = catalog.templates.find(({ name }) => name === template);
    return { ...named, template, settings: {}, stored_memory: {} };
  }
  async function save(edited, { signal }) {
    const { system: [persona] = [], unset, ...body } = changes(edited);
    // Without a format's name, PUT /prompt would take the other affixes from `default`.
    if (Object.keys(affixes.changes(edited)).length) body.template ??= detailsOf(edited).template;
    body.messages = edited.bot && !persona ? [] : [{ role: "system", content: persona ?? "" }];
    body.bot = edited.bot;
    body.uuid = edited.uuid?.trim() || null;
    location.hash = linkTo(await actions.create(body, signal));
  }
  open(pageWide, { title: "New conversation", isNew: true, detailsOf, personaOf: () => [], save });
}

function open(holder, { title, isNew, detailsOf, personaOf, save }) {
  setText($("#settings-title"), title);
  setText($("[type=submit]", dialog), isNew ? "Create" : "Save");
  $("#name-field").hidden = !isNew;
  openForm(dialog, holder, {
    stored: (edited) => ({
      uuid: "",
      bot: "",
      ...storedValues(detailsOf(edited), personaOf()),
      ...affixes.stored(detailsOf(edited), edited),
    }),
    draw(values, edited) {
      $("#bot-field").hidden = !(isNew && catalog.bots.length);
      setOptions(fields.bot, [["", "none"], ...catalog.bots.map((name) => [name, name])]);
      drawPersonaFields(values, values.bot || detailsOf(edited).bot);
      drawChoices(values, storedValues(detailsOf(edited), []));
      drawDefaults(JSON.parse(values.model), detailsOf(edited));
      affixes.draw(detailsOf(edited), values);
    },
    follow: (name, edited) => affixes.follow(detailsOf(edited), name, edited),
    save,
  });
  dialog.scrollTop = 0;
  catalog.refresh().catch(() => {}); // The offer from before will do.
}

function storedValues({ settings, stored_memory: memory }, persona) {
  const values = { "system[0]": "" };
  persona.forEach((text, n) => (values[`system[${n}]`] = text));
  for (const name of CHOICES) values[name] = JSON.stringify(settings[name] ?? null);
  for (const { name } of numbers) {
    const value = (MEMORY.includes(name) ? memory : settings)[name];
    values[name] = String(value?.rawJSON ?? value ?? ""); // A large seed is raw JSON.
  }
  return values;
}

/** The body of PATCH /sessions/UUID. */
function changes(edited) {
  const body = { ...affixes.changes(edited), settings: {}, memory: {}, unset: [] };
  function set(name, value) {
    const group = MEMORY.includes(name) ? "memory" : "settings";
    if (value === null) body.unset.push(`${group}.${name}`);
    else body[group][name] = value;
  }
  for (const [name, text] of Object.entries(edited)) {
    const part = PERSONA.exec(name);
    if (part) (body.system ??= [])[part[1]] = text;
    else if (CHOICES.includes(name)) set(name, JSON.parse(text));
    else if (numbers.includes(fields.namedItem(name))) set(name, readNumber(name, text.trim()));
  }
  return body;
}

/** The number stays a string, which keeps a seed exact. In a whole number, 1,024 is 1024. */
function readNumber(name, text) {
  if (fields.namedItem(name).dataset.number === "whole" && GROUPED_DIGITS.test(text))
    return text.replace(/[,. ]/g, "");
  return text.replace(",", ".") || null;
}

/** There is a field for each leading system message. */
function drawPersonaFields(values, bot) {
  const labels = Object.keys(values)
    .filter((name) => PERSONA.test(name))
    .map(
      (name, n) =>
        fields.namedItem(name)?.parentElement ??
        element(
          "label",
          {},
          n ? `Persona, part ${n + 1}` : "Persona",
          element("textarea", { name, rows: 4, dir: "auto" }),
        ),
    );
  const placeholder = bot ? `That of ${bot}` : "You are a ship’s cook. Be brief.";
  $("textarea", labels[0]).placeholder = placeholder;
  setChildren($("#personas"), labels);
}

function drawChoices(values, stored) {
  const model = JSON.parse(values.model);
  const offers = {
    model: catalog.models().map(({ id }) => id),
    lora: ["", ...catalog.adaptersOf(model)],
    think: [true, false, ...EFFORTS],
  };
  for (const name of CHOICES) {
    // A stored value stays on offer, even if the server no longer has it.
    const inUse = [stored[name], values[name]].map((value) => JSON.parse(value));
    const choices = new Set([null, ...offers[name], ...inUse]);
    const options = [...choices].map((each) => [JSON.stringify(each), choiceLabel(name, each)]);
    setOptions(fields.namedItem(name), options);
  }
}

function choiceLabel(name, value) {
  if (value === null) return name === "think" ? "default" : "the server’s default";
  if (typeof value === "boolean") return value ? "on" : "off";
  if (value === "") return name === "lora" ? "none (base model)" : "the default model";
  return name === "think" ? `${value} effort` : value;
}

/** An empty field shows the server's default, where that is known. */
function drawDefaults(model, { memory, stored_memory: storedMemory }) {
  if (catalog.entryOf(model)?.meta) catalog.requestInfo(model); // Never load a model for this.
  const defaults = catalog.infoOf(model)?.defaults ?? {};
  for (const input of numbers) {
    const { name } = input;
    let value = defaults[name];
    if (MEMORY.includes(name)) value = name in storedMemory ? null : memory?.[name];
    if (name === "seed" && value === -1) value = "random";
    input.placeholder = value?.rawJSON ?? value ?? "";
  }
}
