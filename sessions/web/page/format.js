// Formats numbers, times and names for display.

import { splitThought } from "./content.js";
import { element } from "./dom.js";

const ROLES = { system: "System", user: "User", assistant: "Assistant", tool: "Tool" };
const EXCERPT_LENGTH = 200;

export const speaker = (message) => message.name ?? ROLES[message.role] ?? message.role;
export const number = (value) => Math.round(value).toLocaleString("en");
export const pluralize = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Takes the details of a conversation. */
export function formatName({ template, custom_affixes: custom = [] }) {
  if (template === "model") return "the model’s own";
  if (!custom.length) return template;
  return template === "default" ? "custom affixes" : `${template} with custom affixes`;
}

export function time(stamp) {
  const date = new Date(stamp);
  const today = date.toDateString() === new Date().toDateString();
  const style = today ? { timeStyle: "short" } : { dateStyle: "medium" };
  const text = date.toLocaleString(undefined, style);
  return element("time", { dateTime: stamp, title: date.toLocaleString() }, text);
}

export function speed({ tokens, seconds }) {
  return seconds ? (tokens / seconds).toFixed(1) : "–";
}

/** The start of a message's answer and of its tool calls. If it has neither, of its thought. */
export function gist(message) {
  const { thought, answer } = splitThought(message);
  const calls = message.tool_calls ?? [];
  const written = calls.map((call) => `${call.function.name}(${call.function.arguments})`);
  const text = [answer.trim(), ...written].filter(Boolean).join(" ") || thought;
  return text.length > EXCERPT_LENGTH ? `${text.slice(0, EXCERPT_LENGTH).toWellFormed()}…` : text;
}

export const excerpt = (message) =>
  element("span", {}, element("b", {}, speaker(message)), ` ${gist(message)}`);

export const messageLine = (message) => element("li", {}, excerpt(message));
