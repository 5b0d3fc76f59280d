"""Thoughts, tool calls and results that a program has written into a message's text."""

import json
import re
from collections.abc import Iterator

from sessions.prompt.think_syntax import FAMILIES, ThinkSyntax

_SYNTAXES = (
    *(syntax for family in FAMILIES.values() for syntax in (family, *family.variants)),
    ThinkSyntax("thought\n", "<channel|>"),  # Gemma 4 after a tool's result.
)
# The header of one of gpt-oss's messages, of which a reply can have several.
_CHANNEL = re.compile(r"(?:<\|start\|>assistant)?<\|channel\|>(\w+)<\|message\|>")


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


def split_thought(text: str, *, may_be_open: bool = False) -> tuple[str, str]:
    """The thought that starts a reply, if any, and the rest of the reply.

    Where the prompt has opened the thought, the reply only closes it. Such a tag counts if it has
    a line to itself, and with `may_be_open` anywhere.
    """
    start = text.lstrip()
    if _CHANNEL.match(start) or (may_be_open and _CHANNEL.search(start)):
        return _split_channels(start)
    for syntax in _SYNTAXES:
        opening = syntax.opening.lstrip()
        # A thought that was stopped has no end. Without one, plain words are no opening.
        if start.startswith(opening) and (opening.startswith("<") or syntax.closing in start):
            return _split_at(start.removeprefix(opening), syntax)
    for syntax in _SYNTAXES:
        before, found, _ = text.partition(
            syntax.closing if may_be_open else f"\n{syntax.closing}\n"
        )
        ends_only_thoughts = not syntax.answer_opening
        if found and ends_only_thoughts and syntax.opening not in before:
            return before.strip(), text[len(before + found) :].lstrip()
    return "", text


def _split_at(text: str, syntax: ThinkSyntax) -> tuple[str, str]:
    thought, _, answer = text.partition(syntax.closing)
    for markup in (syntax.after_closing, syntax.answer_opening):
        answer = answer.lstrip().removeprefix(markup.lstrip())
    return thought.strip(), answer.lstrip().removesuffix(syntax.answer_closing)


def _split_channels(text: str) -> tuple[str, str]:
    pieces = ["analysis", *_CHANNEL.split(text.removesuffix("<|return|>"))]
    thoughts: list[str] = []
    answers: list[str] = []
    for channel, message in zip(pieces[::2], pieces[1::2], strict=True):
        inside, _, after = message.partition("<|end|>")
        (answers if channel == "final" else thoughts).append(inside.strip())
        answers.append(after.strip().removesuffix("<|start|>assistant"))
    return "\n\n".join(filter(None, thoughts)), "\n\n".join(filter(None, answers))


def as_text(value: object) -> str:
    """A tool's result, which programs store as text or as any JSON value."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
