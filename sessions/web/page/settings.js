// The form for a conversation's persona, format, adapter and sampling.

import * as api from "./api.js";
import { linkTo } from "./conversation.js";
import { $, element, openDialog } from "./dom.js";
import { formatName } from "./format.js";

const fields = $("#settings form").elements;
const sampling = [...$("#sampling").querySelectorAll("input")];

/** Opens the settings of a conversation. Without an argument, the form creates a conversation. */
export async function openSettings(conversation) {
  const [{ templates }] = await Promise.all([api.get("templates"), conversation?.refresh()]);
  const model = await api.modelOf(conversation);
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
  const readPersona = fillPersonaFields(system);
  const readFormat = fillSelect(
    fields.template,
    ["model", ...templates.map(({ name }) => name)],
    template,
    formatName,
  );
  const readAdapter = fillSelect(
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
    const uuid = conversation?.uuid ?? (await checkNameIsFree(fields.uuid.value.trim()));
    const put = await api.change("PUT", "prompt", {
      uuid,
      resume: true,
      messages: readPersona(),
      // Sending an unchanged format name would reset affixes that another client has overridden.
      template: readFormat() === template ? null : readFormat(),
      // A PUT replaces all settings, so send back those that the form does not show.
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

/** Fills a select element, and returns a function that reads the chosen value. */
function fillSelect(select, choices, current, label) {
  const values = choices.includes(current) ? choices : [current, ...choices];
  select.replaceChildren(...values.map((value) => new Option(label(value))));
  select.selectedIndex = values.indexOf(current);
  return () => values[select.selectedIndex];
}

/**
 * Adds a field for each leading system message.
 * Returns a function that reads the messages, or gives null if none was edited.
 */
function fillPersonaFields(system) {
  const placeholder = "You are a ship’s cook. Be brief.";
  const texts = system.map(({ content }) =>
    element("textarea", { value: content, rows: 4, dir: "auto", placeholder }),
  );
  const originals = texts.map((text) => text.value);
  const isEdited = (text, n) => text.value !== originals[n];
  $("#personas").replaceChildren(
    ...texts.map((text, n) => element("label", {}, n ? `Persona, part ${n + 1}` : "Persona", text)),
  );
  const edited = ({ role, name, metadata, pinned, content }, n) => ({
    role,
    name,
    metadata,
    pinned,
    content: isEdited(texts[n], n) ? texts[n].value : content,
  });
  return () => (texts.some(isEdited) ? system.map(edited) : null);
}

async function checkNameIsFree(uuid) {
  if (!uuid) return null;
  try {
    await api.get(api.sessionPath(uuid, "/messages?limit=1"));
  } catch (error) {
    if (error.error === "not_found") return uuid;
    throw error;
  }
  throw Object.assign(new Error("A conversation has that name already. Choose another."), {
    field: "uuid",
  });
}
