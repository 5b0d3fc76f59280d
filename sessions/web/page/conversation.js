// The model of a conversation: what the server holds, what is in progress, and the user's unsaved
// work. The views only read it. follow.js keeps it in step, and actions.js changes it.

import * as api from "./api.js";
import { asTyped } from "./dom.js";
import * as leftovers from "./leftovers.js";
import { readUnsaved, writeUnsaved } from "./storage.js";
import { serialized } from "./timing.js";

const TIME_TO_NOTICE_MS = 700;
const LOAD_TIMEOUT_MS = 60_000; // A dead connection would otherwise hold up all later loads.
const REPLACED = "Another client has replaced this conversation. What you typed is still here.";
const NO_SUMMARY = { text: "", next: null };

/** The conversation that the page shows, or null. */
export let opened = null;

const instances = new Map();
const listeners = [];

/** `listener` gets the open conversation whenever that has changed, or another was opened. */
export const onChange = (listener) => listeners.push(listener);

function announce() {
  for (const listener of listeners) listener(opened);
}

export function conversationNamed(uuid) {
  if (!instances.has(uuid)) instances.set(uuid, new Conversation(uuid));
  return instances.get(uuid);
}

/** Takes effect at once, before anything is loaded, so no action can reach the previous one. */
export function open(uuid) {
  opened = uuid ? conversationNamed(uuid) : null;
  for (const each of instances.values()) {
    if (each !== opened && !(each.turn || each.pending || each.problem))
      instances.delete(each.uuid);
  }
  announce();
}

/** `q` is the search that found the message. */
export const linkTo = (uuid, message, q) =>
  `#${new URLSearchParams({ uuid, ...(message && { message }), ...(message && q && { q }) })}`;

const nothingUnsaved = () => ({ draft: "", turn: null, edits: {}, forms: {} });

/** An editor's text, unless that is still the message's own. */
export const typedIn = ({ text, original }) => (text === asTyped(original) ? null : text);

class Conversation {
  // What the server holds.
  details = null;
  system = [];
  messages = [];
  pins = [];
  summary = NO_SUMMARY;
  /** The turns in progress, of any client, as GET /live lists them. */
  liveTurns = [];
  /** The next prompt, from preview.js. */
  preview = null;
  isGone = false;

  /** This page's own turn. */
  turn = null;
  /** The id of the turn before that, which `liveTurns` may still list. */
  endedTurnId = null;
  /** This page's change that has not been answered yet. There is at most one. */
  pending = null;
  /** The error of the last action, and that of the last load. */
  problem = null;
  loadProblem = null;
  /** Another client has just changed the last message, and the user cannot have seen that yet. */
  hasJustMoved = false;
  /** By default only the newest 1,000 messages are loaded. */
  loadsAllMessages = false;

  /**
   * What survives a reload. `draft` is the message box, and `turn` the request of the own turn.
   * `edits` has the open editors by message id, and `forms` the edited fields by dialog.
   */
  unsaved;
  #noticeTimer;

  constructor(uuid) {
    this.uuid = uuid;
    this.unsaved = { ...nothingUnsaved(), ...readUnsaved(uuid) };
  }

  update(fields) {
    Object.assign(this, fields);
    if (this === opened) announce();
  }

  keep(fields) {
    const unsaved = { ...this.unsaved, ...fields };
    unsaved.created = this.details?.created ?? unsaved.created;
    writeUnsaved(this.uuid, unsaved);
    this.update({ unsaved });
  }

  /** Null closes the message's editor. */
  keepEdit(id, edit) {
    const edits = { ...this.unsaved.edits, [id]: edit };
    if (!edit) delete edits[id];
    this.keep({ edits });
  }

  path(rest) {
    return api.sessionPath(this.uuid, rest);
  }

  get unloaded() {
    return (this.details?.message_count ?? 0) - this.system.length - this.messages.length;
  }

  get last() {
    return this.messages.at(-1);
  }

  /** The summary that waits for the window to move builds on the one before it. */
  get newestSummary() {
    return (this.summary.next ?? this.summary).text;
  }

  get awaitsReply() {
    return ["user", "tool"].includes(this.messages.findLast(({ role }) => role !== "system")?.role);
  }

  /** Whether this page is waiting for a turn or a change of its own. */
  get isBusy() {
    return Boolean(this.turn || this.pending);
  }

