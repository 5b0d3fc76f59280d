"""Taking a leading think block apart from the answer, as the text arrives."""

from collections import defaultdict
from contextlib import closing
from dataclasses import replace

from sessions.conversation.events import Generating
from sessions.conversation.records import Reply
from sessions.engine.base import Delta, Finished
from sessions.tokenizer import THINK_TAGS

OPENING, CLOSING = THINK_TAGS


def opens_thinking(prompt: str) -> bool:
    """Some templates write the opening tag for the model."""
    return prompt.rstrip().endswith(OPENING)


def is_thinking(prompt: str, reply: str) -> bool:
    return (opens_thinking(prompt) or reply.lstrip().startswith(OPENING)) and CLOSING not in reply


class Splitter:
    """White space around the block and at both its ends belongs to neither part."""

    def __init__(self, is_open: bool) -> None:
        self._state = "opened" if is_open else "undecided"
        self._held = ""

    def feed(self, piece: str, *, last: bool = False) -> tuple[str, str]:
        """More of the reasoning, and more of the answer."""
        text, reasoning, self._held = self._held + piece, "", ""
        if self._state == "undecided":
            if text.lstrip().startswith(OPENING):
                self._state, text = "opened", text.lstrip().removeprefix(OPENING)
            elif last or not OPENING.startswith(text.lstrip()):
                self._state = "answer"
            else:
                self._held = text
        if self._state == "opened" and (text := text.lstrip()):
            self._state = "thinking"
        if self._state == "thinking":
            thought, closed, text = text.partition(CLOSING)
            ends = range(len(CLOSING)) if not (closed or last) else [0]
            undecided = max(n for n in ends if thought.endswith(CLOSING[:n]))
            reasoning = thought[: len(thought) - undecided].rstrip()
            self._state, self._held = (
                ("closed", "") if closed else ("thinking", thought[len(reasoning) :])
            )
        if self._state == "closed" and (text := text.lstrip()):
            self._state = "answer"
        return reasoning, text if self._state == "answer" else ""


def separated(events: Generating, is_open: bool) -> Generating:
    splitters: dict[int, Splitter] = defaultdict(lambda: Splitter(is_open))

    def whole(finished: Finished) -> Finished:
        reasoning, text = Splitter(is_open).feed(finished.text, last=True)
        return replace(finished, reasoning=reasoning, text=text)

    def parts(delta: Delta, *, last: bool) -> list[Delta]:
        reasoning, text = splitters[delta.index].feed(delta.text, last=last)
        thought = [Delta("", delta.index, reasoning=reasoning)] if reasoning else []
        return thought + (
            [replace(delta, text=text)] if text or delta.logprobs or delta.tool_call else []
        )

    with closing(events):
        while True:
            try:
                event = next(events)
            except StopIteration as end:
                reply: Reply = end.value
                break
            is_call = isinstance(event, Delta) and bool(event.tool_call)
            yield from parts(event, last=is_call) if isinstance(event, Delta) else [event]
    for index in list(splitters):
        yield from parts(Delta("", index), last=True)
    return replace(reply, finished=whole(reply.finished), others=[*map(whole, reply.others)])
