// Formats numbers, times and names for display.

import { element } from "./dom.js";

const ROLES = { system: "System", user: "User", assistant: "Assistant", tool: "Tool" };

export const speaker = (message) => message.name ?? ROLES[message.role] ?? message.role;
export const formatName = (template) => (template === "model" ? "the model’s own" : template);
export const number = (value) => Math.round(value).toLocaleString("en");
export const pluralize = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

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

const EXCERPT_LENGTH = 200;

export function excerpt(message) {
  const rest = message.content.length > EXCERPT_LENGTH ? "…" : "";
  const text = ` ${message.content.slice(0, EXCERPT_LENGTH)}${rest}`;
  return element("span", {}, element("b", {}, speaker(message)), text);
}

export const messageLine = (message) => element("li", {}, excerpt(message));
