"""The prompt from which the model writes the next rolling summary.

It holds the last summary, the messages since then that will leave the window, and the instruction.
As a rule those messages are the start of the current window, so all but the instruction is cached.
A longer backlog, such as a busy room leaves, takes several steps.
"""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

from sessions.conversation.prompt.layout import Layout, Outlook, View
from sessions.conversation.prompt.renderer import Renderer
from sessions.conversation.records import Message
from sessions.conversation.store.history import History

_CHARACTERS_PER_TOKEN = 4
_MAX_BACKLOG_CONTEXTS = 8  # Older messages are left to recall, or an import would cost hours.
_MAX_NAME_CHARACTERS = 64
_REPLY_MARKUP = 16  # Tokens, such as those of an empty thought.


class SummaryStep(NamedTuple):
    """One request for a summary, which will cover the messages before the position `end`."""

    view: View
    end: int
    max_length: int
    """More than the summary may take, so that the model can add to a full one."""


def backlog_end(history: History, layout: Layout, outlook: Outlook) -> int | None:
    """The start of the next window, if messages before it are still to be summarised."""
    if not (layout.memory.summary and outlook.next and outlook.next.messages):
        return None
    end = outlook.next.messages[0].position
    last = history.conversation.next_summary or history.conversation.summary
    return None if last and last.end >= end else end


def next_step(renderer: Renderer, history: History, layout: Layout) -> SummaryStep | None:
    end = backlog_end(history, layout, layout.outlook())
    if end is None:
        return None
    last = history.conversation.next_summary or history.conversation.summary
    characters = _CHARACTERS_PER_TOKEN * renderer.context
    backlog, _ = history.before(end).newest(
        last.end if last else None, _MAX_BACKLOG_CONTEXTS * characters, longest=characters
    )
    if not backlog:
        return None
    frame = layout.with_summary(layout.frame, last)
    instruction = Message("user", layout.memory.instruction)
    max_length = layout.memory.summary * 3 // 2
    limit = renderer.context - max_length - _REPLY_MARKUP

    def view(messages: list[Message]) -> View:
        pins = [pin for pin in frame.pins if pin.position <= messages[-1].position]
        return View(replace(frame, pins=pins), [*messages, instruction])

    def is_too_long(messages: list[Message]) -> bool:
        return renderer.render(*view(messages)).size > limit

    if not is_too_long(backlog):
        return SummaryStep(view(backlog), end, max_length)
    counts = range(1, len(backlog))
    count = bisect_left(counts, True, key=lambda count: is_too_long(backlog[:count]))
    messages = backlog[:count] or [_shortened(renderer, backlog[0], layout.memory.summary)]
    if is_too_long(messages):
        return None
    return SummaryStep(view(messages), messages[-1].position + 1, max_length)


def _shortened(renderer: Renderer, message: Message, tokens: int) -> Message:
    """The start of a message that is too long to be summarised whole."""
    content = renderer.clip(message.content, tokens)
    name = message.name and message.name[:_MAX_NAME_CHARACTERS]
    return message._replace(content=content, name=name, tool_calls=None, reasoning=None)
