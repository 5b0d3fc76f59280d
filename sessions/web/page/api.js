// Calls to the service. Each waits out a restart, and a change happens once however often it is sent.

import { $ } from "./dom.js";
import { currentKey, replaceKey } from "./key.js";

const LONGEST_WAIT_MS = 1000;
const LOST = "The service does not answer. Trying again…";

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export const isReachable = () => !$("#connection").textContent;

// Not crypto.randomUUID, which a page served over plain HTTP to another machine lacks.
export const newTurnKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export function pathOf(uuid, rest = "") {
  if (uuid === "." || uuid === "..") {
    throw new Error(`A browser cannot put the name “${uuid}” in an address. Use another name.`);
  }
  return `sessions/${encodeURIComponent(uuid)}${rest}`;
}

// A seed or a chat id may have more digits than a number holds, and must be sent back whole.
const exactly = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && context
    ? JSON.rawJSON(context.source)
    : value;

const json = async (response) => JSON.parse(await response.text(), exactly);
const refusal = (body) => Object.assign(new Error(body.message), body);

async function call(method, path, { body, turnKey, signal, read = json }) {
  for (let wait = 250; ; wait = Math.min(2 * wait, LONGEST_WAIT_MS)) {
    const key = currentKey();
    const headers = {
      ...(key && { Authorization: `Bearer ${key}` }),
      ...(turnKey && { "Idempotency-Key": turnKey }),
    };
    let reason = LOST;
    try {
      const options = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
      const response = await fetch(path, options);
      const isPassing = [502, 503, 504].includes(response.status);
      if (!isPassing) $("#connection").textContent = "";
      if (response.ok) return await read(response);
      if (response.status === 401) {
        await replaceKey(key);
        continue;
      }
      const failure = await response.json().catch(() => ({})); // A proxy's errors are not JSON.
      if (response.status === 503 && failure.message) reason = failure.message;
      else if (failure.message) throw refusal(failure);
      else if (!isPassing) throw new Error(`The request failed with status ${response.status}.`);
    } catch (error) {
      if (!(error instanceof TypeError)) throw error; // That is how fetch reports the network.
    }
    $("#connection").textContent = reason;
    await sleep(wait);
  }
}

export const get = (path, signal) => call("GET", path, { signal });
export const change = (method, path, body) => call(method, path, { body, turnKey: newTurnKey() });

export const preview = (uuid, query, signal) =>
  call("POST", pathOf(uuid, "/prompt"), { body: { query, parts: true }, signal });

/** Gives the reply. `onText` gets all the text so far, which starts over after a reconnection. */
export function stream(path, body, { turnKey, signal, onText }) {
  async function read(response) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let [text, unfinished] = ["", ""];
    for (let chunk; !(chunk = await reader.read()).done;) {
      const lines = (unfinished + chunk.value).split("\n");
      unfinished = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data: "))) {
        const event = JSON.parse(line.slice("data: ".length));
        if (event.error === "busy") throw new TypeError("The service is restarting.");
        if (event.error) throw refusal(event);
        if (event.done) return event;
        text += event.delta ?? "";
      }
      onText(text);
    }
    throw new TypeError("The stream broke off.");
  }
  return call("POST", path, { body: { ...body, stream: true }, turnKey, signal, read });
}
