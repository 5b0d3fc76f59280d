"""How a stored conversation fills the context.

    system prompt | summary | pins before the window | window | retrieved text | query | reply

The retrieved text is a bot's passages and recalled lines. It and the summary have a fixed
allowance, and the window is fitted to the rest without them. So neither can move the window, and
the next window is known before its summary is.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sessions.conversation.bots.persona import Excerpts, excerpts
from sessions.conversation.memory.recall import Recalled, recall
from sessions.conversation.memory.topic import topic_of
from sessions.errors import Conflict, ContextExceeded, InvalidRequest
from sessions.hashing import digest
from sessions.params.memory import Memory
from sessions.plumbing import clock
from sessions.prompt.builder import NOTHING_RETRIEVED, Retrieved
from sessions.prompt.context_window import Build, ContextBudget, Prompt
from sessions.prompt.divergence import common_prefix
from sessions.prompt.renderer import (
    NO_PREFIX,
    NO_QUERY,
    SHORT_QUERY,
    SUMMARY_HEADING,
    FixedParts,
    PromptParts,
    Renderer,
    before,
    last_query_index,
)
from sessions.prompt.reply_start import ReplyPrefix
from sessions.prompt.thought import with_reasoning_apart
from sessions.records import Message, Window
from sessions.store.bots.vectors import Meaning
from sessions.store.history import History
from sessions.store.search.ranking import Search
from sessions.summary import Summary

_SUMMARY_MARKUP = 8  # Tokens around the summary and its heading.
_RECALL_MARKUP = 4


class FreeTokens(NamedTuple):
    """The tokens that a prompt leaves of the context."""

    reserved: int = 0
    """For the reply."""
    free: int = 0
    """For further messages, before the window has to move."""


class FittedPrompt(NamedTuple):
    """The prompt of a turn."""

    parts: PromptParts
    prompt: Prompt
    window: Window
    has_moved: bool
    retrieved: Retrieved
    retrieved_tokens: range
    own_text_start: float
    """The number of tokens before the retrieved text and the context. Infinite without them."""
    free_tokens: FreeTokens
    memory: Memory
    """The budgets in force."""
    context: int
    """The tokens that the prompt and its reply may use together."""


class NextWindows(NamedTuple):
    """The windows that the next turns will have, whatever their queries."""

    current: PromptParts | None
    """None if the next turn has to move the window."""
    prompt: Prompt
    """That of `current`, with `SHORT_QUERY`."""
    next: PromptParts | None
    """The window after the move, once the context is nearly full."""
    is_move_imminent: bool


class Layout:
    """Fits one snapshot of a conversation to the context. Valid as long as `history` is."""

    def __init__(
        self, renderer: Renderer, history: History, fixed: FixedParts, memory: Memory
    ) -> None:
        conversation = history.conversation.in_force
        self._timezone = conversation.timezone
        self._renderer = renderer
        self._history = history
        model, wanted = renderer.model, fixed.params.context_length
        if not wanted and conversation.overflow != "truncate":
            wanted = model.context  # No message can be dropped, so the default window is no limit.
        self.context = model.window(wanted)
        """The tokens that this conversation may use."""
        model_key = digest(model.tokenizer.chat_template, len(model.tokenizer), self.context)
        key = digest(model_key, conversation.format.affixes, conversation.overflow)
        self._fresh = Window(None, clock.local_time(self._timezone), key)
        stored = conversation.window
        self._window = stored if stored and stored.key == key else self._fresh
        self.fixed = replace(fixed, date=self._window.date, pins=history.pins())
        self._moved_fixed = replace(self.fixed, date=self._fresh.date)
        self.memory = self._affordable(memory)
        set_aside = self.memory.recall + self.memory.documents
        if self.memory.summary:
            set_aside += self.memory.summary + renderer.count(SUMMARY_HEADING) + _SUMMARY_MARKUP
        self._budget = ContextBudget(self.context, fixed.params.max_length, set_aside)

    def fit(self, pending: list[Message], meaning: Meaning | None = None) -> FittedPrompt:
        """The prompt that answers the history and then `pending`. The window moves if it has to."""
        budget = self._budget
        if pins := [message for message in pending if message.pinned]:
            self.require_room_beside_pins(pins)
        parts, prompt, size = self._current_window(pending)
        window, has_moved = self._window, size > budget.limit
        if has_moved:
            messages, prompt = self._move_window(parts.messages, pending, prompt)
            size = prompt.size
            window = replace(self._fresh, start=messages[0].position if messages else None)
            parts = PromptParts(self._next_fixed, messages)
            if parts.fixed.summary:
                prompt = self._renderer.render(*parts)
        else:
            parts = parts._replace(messages=parts.messages + pending)
        # The summary's allowance is an estimate, so it may take half of the reply's reserve.
        # A query that needs even more gets the summary's space.
        if parts.fixed.summary and prompt.size >= budget.context - budget.reserve // 2:
            parts = parts._replace(fixed=replace(parts.fixed, summary=""))
            prompt = self._renderer.render(*parts)

        text, retrieved = self._retrieve(parts, prompt.size, window, meaning)
        retrieved_tokens, start = range(0), math.inf
        if text:
            context = before(text, parts.fixed.context)
            parts = parts._replace(fixed=replace(parts.fixed, context=context))
            without, prompt = prompt, self._renderer.render(*parts)
            start = shared = common_prefix(without.tokens, prompt.tokens)
            retrieved_tokens = range(shared, shared + prompt.size - without.size)
        elif parts.fixed.context:
            without = self._renderer.render(replace(parts.fixed, context=""), parts.messages)
            start = common_prefix(without.tokens, prompt.tokens)
        left, free = budget.context - prompt.size, max(budget.limit - size, 0)
        room = FreeTokens(min(budget.reserve, left), min(free, max(left - budget.reserve, 0)))
        return FittedPrompt(
            parts,
            prompt,
            window,
            has_moved,
            retrieved,
            retrieved_tokens,
            start,
            room,
            self.memory,
            self.context,
        )

    def next_windows(self) -> NextWindows:
        budget = self._budget
        parts, prompt, size = self._current_window([SHORT_QUERY])
        current, following = parts if size <= budget.limit else None, None
        if self._history.conversation.overflow == "truncate" and budget.is_nearly_full(size):
            build = self._build(self._moved_fixed, NO_QUERY)
            start = budget.next_start(parts.messages, build, prompt.at_most)
            if start is not None or current is None:
                messages = [] if start is None else parts.messages[start:]
                following = PromptParts(self._next_fixed, messages)
        return NextWindows(current, prompt, following, budget.is_full_after_short_query(size))

    def is_in_tool_loop_with_own_text(self) -> bool:
        """The next round extends the last prompt, whose retrieved text a prefetch would drop."""
        memory = self.memory
        recalls = memory.recall and (memory.across_rooms or self._window.start is not None)
        if not (recalls or memory.documents or self._timezone):
            return False
        return any(last.tool_calls or last.role == "tool" for last in self._history.last(1))

    def _with_summary(self, fixed: FixedParts, summary: Summary | None) -> FixedParts:
        if not (summary and self.memory.summary):
            return fixed
        return replace(fixed, summary=self._renderer.clip(summary.text, self.memory.summary))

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
        if not (self.fixed.pins or pending):
            return
        budget = ContextBudget(self.context, self.fixed.params.max_length)
        prompt = self._renderer.render(replace(self.fixed, context=""), [*pending, NO_QUERY])
        if prompt.size >= budget.limit:
            advice = (
                "That is only the system prompt and the pinned messages, and the reply needs "
                f"{budget.reserve}. Pin less, or raise `context_length` or --length."
            )
            raise prompt.too_long(budget.context, advice)

    def room_for_pinned_reply(self, prefix: ReplyPrefix) -> int:
        """How many tokens a pinned reply may gain, so that a quarter of the context stays free."""
        fixed = replace(self.fixed, context="", prefix=NO_PREFIX)
        reply = Message("assistant", prefix.text, prefix.name)
        size = self._renderer.render(fixed, [NO_QUERY, reply, NO_QUERY]).size
        if (room := ContextBudget(self.context, 0).limit - size) <= 0:
            raise Conflict("The pinned messages leave this pinned reply no room to grow. Unpin it.")
        return room

    def _affordable(self, memory: Memory) -> Memory:
        """Recall gets at most half of the free context, the summary a quarter, and passages
        half of what is then left.
        """
        conversation = self._history.conversation
        if not (conversation.bot and conversation.bot.has_documents):
            memory = replace(memory, documents=0)
        if not conversation.bot:
            memory = replace(memory, across_rooms=False)
        if conversation.overflow == "error":  # Nothing ever leaves the window.
            memory = replace(memory, recall=memory.recall * memory.across_rooms, summary=0)
        if not (memory.recall or memory.summary or memory.documents):
            return memory
        bare = replace(self.fixed, prefix=NO_PREFIX, context="")
        size = self._renderer.render(bare, [NO_QUERY]).size
        # The largest reserve for a reply, so that the outcome does not depend on `max_length`.
        free = max(ContextBudget(self.context, 0).limit - size, 0)
        recall, summary = min(memory.recall, free // 2), min(memory.summary, free // 4)
        documents = min(memory.documents, (free - recall - summary) // 2)
        return replace(memory, recall=recall, summary=summary, documents=documents)

    def _build(self, fixed: FixedParts, *query: Message) -> Build:
        return lambda window: self._renderer.render(fixed, [*window, *query])

    def _current_window(self, pending: list[Message]) -> tuple[PromptParts, Prompt, int]:
        """The stored window, its prompt with `pending`, and that prompt's size without the summary.

        Some templates take quadratic time, so the whole window is rendered only once.
        """
        fixed = self._with_summary(self.fixed, self._history.conversation.summary)
        added = 0
        if fixed.summary:
            with_it, without = (self._build(each, NO_QUERY)([]) for each in (fixed, self.fixed))
            added = with_it.size - without.size
        read = partial(self._history.newest, self._window.start)
        stored, prompt = self._budget.read_window(read, self._build(fixed, *pending), added)
        return PromptParts(fixed, stored), prompt, prompt.size - added

    @property
    def _next_fixed(self) -> FixedParts:
        conversation = self._history.conversation
        summary = conversation.next_summary or conversation.summary
        return self._with_summary(self._moved_fixed, summary)

    def _move_window(
        self, stored: list[Message], pending: list[Message], prompt: Prompt
    ) -> tuple[list[Message], Prompt]:
        budget, fixed = self._budget, self._moved_fixed
        if self._history.conversation.overflow == "error":
            advice = f'The reply needs {budget.reserve}. Set "overflow" to "truncate" to go on.'
            raise prompt.too_long(budget.context, advice)
        bare = self._build(replace(fixed, context=""), NO_QUERY)
        try:
            return budget.move_window(stored, pending, self._build(fixed), bare, prompt.at_most)
        except ContextExceeded:
            self.require_room_beside_pins()  # The likelier cause, after a change of --length.
            raise

    def _retrieve(
        self, parts: PromptParts, prompt_size: int, window: Window, meaning: Meaning | None
    ) -> tuple[str, Retrieved]:
        memory, at = self.memory, last_query_index(parts.messages)
        if at is None or not (memory.recall or memory.documents):
            return "", NOTHING_RETRIEVED
        room = self._budget.context - self._budget.reserve - prompt_size - _RECALL_MARKUP
        query, topic = parts.messages[at], topic_of(parts.fixed, parts.messages[: at + 1])
        found, recalled = Excerpts(), Recalled()
        if memory.documents:
            ranked = self._history.passages(topic, meaning)
            found = excerpts(ranked, min(memory.documents, room), self._renderer)
            room -= self._renderer.count(found.text)
        speaker = query.speaker if memory.across_rooms else None
        if (tokens := min(memory.recall, room)) > 0 and (speaker or window.start is not None):
            search = Search(topic, query.name, self._timezone, for_recall=True, speaker=speaker)
            recalled = self._recall(parts, search, tokens)
        retrieved = Retrieved(recalled.ids, recalled.elsewhere, found.passages)
        return before(found.text, recalled.text), retrieved

    def _recall(self, parts: PromptParts, search: Search, tokens: int) -> Recalled:
        def as_shown(message: Message) -> Message:
            if message.role == "assistant" and not message.name:
                message = message._replace(name=parts.fixed.bot_name or None)
            # An inline thought would fill the budget, and hide the answer that follows it.
            return with_reasoning_apart(message)

        pins = {pin.id for pin in parts.fixed.pins}
        ranked = self._history.ranked(search, parts.messages[0].position)
        shown = (as_shown(message) for message in ranked if message.id not in pins)
        return recall(shown, search.text, tokens, self._renderer.count, self._timezone)
