// Shows a message's text as prose and blocks of code. No other Markdown is interpreted.

import { element, setChildren, setText } from "./dom.js";

const FENCE = /^[ \t]*(`{3,}|~{3,})([^`]*)$/;
const INDENTED = /^(?: {4}|\t)[ \t]*(?![-*+•] |\d+[.)] )\S/; // But not a nested list.
const INLINE_THOUGHT = /^\s*<think>(.*?)(?:<\/think>|$)(.*)/s;

/** A reply's thought and answer, whether the thought is stored apart or inline. */
export function splitThought({ role, content = "", reasoning = "" }) {
  const inline = role === "assistant" && !reasoning && INLINE_THOUGHT.exec(content);
  const [thought, answer] = inline ? inline.slice(1) : [reasoning, content];
  return { thought: thought.trim(), answer };
}

/** Splits text into fenced blocks, and paragraphs. A paragraph with an indented line is code. */
function pieces(text) {
  const found = [];
  let fence = null;
  let isBlankBefore = true;
  // Models start a reply with one space or a line break. More spaces are indentation.
  for (const line of text.replace(/^(?:\s*\n| (?=\S))/, "").split(/\r?\n/)) {
    const [, marks, language] = FENCE.exec(line) ?? [];
    const isBlank = !line.trim();
    if (fence && marks?.startsWith(fence) && !language.trim()) fence = null;
    else if (fence) found.at(-1).lines.push(line);
    else if (marks) {
      fence = marks;
      found.push({ isCode: true, isFenced: true, language: language.trim(), lines: [] });
    } else {
      const isStart = !found.length || found.at(-1).isFenced || (isBlankBefore && !isBlank);
      if (isStart) found.push({ isCode: false, lines: [] });
      found.at(-1).lines.push(line);
      found.at(-1).isCode ||= INDENTED.test(line);
    }
    isBlankBefore = isBlank;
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
