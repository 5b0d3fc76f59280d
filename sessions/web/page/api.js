// The API client. Calls are retried until the service responds, and changes carry an idempotency
// key so that a retry never applies them twice.

import { $ } from "./dom.js";
import { currentKey, replaceKey } from "./key.js";

const LONGEST_WAIT_MS = 1000;
const UNREACHABLE_MESSAGE = "The service does not answer. Trying again…";

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export const isReachable = () => !$("#connection").textContent;

// crypto.randomUUID is unavailable when the page is served over plain HTTP to another machine.
export const newIdempotencyKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export function sessionPath(uuid, rest = "") {
  if (uuid === "." || uuid === "..") {
    throw new Error(`A browser cannot put the name “${uuid}” in an address. Use another name.`);
  }
  return `sessions/${encodeURIComponent(uuid)}${rest}`;
}

// A JSON.parse reviver. A seed or uuid can exceed a Number's precision and must round-trip exactly.
const keepBigIntegers = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && context
    ? JSON.rawJSON(context.source)
    : value;

const json = async (response) => JSON.parse(await response.text(), keepBigIntegers);
const apiError = (body) => Object.assign(new Error(body.message), body);

async function call(method, path, { body, idempotencyKey, signal, read = json }) {
  for (let wait = 250; ; wait = Math.min(2 * wait, LONGEST_WAIT_MS)) {
    const key = currentKey();
    const headers = {
      ...(key && { Authorization: `Bearer ${key}` }),
      ...(idempotencyKey && { "Idempotency-Key": idempotencyKey }),
    };
    let reason = UNREACHABLE_MESSAGE;
    try {
      const options = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
      const response = await fetch(path, options);
      const isTransient = [502, 503, 504].includes(response.status);
      if (!isTransient) $("#connection").textContent = "";
      if (response.ok) return await read(response);
      if (response.status === 401) {
        await replaceKey(key);
        continue;
      }
      const failure = await response.json().catch(() => ({})); // A proxy's errors are not JSON.
      if (response.status === 503 && failure.message) reason = failure.message;
      else if (failure.message) throw apiError(failure);
      else if (!isTransient) throw new Error(`The request failed with status ${response.status}.`);
    } catch (error) {
      if (!(error instanceof TypeError)) throw error; // fetch's network errors are TypeErrors.
    }
    $("#connection").textContent = reason;
    await sleep(wait);
  }
}

export const get = (path, signal) => call("GET", path, { signal });
export const change = (method, path, body) =>
  call(method, path, { body, idempotencyKey: newIdempotencyKey() });

/** The model that a conversation's settings name. If that fails, a turn will say why. */
export const modelOf = (conversation) => {
  const name = conversation?.details.settings.model;
  if (!name) return get("model");
  return get(`model?model=${encodeURIComponent(name)}`).catch(() => get("model"));
};

export const preview = (uuid, query, signal) =>
  call("POST", sessionPath(uuid, "/prompt"), { body: { query, parts: true }, signal });

/** Resolves to the final reply. `onText` gets text and reasoning so far. A retry resets both. */
export function stream(path, body, { idempotencyKey, signal, onText }) {
  async function read(response) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let text = "";
    let reasoning = "";
    let partialLine = "";
    for (let chunk; !(chunk = await reader.read()).done;) {
      const lines = (partialLine + chunk.value).split("\n");
      partialLine = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data: "))) {
        const event = JSON.parse(line.slice("data: ".length));
        if (event.error === "busy") throw new TypeError("The service is restarting.");
        if (event.error) throw apiError(event);
        if (event.done) return event;
        text += event.delta ?? "";
        reasoning += event.reasoning ?? "";
      }
      onText({ text, reasoning });
    }
    throw new TypeError("The stream broke off.");
  }
  return call("POST", path, { body: { ...body, stream: true }, idempotencyKey, signal, read });
}
