"""The prompt from which the model writes the next part of the rolling summary.

It holds a transcript of some messages, and the instruction. It lacks the system prompt and the
summary's other parts, so that their text cannot live on in this part once it has been removed.
Messages that do not fit one prompt, such as a busy room leaves, take several steps.
"""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from sessions.conversation.layout import Layout, NextWindows
from sessions.params.memory import SUMMARY_INSTRUCTION
from sessions.params.sampling import DEFAULT_PARAMS
from sessions.prompt.renderer import FixedParts, PromptParts, Renderer
from sessions.prompt.speakers import one_line, transcript_label
from sessions.prompt.thought import with_reasoning_apart
from sessions.records import Message
from sessions.store.history import History
from sessions.summary import BEFORE_ALL, Summary

_SYSTEM = [Message("system", "You take notes on a chat.\n")]
_CHARACTERS_PER_TOKEN = 4
_MAX_BACKLOG_CONTEXTS = 8
_REPLY_MARKUP = 16  # Tokens, such as those of an empty thought.
# A small model lists the facts first, and then pads without end. One step's padding must not push
# out all earlier facts, so a step adds at most a third of the budget.
_STEPS_KEPT = 3
_MIN_ADDITION = 32


class SummaryStep(NamedTuple):
    """One request for a part of the summary."""

    parts: PromptParts | None
    """None if no message is left to write from."""
    source: range
    """See `Part.source`."""
    max_length: int
    start: str
    """What the model's text starts with."""
    earlier: str
    """The parts that this part replaces. An instruction of the user's has them written anew."""
    messages: Sequence[Message] = ()
    """Those of the transcript."""


def backlog_end(history: History, layout: Layout, next_windows: NextWindows) -> int | None:
    """The start of the next window, if messages before it are still to be summarised."""
    if not (layout.memory.summary and next_windows.next and next_windows.next.messages):
        return None
    end = next_windows.next.messages[0].position
    last = history.conversation.next_summary or history.conversation.summary
    return None if last and last.end >= end else end


def next_step(renderer: Renderer, history: History, layout: Layout) -> SummaryStep | None:
    if not (due := _due(history, layout)):
        return None
    summary, source = due
    budget, instruction = layout.memory.summary, layout.memory.instruction
    if instruction == SUMMARY_INSTRUCTION:
        step = SummaryStep(None, source, max(budget // _STEPS_KEPT, _MIN_ADDITION), "-", "")
    else:  # With more room than the summary may take, so that the model can add to a full one.
        written = summary.written_before(source.start)
        first = min((part.source.start for part in written if part.source), default=source.start)
        earlier = Summary(written, source.start).text
        step = SummaryStep(None, range(first, source.stop), budget * 3 // 2, "", earlier)
    backlog, is_whole = _first_messages(history, source, _CHARACTERS_PER_TOKEN * layout.context)
    if not backlog:
        return step
    fixed = FixedParts(
        layout.fixed.format,
        _SYSTEM,
        (),
        DEFAULT_PARAMS,
        date=layout.fixed.date,
        summary=step.earlier,
    )
    lines = [_line(message) for message in backlog]

    def parts(lines: list[str]) -> PromptParts:
        return PromptParts(fixed, [Message("user", f"{''.join(lines)}\n{instruction}")])

    def is_too_long(lines: list[str]) -> bool:
        size = renderer.render(*parts(lines)).size
        return size > layout.context - step.max_length - _REPLY_MARKUP

    if is_whole and not is_too_long(lines):
        return step._replace(parts=parts(lines), messages=backlog)
    count = bisect_left(
        range(1, len(lines) + 1), True, key=lambda count: is_too_long(lines[:count])
    )
    shown = lines[:count] or [renderer.clip(lines[0], budget) + "\n"]
    if is_too_long(shown):
        return None
    messages = backlog[: len(shown)]
    source = range(step.source.start, messages[-1].position + 1)
    return step._replace(parts=parts(shown), source=source, messages=messages)


def _due(history: History, layout: Layout) -> tuple[Summary, range] | None:
    """The summary to work on, and the positions to summarise. Outdated parts come first."""
    if not layout.memory.summary:
        return None
    conversation, context = history.conversation, layout.context
    for summary in filter(None, [conversation.summary, conversation.next_summary]):
        if outdated := summary.outdated:
            is_unknown = outdated.start == BEFORE_ALL
            return summary, _newest_of(history, outdated, context) if is_unknown else outdated
    last = conversation.next_summary or conversation.summary or Summary((), BEFORE_ALL)
    end = backlog_end(history, layout, layout.next_windows())
    return None if end is None else (last, _newest_of(history, range(last.end, end), context))


def _newest_of(history: History, positions: range, context: int) -> range:
    """Older messages are left to recall, or an import would cost hours."""
    characters = _CHARACTERS_PER_TOKEN * context
    newest, _ = history.before(positions.stop).newest(
        max(positions.start, _after_opening(history)),
        _MAX_BACKLOG_CONTEXTS * characters,
        longest=characters,
    )
    return range(newest[0].position if newest else positions.stop - 1, positions.stop)


def _first_messages(history: History, source: range, characters: int) -> tuple[list[Message], bool]:
    """The first messages, up to about one prompt's worth. Also returns whether they are all."""
    found: list[Message] = []
    start = max(source.start, _after_opening(history))
    with closing(history.before(source.stop).read(start, whole=False)) as messages:
        for message in messages:
            if characters < 0:
                return found, False
            found.append(message)
            characters -= len(message.content) + 1
    return found, True


def _after_opening(history: History) -> int:
    """The example dialogue of a PUT, which has negative positions, has no facts."""
    return max(history.system[-1].position + 1 if history.system else 0, 0)


def _line(message: Message) -> str:
    text = one_line(with_reasoning_apart(message).content)
    return f"{transcript_label(message)} {text}\n" if text else ""
