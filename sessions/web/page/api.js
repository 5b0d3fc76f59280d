// The API client. A call is repeated until the service responds, or until its signal aborts.

import { $, setText } from "./dom.js";
import { currentKey, replaceKey } from "./key.js";
import { sleep, unlessAborted } from "./timing.js";

const LONGEST_WAIT_MS = 1000;
const UNREACHABLE_MESSAGE = "The service does not answer. Trying again…";

export const isReachable = () => !$("#connection").textContent;

// crypto.randomUUID is unavailable when the page is served over plain HTTP to another machine.
export const newIdempotencyKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** An error in the shape of the API's: `error` is its code, and `field` the field at fault. */
export const failure = (message, details) => Object.assign(new Error(message), details);

export function segment(name) {
  if (["", ".", ".."].includes(name)) {
    const message = `A browser cannot put the name “${name}” in an address. Use another name.`;
    throw failure(message, { error: "unaddressable" });
  }
  return encodeURIComponent(name);
}

export const sessionPath = (uuid, rest = "") => `sessions/${segment(uuid)}${rest}`;
export const botPath = (name, rest = "") => `bots/${segment(name)}${rest}`;

// A JSON.parse reviver. A seed or uuid can exceed a Number's precision and must round-trip exactly.
const keepBigIntegers = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && context
    ? JSON.rawJSON(context.source)
    : value;

const json = async (response) => JSON.parse(await response.text(), keepBigIntegers);

/**
 * `before` runs ahead of each attempt, and may throw. It may resolve to more fields for the body.
 * A DELETE has its fields in the query string. An attempt ends after `timeoutMs`.
 */
export async function call(method, path, options = {}) {
  const { idempotencyKey, signal, before, timeoutMs, read = json } = options;
  for (let wait = 250; ; wait = Math.min(2 * wait, LONGEST_WAIT_MS)) {
    const more = before && (await unlessAborted(before(), signal));
    const fields = more ? { ...options.body, ...more } : options.body;
    const [url, body] =
      method === "DELETE"
        ? [`${path}?${new URLSearchParams(fields)}`]
        : [path, JSON.stringify(fields)];
    const key = currentKey();
    const headers = {
      ...(key && { Authorization: `Bearer ${key}` }),
      ...(idempotencyKey && { "Idempotency-Key": idempotencyKey }),
    };
    let reason = UNREACHABLE_MESSAGE;
    try {
      const response = await fetch(url, {
        method,
        headers,
        body,
        cache: "no-store",
        signal: AbortSignal.any(
          [signal, timeoutMs && AbortSignal.timeout(timeoutMs)].filter(Boolean),
        ),
      });
      const isTransient = [502, 503, 504].includes(response.status);
      if (!isTransient) setText($("#connection"), "");
      if (response.ok) return await read(response);
      if (response.status === 401) {
        await replaceKey(key);
        continue;
      }
      const error = await response.json().catch(() => ({})); // A proxy's errors are not JSON.
      if (response.status === 503 && error.message) reason = error.message;
      else if (error.message) throw failure(error.message, error);
      else if (!isTransient) throw new Error(`The request failed with status ${response.status}.`);
    } catch (error) {
      // fetch's network errors are TypeErrors.
      if (!(error instanceof TypeError || error.name === "TimeoutError")) throw error;
    }
    setText($("#connection"), reason);
    await sleep(wait, signal);
  }
}

export const get = (path, signal) => call("GET", path, { signal });

/** Resolves to the final reply. `onText` gets text and reasoning so far. A retry resets both. */
export function stream(path, body, { onText, ...options }) {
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
        if (event.error) throw failure(event.message, event);
        if (event.done) return event;
        text += event.delta ?? "";
        reasoning += event.reasoning ?? "";
      }
      onText({ text, reasoning });
    }
    throw new TypeError("The stream broke off.");
  }
  return call("POST", path, { ...options, body: { ...body, stream: true }, read });
}
