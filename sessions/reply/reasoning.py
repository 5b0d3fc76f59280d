"""Moving a reply's thought from its text to `reasoning`, while it streams."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from sessions.engine.base import Delta, Finished
from sessions.prompt.thought import Splitter
from sessions.reply.events import CompletionEvents


def separate_reasoning(events: CompletionEvents, before: str = "") -> CompletionEvents:
    """Move each completion's think block from `text` to `reasoning`. See `Splitter`."""
    splitters: dict[int, Splitter] = defaultdict(lambda: Splitter(before))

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
            reasoning, text = Splitter(before).feed(event.text, last=True)
            yield replace(event, reasoning=reasoning, text=text)
        else:
            yield event
