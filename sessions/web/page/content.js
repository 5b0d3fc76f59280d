// Shows a message's text as prose and blocks of code. No other Markdown is interpreted.

import { element, setChildren, setText } from "./dom.js";

const OPENING = /^[ \t]*(`{3,}|~{3,})(.*)$/;
const LANGUAGE = /^[\w+#.-]*$/;
const INDENTED = /^(?: {4}|\t)[ \t]*(?![-*+•] |\d+[.)] )\S/; // But not a nested list.
const INLINE_THOUGHT = /^\s*<think>(.*?)(?:<\/think>|$)(.*)/s;

/** A reply's thought and answer, whether the thought is stored apart or inline. */
export function splitThought({ role, content = "", reasoning = "" }) {
  const inline = role === "assistant" && !reasoning && INLINE_THOUGHT.exec(content);
  const [thought, answer] = inline ? inline.slice(1) : [reasoning, content];
  return { thought: thought.trim(), answer };
}

/**
 * The fenced block that opens at `lines[start]`, if any. It closes at `lines[end]`, where `after`
 * follows the fence. Unlike Markdown, people and models put code on the fences' own lines too.
 */
function fencedAt(lines, start) {
  const [, fence, rest] = OPENING.exec(lines[start]) ?? [];
  if (!fence || rest.includes(fence.slice(0, 3))) return null;
  const hasCode = !LANGUAGE.test(rest.trim());
  const block = { language: hasCode ? "" : rest.trim(), lines: hasCode ? [rest.trim()] : [] };
  for (let end = start + 1; end < lines.length; end++) {
    const at = lines[end].indexOf(fence);
    const before = lines[end].slice(0, at);
    const after = lines[end].slice(at).replace(/^(.)\1*/, "");
    if (at >= 0 && (hasCode ? !/^\w/.test(after) : !after.trim())) {
      if (before.trim()) block.lines.push(before);
      return { ...block, end, after: after.trim() };
    }
    block.lines.push(lines[end]);
  }
  // A reply may end inside its code. But "~~~ Dear diary" opens nothing.
  return hasCode ? null : { ...block, end: lines.length };
}

/** Splits text into fenced blocks, and paragraphs. A paragraph with an indented line is code. */
function pieces(text) {
  const found = [];
  // Models start a reply with one space or a line break. More spaces are indentation.
  const lines = text.replace(/^(?:\s*\n| (?=\S))/, "").split(/\r?\n/);
  for (let n = 0; n < lines.length; n++) {
    const fenced = fencedAt(lines, n);
    if (fenced) {
      found.push({ isCode: true, isFenced: true, language: fenced.language, lines: fenced.lines });
      if (fenced.after) found.push({ isCode: false, lines: [fenced.after] });
      n = fenced.end;
      continue;
    }
    const isStart = !n || found.at(-1).isFenced || (!lines[n - 1].trim() && lines[n].trim());
    if (isStart) found.push({ isCode: false, lines: [] });
    found.at(-1).lines.push(lines[n]);
    found.at(-1).isCode ||= INDENTED.test(lines[n]);
  }
  return found;
}

function blocks(text) {
  const joined = [];
  for (const { lines, ...piece } of pieces(text)) {
    const last = joined.at(-1);
    const text = lines.join("\n");
    if (last?.isCode === piece.isCode && !last.isFenced && !piece.isFenced)
      last.text += `\n${text}`;
    else joined.push({ ...piece, text });
  }
  return joined.filter((block) => block.isFenced || block.text.trim());
}

/** Reuses the blocks that are there, so that a selection survives while a reply grows. */
export function drawContent(parent, text) {
  const nodes = blocks(text).map(({ isCode, isFenced, language, text }, n) => {
    const tag = isCode ? "pre" : "p";
    let node = parent.children[n];
    if (node?.localName !== tag)
      node = element(tag, isCode ? { dir: "ltr", tabIndex: 0 } : { dir: "auto" });
    if (language) node.dataset.language = language;
    else delete node.dataset.language;
    setText(node, isFenced ? text : text.replace(/^\s*\n/, "").trimEnd());
    return node;
  });
  setChildren(parent, nodes);
}
