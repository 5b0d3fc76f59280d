// The form for a conversation's persona, format, adapter and sampling.

import * as api from "./api.js";
import { linkTo } from "./conversation.js";
import { $, element, openDialog } from "./dom.js";
import { formatName } from "./wording.js";

const fields = $("#settings form").elements;
const sampling = [...$("#sampling").querySelectorAll("input")];

/** Edits a conversation, or without one creates a new one. */
export async function openSettings(conversation) {
  const [model, { templates }] = await Promise.all([
    api.get("model"),
    api.get("templates"),
    conversation?.refresh(),
  ]);
  const { template, settings } = conversation?.details ?? {
    template: model.template,
    settings: {},
  };
  const system = conversation?.system.length
    ? conversation.system
    : [{ role: "system", content: "" }];

  $("#settings-title").textContent = conversation ? "Settings" : "New conversation";
  $("#settings [type=submit]").textContent = conversation ? "Save" : "Create";
  $("#name-field").hidden = Boolean(conversation);
  fields.uuid.value = "";
  const readPersona = offerPersona(system);
  const readFormat = offer(
    fields.template,
    ["model", ...templates.map(({ name }) => name)],
    template,
    formatName,
  );
  const readAdapter = offer(
    fields.lora,
    [null, "", ...model.adapters],
    settings.lora ?? null,
    adapterName,
  );
  for (const input of sampling) {
    const value = settings[input.name];
    input.value = value?.rawJSON ?? value ?? "";
    input.placeholder =
      input.name === "seed" && model.defaults.seed === -1 ? "random" : model.defaults[input.name];
  }

  openDialog($("#settings"), async () => {
    const uuid = conversation?.uuid ?? (await unusedName(fields.uuid.value.trim()));
    const put = await api.change("PUT", "prompt", {
      uuid,
      resume: true,
      messages: readPersona(),
      // Naming the same format again would drop affixes that a bot has set beside it.
      template: readFormat() === template ? null : readFormat(),
      // They are replaced whole, so those that the form lacks are sent back.
      settings: {
        ...settings,
        ...Object.fromEntries(sampling.map(readNumber)),
        lora: readAdapter(),
      },
    });
    if (conversation) await conversation.refresh();
    else location.hash = linkTo(put.uuid);
  });
}

const adapterName = (name) =>
  name === null ? "the server’s default" : name || "none (base model)";

function readNumber({ name, value, inputMode }) {
  return [name, (inputMode === "decimal" ? value.replace(",", ".") : value).trim() || null];
}

function offer(select, choices, current, label) {
  const values = choices.includes(current) ? choices : [current, ...choices];
  select.replaceChildren(...values.map((value) => new Option(label(value))));
  select.selectedIndex = values.indexOf(current);
  return () => values[select.selectedIndex];
}

/** A field for each leading system message. What it returns gives them, or null if none changed. */
function offerPersona(system) {
  const placeholder = "You are a ship’s cook. Be brief.";
  const texts = system.map(({ content }) =>
    element("textarea", { value: content, rows: 4, dir: "auto", placeholder }),
  );
  const originals = texts.map((text) => text.value);
  const isEdited = (text, n) => text.value !== originals[n];
  $("#personas").replaceChildren(
    ...texts.map((text, n) => element("label", {}, n ? `Persona, part ${n + 1}` : "Persona", text)),
  );
  const edited = ({ role, name, metadata, content }, n) => ({
    role,
    name,
    metadata,
    content: isEdited(texts[n], n) ? texts[n].value : content,
  });
  return () => (texts.some(isEdited) ? system.map(edited) : null);
}

async function unusedName(uuid) {
  if (!uuid) return null;
  try {
    await api.get(api.pathOf(uuid, "/messages?limit=1"));
  } catch (error) {
    if (error.error === "not_found") return uuid;
    throw error;
  }
  throw Object.assign(new Error("A conversation has that name already. Choose another."), {
    field: "uuid",
  });
}
