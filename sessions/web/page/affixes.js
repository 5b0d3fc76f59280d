// The part of the settings form that chooses the format and edits its affixes.

import * as catalog from "./catalog.js";
import { $, element, setItems } from "./dom.js";
import { setOptions } from "./form.js";
import { formatName } from "./format.js";

const AFFIXES = ["prefix", "infix", "suffix", "end"];
const CUSTOM = ""; // The choice that keeps a conversation's own affixes. No format has that name.
const ESCAPES = { "\n": "\\n", "\r": "\\r", "\t": "\\t", "\\": "\\\\" };
const UNESCAPES = Object.fromEntries(Object.entries(ESCAPES).map((pair) => pair.reverse()));

const escape = (text) => text.replace(/[\n\r\t\\]/g, (found) => ESCAPES[found]);
const unescape = (text) => text.replace(/\\[nrt\\]/g, (found) => UNESCAPES[found]);
const eachAffix = (valueOf) => Object.fromEntries(AFFIXES.map((name) => [name, valueOf(name)]));
const choiceOf = (details) => (details.custom_affixes?.length ? CUSTOM : details.template);

/** Once another format is chosen, the affix fields start from that format's. */
export function stored(details, edited) {
  const source = edited.template
    ? catalog.templates.find(({ name }) => name === edited.template)
    : details;
  return { template: choiceOf(details), ...eachAffix((name) => escape(source?.[name] ?? "")) };
}

/**
 * Choosing a format drops the edited affixes. An affix needs a format that has affixes, but the
 * other fields stay as empty as the user saw them: the next one may be about to be typed.
 */
export function follow(details, name, edited) {
  if (name === "template") return eachAffix(() => null);
  const isModels = (edited.template ?? details.template) === "model";
  return AFFIXES.includes(name) && isModels ? { template: "default", ...eachAffix(() => "") } : {};
}

export function draw(details, values) {
  const names = ["model", ...catalog.templates.map(({ name }) => name)];
  const choices = [...new Set([choiceOf(details), values.template, ...names])];
  const label = (template) => formatName(template === CUSTOM ? details : { template });
  setOptions(
    $("#settings [name=template]"),
    choices.map((choice) => [choice, label(choice)]),
  );
  $("#format-warning").hidden = choiceOf(details) !== CUSTOM || values.template === CUSTOM;

  const sample = $("#affix-sample");
  const { prefix, infix, suffix, end } = values;
  const pieces = [prefix, "Hi.", infix, suffix, "Hello.", end];
  sample.hidden = values.template === "model";
  setItems(sample, [...pieces.entries()], ([n, text]) =>
    n % 3 === 1
      ? element("span", {}, text)
      : element("mark", {}, unescape(text).replaceAll("\n", "↵\n")),
  );
}

/** The request's fields for the edited format and affixes. */
export function changes(edited) {
  const affixes = AFFIXES.filter((name) => name in edited);
  return {
    ...(edited.template && { template: edited.template }),
    ...Object.fromEntries(affixes.map((name) => [name, unescape(edited[name])])),
  };
}
