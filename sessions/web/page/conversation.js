// One conversation as the page knows it, with its draft and its running turn. It draws nothing.

import * as api from "./api.js";

const known = new Map();

export class Conversation extends EventTarget {
  /** The same object for a name each time, so a draft or a stream survives a look elsewhere. */
  static named(uuid) {
    if (!known.has(uuid)) known.set(uuid, Object.assign(new Conversation(), { uuid }));
    return known.get(uuid);
  }

  details = null;
  system = [];
  messages = [];
  draft = "";
  turn = null;
  /** The service gives the newest 1,000 messages at once; the others are fetched only if wanted. */
  wantsAll = false;
  #loads = 0;

  get unloaded() {
    return this.details.message_count - this.system.length - this.messages.length;
  }

  async load() {
    const load = ++this.#loads;
    const details = await api.get(api.pathOf(this.uuid));
    let all = details.messages;
    if (this.wantsAll && all.length < details.message_count) all = await this.#allMessages();
    if (load < this.#loads && this.details) return;
    const firstSaid = all.findIndex((message) => message.role !== "system");
    this.details = details;
    this.system = firstSaid < 0 ? all : all.slice(0, firstSaid);
    this.messages = all.slice(this.system.length);
  }

  async refresh() {
    await this.load();
    this.#tell("change");
  }

  async change(method, rest, body) {
    await api.change(method, api.pathOf(this.uuid, rest), body);
    await this.refresh();
  }

  async remove() {
    await api.change("DELETE", api.pathOf(this.uuid));
    known.delete(this.uuid);
  }

  /** Without a query, it answers the messages that wait. */
  say(query) {
    return this.#run("chat", { uuid: this.uuid, query }, { query });
  }

  regenerate(reply) {
    return this.#run(api.pathOf(this.uuid, "/regenerate"), {}, { replaces: reply.id });
  }

  async stop() {
    const turn = this.turn;
    if (!turn || turn.stopping) return;
    turn.stopping = true;
    if (!api.isReachable()) turn.abandon.abort();
    const cancel = () => api.change("POST", api.pathOf(this.uuid, "/cancel"), { turn: turn.key });
    // The cancel can overtake its turn, and then finds nothing to end.
    while (!(await cancel()).cancelled && this.turn === turn) await api.sleep(200);
    if (turn.abandon.signal.aborted) await this.refresh(); // It may have been stored unseen.
  }

  async #run(path, body, shown) {
    if (this.turn) return;
    const turn = { ...shown, text: "", key: api.newTurnKey(), abandon: new AbortController() };
    const onText = (text) => {
      turn.text = text;
      this.#tell("text");
    };
    this.turn = turn;
    this.#tell("turn");
    let reply;
    try {
      reply = await api.stream(path, body, {
        turnKey: turn.key,
        signal: turn.abandon.signal,
        onText,
      });
      await this.load();
    } catch (error) {
      if (error.name !== "AbortError") throw error;
    } finally {
      // A line that was not stored goes back to where it was typed.
      if (turn.query && !reply?.query_id)
        this.draft = `${turn.query}\n${this.draft}`.replace(/\n$/, "");
      this.turn = null;
      this.#tell("change");
    }
  }

  async #allMessages() {
    const all = [];
    for (let cursor = ""; cursor !== null;) {
      const query = new URLSearchParams({ limit: 1000, cursor });
      const page = await api.get(api.pathOf(this.uuid, `/messages?${query}`));
      all.push(...page.messages);
      cursor = page.next;
    }
    return all;
  }

  #tell(what) {
    this.dispatchEvent(new Event(what));
  }
}

export const linkTo = (uuid, message) =>
  `#${new URLSearchParams({ uuid, ...(message && { message }) })}`;
