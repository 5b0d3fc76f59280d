"""How a stored conversation fills the context.

    system prompt | summary | pins before the window | window | recalled text | query | reply

The summary and the recalled text have a fixed allowance, and the window is fitted to the rest
without them. So neither can move the window, and the next window is known before its summary is.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sessions.conversation.memory.recall import Recalled, recall
from sessions.conversation.memory.topic import topic_of
from sessions.errors import Conflict, ContextExceeded, InvalidRequest
from sessions.params.memory import Memory
from sessions.prompt.context_window import Build, ContextBudget, Prompt, window_key
from sessions.prompt.divergence import common_prefix
from sessions.prompt.renderer import (
    NO_QUERY,
    SUMMARY_HEADING,
    Frame,
    Renderer,
    before,
    last_query_index,
    now,
)
from sessions.prompt.thought import with_reasoning_apart
from sessions.records import Message, Window
from sessions.store.history import History
from sessions.summary import Summary

_SUMMARY_MARKUP = 8  # Tokens around the summary and its heading.
_RECALL_MARKUP = 4
_SHORT_QUERY = Message("user", "A")


class View(NamedTuple):
    """A context window's messages, with the frame that they are rendered in."""

    frame: Frame
    messages: list[Message]


class Room(NamedTuple):
    """The tokens that a prompt leaves of the context."""

    reserved: int = 0
    """For the reply."""
    free: int = 0
    """For further messages, before the window has to move."""


class Fitted(NamedTuple):
    """The prompt of a turn."""

    view: View
    prompt: Prompt
    window: Window
    has_moved: bool
    recalled: Sequence[int]
    recalled_tokens: range
    room: Room


class Outlook(NamedTuple):
    """The windows that the next turns will have, whatever their queries."""

    current: View | None
    """None if the next turn has to move the window."""
    next: View | None
    """The window after the move, once the context is nearly full."""
    is_move_imminent: bool