  /** The turns in progress, in their order, without any that `messages` holds already. */
  get turns() {
    const isCurrent = (turn) => !turn.since || turn.since === this.details?.updated;
    const others = this.liveTurns.filter((turn) => isCurrent(turn) && turn.id !== this.endedTurnId);
    if (!this.turn) return others;
    const { id, request, text, reasoning } = this.turn;
    const listed = this.liveTurns.find((turn) => turn.id === id);
    const hasBegun = text || reasoning || (!others.length && api.isReachable());
    const own = {
      id,
      action: request.action,
      messages: request.body.query ? [{ role: "user", content: request.body.query }] : [],
      state: hasBegun ? "running" : "waiting",
      ...listed,
      // The stream is ahead of the poll. After a reload, the stream is silent until the end.
      ...((text || reasoning) && { text, reasoning, state: "running" }),
      message_id: request.action === "add" ? null : request.body.if_last,
      stopping: request.isStopped,
      isOwn: true,
    };
    return listed ? others.map((turn) => (turn === listed ? own : turn)) : [...others, own];
  }

  find(id) {
    const hasId = (message) => message.id === id;
    return this.system.find(hasId) ?? this.messages.find(hasId);
  }

  /** Resolves once the model holds what the server held at some time after the call. */
  load = serialized(async () => {
    try {
      const details = await this.#get();
      const [all, pins, summary] = await Promise.all([
        this.#withOlderMessages(details),
        this.#get("/messages?pinned=true"),
        this.#get("/summary"),
      ]);
      this.#apply(details, all, { pins: pins.messages, summary });
    } catch (error) {
      if (error.error === "not_found") this.markDeleted();
      else this.update({ loadProblem: error, isGone: error.error === "unaddressable" });
    }
  });

  async loadAll() {
    if (this.details && this.unloaded <= 0) return;
    this.loadsAllMessages = true;
    await this.load();
  }

  /** Drops everything. What the user had typed goes to the leftovers. */
  markDeleted() {
    if (this.isGone) return;
    const message = this.details
      ? `“${this.uuid}” was deleted.`
      : `There is no conversation named “${this.uuid}”.`;
    this.#giveUpWork();
    Object.assign(this, { details: null, system: [], messages: [], pins: [], summary: NO_SUMMARY });
    const state = { liveTurns: [], preview: null, problem: null, loadProblem: { message } };
    this.update({ ...state, isGone: true });
  }

  #get(rest) {
    return api.call("GET", this.path(rest), { timeoutMs: LOAD_TIMEOUT_MS });
  }

  #giveUpWork() {
    const { draft, turn, edits, forms } = this.unsaved;
    const fields = Object.values(forms).flatMap(Object.values);
    const texts = [
      turn?.body.query,
      draft,
      ...Object.values(edits).map(typedIn),
      ...fields.map(({ value }) => value),
    ];
    leftovers.add(this.uuid, texts.filter(Boolean));
    this.unsaved = nothingUnsaved();
    writeUnsaved(this.uuid, this.unsaved);
    this.turn?.controller.abort();
    this.pending?.controller.abort();
  }

  #apply(details, all, more) {
    const firstOther = all.findIndex((message) => message.role !== "system");
    const system = firstOther < 0 ? all : all.slice(0, firstOther);
    const messages = all.slice(system.length);
    const created = this.details?.created ?? this.unsaved.created;
    const isReplaced = created && created !== details.created;
    if (isReplaced && readUnsaved(this.uuid)) this.problem = { message: REPLACED };
    if (this.details) this.#noteMove(messages.at(-1));
    Object.assign(this, { details, system, messages, ...more, isGone: false, loadProblem: null });
    this.keep({});
  }

  #noteMove(last) {
    const [id, oldId] = [last?.id ?? 0, this.last?.id ?? 0];
    const isOwnChange = this.pending && (id < oldId || id === this.pending.messageId);
    const isSame = id === oldId && last?.version === this.last?.version;
    if (isSame || isOwnChange || id === this.turn?.replyId) return;
    this.hasJustMoved = true;
    clearTimeout(this.#noticeTimer);
    this.#noticeTimer = setTimeout(() => this.update({ hasJustMoved: false }), TIME_TO_NOTICE_MS);
  }

  async #withOlderMessages({ messages: newest, message_count: count, revision, version }) {
    const ids = new Set(newest.map(({ id }) => id));
    const isEditingOlder = Object.keys(this.unsaved.edits).some((id) => !ids.has(Number(id)));
    if (newest.length === count || !(this.loadsAllMessages || isEditingOlder)) return newest;
    // The older messages are kept while bots only add new ones. Removing text changes the revision.
    const old = this.details;
    const hasOnlyGrown = revision === old?.revision && count > old.message_count;
    const older = this.messages.filter(({ id }) => !ids.has(id));
    if ((hasOnlyGrown || version === old?.version) && older.length + newest.length === count)
      return [
        ...newest.slice(0, this.system.length),
        ...older,
        ...newest.slice(this.system.length),
      ];
    const all = [];
    for (let cursor = ""; cursor !== null;) {
      const page = await this.#get(`/messages?limit=1000&cursor=${cursor}`);
      all.push(...page.messages);
      cursor = page.next;
    }
    return all.slice(0, count); // Any that came since `count` was read belong to the next load.
  }
}
