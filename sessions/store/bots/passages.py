"""Splitting a document, in plain text or Markdown, along its headings and paragraphs."""

import math
import re
from collections.abc import Iterator

from sessions.hashing import digest
from sessions.records import Passage

# In bytes, which follow the tokens of any script better than characters do.
_LONGEST = 600
_SHORTEST = 80
_HEADING_CHARACTERS = 120
_ATX_HEADING = re.compile(r" {0,3}(#{1,6})[ \t]+(.*)")
_UNDERLINE = re.compile(r" {0,3}(=+|-{2,})\s*")
_FENCE = re.compile(r" {0,3}(```|~~~)")
# The best places to cut come first: after a line, a sentence, a word and a character.
_CUTS = [
    re.compile(pattern)
    for pattern in (r"\n(?=\W|\d)", r"[.!?]['\")\]]?\s|[。！？]", r"\s", r"(?s:.)")
]


def split(title: str, text: str) -> list[Passage]:
    passages = {}
    for heading, paragraph in _joined(_paragraphs(text)):
        for piece in _cut(paragraph):
            id = digest(title, heading, piece)[:16]
            passages[id] = Passage(id, title, heading, piece)
    return list(passages.values())


def _paragraphs(text: str) -> Iterator[tuple[str, str]]:
    """Each with the headings above it. A heading without any text counts as a paragraph."""
    path: list[tuple[int, str]] = []
    lines: list[str] = []
    fence = bare_heading = ""
    for line in [*text.removeprefix("\ufeff").splitlines(), "", "# "]:
        if found := _FENCE.match(line):
            fence = "" if fence == found[1] else fence or found[1]
        level, words = (0, "") if fence and line != "# " else _heading(line, lines)
        if not level and (fence or line.strip()):
            lines.append(line.rstrip())
            continue
        paragraph = "\n".join(lines).strip()
        if not paragraph and level and path and level <= path[-1][0]:
            paragraph = bare_heading
        if paragraph:
            yield " > ".join(words for _, words in path if words), paragraph
            bare_heading = ""
        lines = []
        if level:
            bare_heading = words
            path = [
                *(each for each in path if each[0] < level),
                (level, words[:_HEADING_CHARACTERS]),
            ]
            if len(words) > _HEADING_CHARACTERS:
                lines = [words]


def _heading(line: str, lines_before: list[str]) -> tuple[int, str]:
    """The level and words of a heading, or 0. An underline takes its words from `lines_before`."""
    if found := _ATX_HEADING.match(line):
        return len(found[1]), found[2].strip().removesuffix(" " + found[1]).strip()
    if len(lines_before) == 1 and (found := _UNDERLINE.fullmatch(line)):
        return 1 if "=" in found[1] else 2, lines_before.pop().strip()
    return 0, ""


def _joined(paragraphs: Iterator[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """A question, a lead-in or a few words stay with the paragraph that follows."""
    heading = waiting = ""
    for own_heading, paragraph in paragraphs:
        if waiting and own_heading != heading:
            yield heading, waiting
            waiting = ""
        heading, text = own_heading, f"{waiting}\n{paragraph}" if waiting else paragraph
        size = len(text.encode())
        leads_on = size < _LONGEST // 2 and text.rstrip("*_").endswith(("?", ":", "？", "："))
        waiting = text if leads_on or size < _SHORTEST else ""
        if not waiting:
            yield heading, text
    if waiting:
        yield heading, waiting


def _cut(text: str) -> Iterator[str]:
    """Pieces of about one size."""
    longest = max(_LONGEST * len(text) // len(text.encode()), 1)
    start = 0
    while (left := len(text) - start) > longest:
        goal = start + left // math.ceil(left / longest)
        first, last = (start + goal) // 2, start + longest
        for cuts in _CUTS:
            if ends := [cut.end() for cut in cuts.finditer(text, first, last)]:
                break
        end = min((abs(each - goal), each) for each in ends)[1]
        yield from filter(None, [text[start:end].strip()])
        start = end
    yield from filter(None, [text[start:].strip()])
