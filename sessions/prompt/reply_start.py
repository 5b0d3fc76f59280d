"""The part of a reply that is already in the prompt when generation begins.

That is the opening tag of a thought, if the template writes it, and any text that the request
supplies: a reply prefix, or a reply to be continued.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from sessions.prompt.speakers import label_of
from sessions.prompt.think_syntax import THINK, ThinkSyntax
from sessions.records import Message

ThoughtState = Literal["possible", "open", "over"]
"""Whether the model may still open a thought, is inside one, or is past that point."""


@dataclass(frozen=True)
class ReplyPrefix:
    """Text for a reply to start with. A thought in it is written with `<think>` tags."""

    text: str = ""
    is_returned: bool = True
    """False if the client has this text already, and gets only what follows it."""
    name: str | None = None
    """The character who speaks. Its label starts the answer, and is never returned."""

    @classmethod
    def continuing(cls, message: Message) -> "ReplyPrefix":
        text = message.content
        if message.reasoning:
            answer = f"\n{THINK.to_answer}{text}" if text else ""
            text = f"{THINK.opening}\n{message.reasoning}{answer}"
        return cls(text, is_returned=not text, name=message.name)


@dataclass(frozen=True)
class ReplyStart:
    """Where generation begins."""

    markup: str
    """The escaped text to append to the rendered prompt."""
    text: str
    """The reply so far, as a client would see it with the thought inline."""
    thought: ThoughtState
    syntax: ThinkSyntax


def start_reply(
    rendered: str, given: ReplyPrefix, syntax: ThinkSyntax, escape: Callable[[str], str]
) -> ReplyStart:
    """Work out how the reply to the prompt `rendered` begins."""

    def answer_markup(answer: str) -> str:
        if not given.name:
            return escape(answer)
        gap = answer[: len(answer) - len(answer.lstrip("\n"))]
        return gap + escape(f"{label_of(given.name)} {answer.lstrip()}")

    prefix = given.text
    syntax = syntax.for_prompt(rendered)
    start = partial(ReplyStart, syntax=syntax)
    tail = rendered.rstrip()
    is_open = tail.endswith(syntax.opening)
    is_over = tail.endswith(syntax.answer_opening or syntax.closing)
    if not prefix:
        if is_open:
            return start("", THINK.opening + rendered[len(tail) :], "open")
        return start("", "", "over" if is_over else "possible")
    if not prefix.lstrip().startswith(THINK.opening):  # The prefix begins the answer.
        if is_over:
            return start(answer_markup(prefix), prefix, "over")
        markup = syntax.to_answer if is_open else syntax.answer_opening
        return start(markup + answer_markup(prefix), prefix, "over")
    thought, closing, answer = prefix.lstrip().removeprefix(THINK.opening).partition(THINK.closing)
    if is_open:
        markup = escape(thought.removeprefix(rendered[len(tail) :]))
    else:
        markup = syntax.opening + escape(thought)
    if not closing:
        return start(markup, prefix, "open")
    if syntax is THINK:
        return start(markup + closing + answer_markup(answer), prefix, "over")
    return start(markup + syntax.to_answer + answer_markup(answer.lstrip("\n")), prefix, "over")