class Layout:
    """Fits one snapshot of a conversation to the context. Valid as long as `history` is."""

    def __init__(self, renderer: Renderer, history: History, frame: Frame, memory: Memory) -> None:
        conversation = history.conversation
        self._renderer = renderer
        self._history = history
        key = window_key(renderer.model_key, conversation.format.affixes, conversation.overflow)
        self._fresh = Window(None, now(), key)
        stored = conversation.window
        self._window = stored if stored and stored.key == key else self._fresh
        self.frame = replace(frame, date=self._window.date, pins=history.pins())
        self._moved_frame = replace(self.frame, date=self._fresh.date)
        self.memory = self._affordable(memory)
        set_aside = self.memory.recall
        if self.memory.summary:
            set_aside += self.memory.summary + renderer.count(SUMMARY_HEADING) + _SUMMARY_MARKUP
        self._budget = ContextBudget(renderer.context, frame.params.max_length, set_aside)

    def fit(self, pending: list[Message]) -> Fitted:
        """The prompt that answers the history and then `pending`. The window moves if it has to."""
        budget, conversation = self._budget, self._history.conversation
        if pins := [message for message in pending if message.pinned]:
            self.require_room_beside_pins(pins)
        stored, prompt = self._read_window(self._build(self.frame, *pending))
        view = View(self.frame, stored + pending)
        window, summary = self._window, conversation.summary
        has_moved = prompt.size > budget.limit
        if has_moved:
            messages, prompt = self._move_window(stored, pending, prompt)
            view = View(self._moved_frame, messages)
            window = replace(self._fresh, start=messages[0].position if messages else None)
            summary = conversation.next_summary or summary
        free = max(budget.limit - prompt.size, 0)
        view, prompt = self._add_summary(view, prompt, summary)
        recalled = self._recall(view, prompt.size) if window.start is not None else Recalled()
        recalled_tokens = range(0)
        if recalled.text:
            context = before(recalled.text, view.frame.context)
            view = view._replace(frame=replace(view.frame, context=context))
            without, prompt = prompt, self._renderer.render(*view)
            start = common_prefix(without.tokens, prompt.tokens)
            recalled_tokens = range(start, start + prompt.size - without.size)
        left = budget.context - prompt.size
        room = Room(min(budget.reserve, left), min(free, max(left - budget.reserve, 0)))
        return Fitted(view, prompt, window, has_moved, recalled.ids, recalled_tokens, room)

    def outlook(self) -> Outlook:
        budget, conversation = self._budget, self._history.conversation
        stored, prompt = self._read_window(self._build(self.frame, _SHORT_QUERY))
        current = following = None
        if prompt.size <= budget.limit:
            current = View(self.with_summary(self.frame, conversation.summary), stored)
        if conversation.overflow == "truncate" and budget.is_nearly_full(prompt.size):
            start = budget.next_start(stored, self._build(self._moved_frame, NO_QUERY))
            if start is not None or current is None:
                summary = conversation.next_summary or conversation.summary
                frame = self.with_summary(self._moved_frame, summary)
                following = View(frame, [] if start is None else stored[start:])
        return Outlook(current, following, budget.is_full_after_short_query(prompt.size))

    def is_in_tool_loop_with_recall(self) -> bool:
        """The next round extends the last prompt, whose recalled text a prefetch would drop."""
        if not self.memory.recall or self._window.start is None:
            return False
        return any(last.tool_calls or last.role == "tool" for last in self._history.last(1))

    def with_summary(self, frame: Frame, summary: Summary | None) -> Frame:
        if not (summary and self.memory.summary):
            return frame
        return replace(frame, summary=self._renderer.clip(summary.text, self.memory.summary))

    def fits_as_summary(self, text: str) -> bool:
        return self._renderer.clip(text, self.memory.summary) == text

    def require_room_for_summary(self, text: str) -> None:
        tokens = self.memory.summary
        if not tokens:
            raise Conflict(
                "This conversation has no room for a summary. Give it some with PUT /prompt, "
                'such as "memory": {"summary": 256}.'
            )
        if not self.fits_as_summary(text):
            problem = f"is longer than the {tokens} tokens that the summary may take. Shorten it."
            raise InvalidRequest.about("text", problem)

    def require_room_beside_pins(self, pending: Sequence[Message] = ()) -> None:
        """Raise if the pins, with any `pending` ones, leave no room for a query and its reply."""
        if not (self.frame.pins or pending):
            return
        budget = ContextBudget(self._renderer.context, self.frame.params.max_length)
        prompt = self._renderer.render(replace(self.frame, context=""), [*pending, NO_QUERY])
        if prompt.size >= budget.limit:
            advice = (
                "That is only the system prompt and the pinned messages, and the reply needs "
                f"{budget.reserve}. Pin less, or serve a longer --length."
            )
            raise prompt.too_long(budget.context, advice)

    def _affordable(self, memory: Memory) -> Memory:
        """Recall gets at most half of the free context, and the summary a quarter."""
        if self._history.conversation.overflow == "error":  # Nothing ever leaves the window.
            return replace(memory, recall=0, summary=0)
        if not (memory.recall or memory.summary):
            return memory
        frame = self.frame
        fixed = Frame(frame.format, frame.system, frame.tools, frame.params, date=frame.date)
        size = self._renderer.render(replace(fixed, pins=frame.pins), [NO_QUERY]).size
        # The largest reserve for a reply, so that the outcome does not depend on `max_length`.
        free = max(ContextBudget(self._renderer.context, 0).limit - size, 0)
        return replace(
            memory, recall=min(memory.recall, free // 2), summary=min(memory.summary, free // 4)
        )

    def _build(self, frame: Frame, *query: Message) -> Build:
        return lambda window: self._renderer.render(frame, [*window, *query])

    def _read_window(self, build: Build) -> tuple[list[Message], Prompt]:
        return self._budget.read_window(partial(self._history.newest, self._window.start), build)

    def _move_window(
        self, stored: list[Message], pending: list[Message], prompt: Prompt
    ) -> tuple[list[Message], Prompt]:
        budget, frame = self._budget, self._moved_frame
        if self._history.conversation.overflow == "error":
            advice = f'The reply needs {budget.reserve}. Set "overflow" to "truncate" to go on.'
            raise prompt.too_long(budget.context, advice)
        bare = self._build(replace(frame, context=""), NO_QUERY)
        try:
            return budget.move_window(stored, pending, self._build(frame), bare)
        except ContextExceeded:
            self.require_room_beside_pins()  # The likelier cause, after a change of --length.
            raise

    def _add_summary(
        self, view: View, prompt: Prompt, summary: Summary | None
    ) -> tuple[View, Prompt]:
        """A query that is so long that it needs the summary's space gets it."""
        longer = view._replace(frame=self.with_summary(view.frame, summary))
        if not longer.frame.summary:
            return view, prompt
        with_summary = self._renderer.render(*longer)
        budget = self._budget
        # The allowance is an estimate, so the summary may take half of the reply's reserve.
        if with_summary.size >= budget.context - budget.reserve // 2:
            return view, prompt
        return longer, with_summary

    def _recall(self, view: View, prompt_size: int) -> Recalled:
        room = self._budget.context - self._budget.reserve - prompt_size - _RECALL_MARKUP
        tokens = min(self.memory.recall, room)
        at = last_query_index(view.messages)
        if tokens <= 0 or at is None:
            return Recalled()
        query = view.messages[at]
        pins = {pin.id for pin in view.frame.pins}
        topic = topic_of(view.frame.system, view.messages[: at + 1])
        ranked = self._history.ranked(topic, query.name, view.messages[0].position, for_recall=True)
        unpinned = (message for message in ranked if message.id not in pins)
        # An inline thought would fill the budget, and hide the answer that follows it.
        shown = map(with_reasoning_apart, unpinned)
        return recall(shown, topic, tokens, self._renderer.count)
