// The client-side state of a conversation: its messages, draft and running turn. No DOM code.

import * as api from "./api.js";

const instances = new Map();

export class Conversation extends EventTarget {
  /** One instance per uuid, so that a draft or a stream survives switching conversations. */
  static named(uuid) {
    if (!instances.has(uuid)) instances.set(uuid, Object.assign(new Conversation(), { uuid }));
    return instances.get(uuid);
  }

  details = null;
  system = [];
  messages = [];
  draft = "";
  turn = null;
  /** By default only the newest 1,000 messages are loaded. */
  loadsAllMessages = false;
  #loads = 0;

  get unloaded() {
    return this.details.message_count - this.system.length - this.messages.length;
  }

  /** The ids of the pinned messages. A tool call and its results are pinned together. */
  get pinnedIds() {
    const groups = [];
    for (const message of this.messages) {
      const last = groups.at(-1);
      if (message.role === "tool" && last?.[0].tool_calls) last.push(message);
      else groups.push([message]);
    }
    const pins = groups.filter((group) => group.some((message) => message.pinned)).flat();
    return new Set(pins.map((message) => message.id));
  }

  /** The index in `messages` at which a preview's window starts. -1: at an unloaded message. */
  windowIndex({ window_start: id, dropped_messages: dropped }) {
    const index = this.messages.findIndex((message) => message.id === id);
    if (index >= 0) return index;
    return id !== null && dropped <= this.unloaded ? -1 : this.messages.length;
  }

  /** Resolves to null if the message was deleted. */
  async fetchMessage(id, signal) {
    try {
      return await api.get(api.sessionPath(this.uuid, `/messages/${id}`), signal);
    } catch (error) {
      if (error.error === "not_found") return null;
      throw error;
    }
  }

  async load() {
    const load = ++this.#loads;
    const details = await api.get(api.sessionPath(this.uuid));
    let all = details.messages;
    if (this.loadsAllMessages && all.length < details.message_count)
      all = await this.#allMessages();
    if (load < this.#loads && this.details) return;
    const firstNonSystem = all.findIndex((message) => message.role !== "system");
    this.details = details;
    this.system = firstNonSystem < 0 ? all : all.slice(0, firstNonSystem);
    this.messages = all.slice(this.system.length);
  }

  async refresh() {
    await this.load();
    this.#emit("change");
  }

  async change(method, rest, body) {
    await api.change(method, api.sessionPath(this.uuid, rest), body);
    await this.refresh();
  }

  async remove() {
    await api.change("DELETE", api.sessionPath(this.uuid));
    instances.delete(this.uuid);
  }

  /** Runs a turn. Without a query, the model answers the stored history. */
  say(query) {
    return this.#run("chat", { uuid: this.uuid, query }, { query });
  }

  regenerate(reply) {
    return this.#run(api.sessionPath(this.uuid, "/regenerate"), {}, { replaces: reply.id });
  }

  async stop() {
    const turn = this.turn;
    if (!turn || turn.stopping) return;
    turn.stopping = true;
    if (!api.isReachable()) turn.controller.abort();
    const cancel = () =>
      api.change("POST", api.sessionPath(this.uuid, "/cancel"), { turn: turn.key });
    // The cancel request can arrive before the turn that it targets, so repeat it until it hits.
    while (!(await cancel()).cancelled && this.turn === turn) await api.sleep(200);
    // The server may have stored the turn after the page stopped listening.
    if (turn.controller.signal.aborted) await this.refresh();
  }

  async #run(path, body, turnFields) {
    if (this.turn) return;
    const turn = {
      ...turnFields,
      text: "",
      reasoning: "",
      key: api.newIdempotencyKey(),
      controller: new AbortController(),
    };
    const onText = (soFar) => {
      Object.assign(turn, soFar);
      this.#emit("text");
    };
    this.turn = turn;
    this.#emit("turn");
    const request = { ...body, reasoning: "separate" };
    let reply;
    try {
      reply = await api.stream(path, request, {
        idempotencyKey: turn.key,
        signal: turn.controller.signal,
        onText,
      });
      await this.load();
    } catch (error) {
      if (error.name !== "AbortError") throw error;
    } finally {
      // Put a query that was not stored back into the message box.
      if (turn.query && !reply?.query_id)
        this.draft = `${turn.query}\n${this.draft}`.replace(/\n$/, "");
      this.turn = null;
      this.#emit("change");
    }
  }

  async #allMessages() {
    const all = [];
    for (let cursor = ""; cursor !== null;) {
      const query = new URLSearchParams({ limit: 1000, cursor });
      const page = await api.get(api.sessionPath(this.uuid, `/messages?${query}`));
      all.push(...page.messages);
      cursor = page.next;
    }
    return all;
  }

  #emit(type) {
    this.dispatchEvent(new Event(type));
  }
}

export const linkTo = (uuid, message) =>
  `#${new URLSearchParams({ uuid, ...(message && { message }) })}`;
