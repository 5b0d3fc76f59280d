"""Thoughts, tool calls and results that a program has written into a message's text."""

import json
import re
from collections.abc import Iterator

_THOUGHT_TAGS = (
    ("<think>", "</think>"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
)
_ANSWER_HEADER = re.compile(r"^\s*(<\|start\|>assistant)?<\|channel\|>final<\|message\|>")


def split_blocks(text: str, opening: str, closing: str) -> Iterator[tuple[str, str | None]]:
    """Each block's inside, after the text before it. The last pair is the rest, and None.

    A regular expression would take quadratic time on openings that are never closed.
    """
    done = 0
    while (start := text.find(opening, done)) >= 0:
        end = text.find(closing, start + len(opening))
        if end < 0:
            break
        yield text[done:start], text[start + len(opening) : end]
        done = end + len(closing)
    yield text[done:], None


def split_thought(text: str) -> tuple[str, str]:
    """The thought that opens a reply, if any, and the rest of the reply."""
    for opening, closing in _THOUGHT_TAGS:
        if text.lstrip().startswith(opening):
            thought, _, answer = text.lstrip().removeprefix(opening).partition(closing)
            return thought.strip(), _ANSWER_HEADER.sub("", answer).lstrip()
    return "", _ANSWER_HEADER.sub("", text)


def as_text(value: object) -> str:
    """A tool's result, which programs store as text or as any JSON value."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
