"""Separating a leading think block from the answer, while the text streams."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from sessions.conversation.events import CompletionEvents
from sessions.engine.base import Delta, Finished
from sessions.tokenizer import THINK_TAGS

OPENING, CLOSING = THINK_TAGS


def opens_thinking(prompt: str) -> bool:
    """Whether the chat template has written the opening tag for the model."""
    return prompt.rstrip().endswith(OPENING)


def is_thinking(prompt: str, reply: str) -> bool:
    """Whether `reply` ends inside a think block."""
    return (opens_thinking(prompt) or reply.lstrip().startswith(OPENING)) and CLOSING not in reply


class Splitter:
    """Splits streamed text into reasoning and answer. White space around the tags is dropped."""

    def __init__(self, is_open: bool) -> None:
        self._state = "opened" if is_open else "undecided"
        self._held = ""

    def feed(self, piece: str, *, last: bool = False) -> tuple[str, str]:
        """Return more of the reasoning and more of the answer. `last` holds nothing back."""
        text = self._held + piece
        self._held = reasoning = ""
        if self._state == "undecided":
            if text.lstrip().startswith(OPENING):
                self._state = "opened"
                text = text.lstrip().removeprefix(OPENING)
            elif last or not OPENING.startswith(text.lstrip()):
                self._state = "answer"
            else:
                self._held = text
        if self._state == "opened" and (text := text.lstrip()):
            self._state = "thinking"
        if self._state == "thinking":
            thought, closed, text = text.partition(CLOSING)
            undecided = 0
            if not (closed or last):  # The thought may end in the first part of the closing tag.
                undecided = max(n for n in range(len(CLOSING)) if thought.endswith(CLOSING[:n]))
            reasoning = thought[: len(thought) - undecided].rstrip()
            if closed:
                self._state = "closed"
            else:
                self._held = thought[len(reasoning) :]
        if self._state == "closed" and (text := text.lstrip()):
            self._state = "answer"
        return reasoning, text if self._state == "answer" else ""


def separate_reasoning(events: CompletionEvents, is_open: bool) -> CompletionEvents:
    """Move each completion's think block from `text` to `reasoning`."""
    splitters: dict[int, Splitter] = defaultdict(lambda: Splitter(is_open))

    def split(delta: Delta, *, last: bool) -> Iterator[Delta]:
        reasoning, text = splitters[delta.index].feed(delta.text, last=last)
        if reasoning:
            yield Delta("", delta.index, reasoning=reasoning)
        if text or delta.logprobs or delta.tool_call:
            yield replace(delta, text=text)

    for event in events:
        if isinstance(event, Delta):
            yield from split(event, last=bool(event.tool_call))
        elif isinstance(event, Finished):
            yield from split(Delta("", event.index), last=True)
            reasoning, text = Splitter(is_open).feed(event.text, last=True)
            yield replace(event, reasoning=reasoning, text=text)
        else:
            yield event
