// Vercel's AI SDK on its default provider. The environment has the base URL.

import assert from "node:assert/strict";
import { openai } from "@ai-sdk/openai";
import { cosineSimilarity, embed, embedMany, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const { OPENAI_BASE_URL, OPENAI_API_KEY, TWO_CALLS, THOUGHT } = process.env;
const THINKS_AND_CALLS = TWO_CALLS.replace("«", "«<think>\nHm.\n</think>\n\n");

const realFetch = globalThis.fetch;
let lastBody;
globalThis.fetch = (url, options) => {
  assert.equal(new URL(url).origin, new URL(OPENAI_BASE_URL).origin);
  if (options.body) lastBody = JSON.parse(options.body);
  return realFetch(url, options);
};

async function call(method, path, json) {
  const headers = { Authorization: `Bearer ${OPENAI_API_KEY}` };
  const body = json && JSON.stringify(json);
  return (await fetch(new URL(path, OPENAI_BASE_URL), { method, headers, body })).json();
}

async function stored(uuid) {
  const { messages } = await call("GET", `/sessions/${uuid}`);
  return messages
    .filter((message) => message.role !== "system")
    .map((message) => [message.content, message.reasoning, message.tool_calls?.length]);
}

const inputSchema = z.object({ a: z.number(), b: z.number() });
const tools = {
  add: tool({ inputSchema, execute: async ({ a, b }) => a + b }),
  mul: tool({ inputSchema, execute: async ({ a, b }) => a * b }),
};

async function turn(generate, messages, content, options = {}) {
  messages.push({ role: "user", content });
  const result = await generate({
    model: openai("local"),
    messages: [...messages],
    tools,
    stopWhen: stepCountIs(3),
    providerOptions: { openai: options },
  });
  // Version 7 has moved the messages of all steps to `responseMessages`.
  messages.push(...((await result.responseMessages) ?? (await result.response).messages));
  return { text: await result.text, id: (await result.response).id };
}

const HISTORY = [
  [THINKS_AND_CALLS, undefined, undefined],
  ["Sure.", "Hm.", 2],
  ["3", undefined, undefined],
  ["7", undefined, undefined],
  ["3", undefined, undefined],
  [THOUGHT, undefined, undefined],
  ["Yes.", "Hm.", undefined],
  ["«Bye»", undefined, undefined],
  ["Bye", undefined, undefined],
];

for (const generate of [generateText, streamText]) {
  const messages = [];
  assert.equal((await turn(generate, messages, THINKS_AND_CALLS)).text, "3");
  assert.equal((await turn(generate, messages, THOUGHT)).text, "Yes.");
  const last = await turn(generate, messages, "«Bye»");
  assert.ok(lastBody.input.some((item) => item.type === "item_reference"));
  assert.deepEqual(await stored(last.id), HISTORY);

  await call("DELETE", `/v1/responses/${last.id}`);
  await assert.rejects(turn(generateText, messages, "And?"), /no stored item/);

  const allowedTools = { toolNames: ["mul"] };
  assert.equal((await turn(generate, [], TWO_CALLS, { allowedTools })).text, "2");

  const { id: conversation } = await call("POST", "/v1/conversations");
  await turn(generate, [], THOUGHT, { conversation });
  await turn(generate, [], "«Bye»", { conversation });
  assert.deepEqual(await stored(conversation), HISTORY.slice(5));
}

const model = openai.embedding("text-embedding-3-small");
const values = ["A cat.", "The ferry leaves at noon!"];
const { data } = await call("POST", "/v1/embeddings", { input: values });
const { embeddings } = await embedMany({ model, values });
const { embedding } = await embed({ model, value: values[1] });
// Batches are sized by time, and a different batch rounds differently.
for (const [vector, index] of [[embeddings[0], 0], [embeddings[1], 1], [embedding, 1]]) {
  assert.ok(cosineSimilarity(vector, data[index].embedding) > 0.9999);
}

// The manual's recipe, which the test has written beside this file.
await import("./recipe.mjs");
const turns = (await stored(lastBody.conversation)).map(([content]) => content);
assert.deepEqual(turns, ["My name is Ann.", "ok", "Who am I?", "ok"]);
