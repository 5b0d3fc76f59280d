"""From a stored conversation and a new query to the tokens that the model gets."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import NamedTuple

from sessions.conversation.prompt.affix_template import AffixTemplate, shown
from sessions.conversation.prompt.context_window import ContextBudget, Prompt, window_key
from sessions.conversation.prompt.jinja_template import JinjaTemplate
from sessions.conversation.records import Affixes, Conversation, Format, Json, Message, Window
from sessions.conversation.store.history import History, leading_system
from sessions.conversation.tools.syntax import CallSyntax, ToolOptions
from sessions.engine.base import ModelInfo
from sessions.engine.generation import SamplingParams
from sessions.errors import InvalidRequest
from sessions.hashing import digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Query:
    message: Message | None
    """None answers the history as it is."""
    context: str = ""
    again: bool = False
    """The last reply is replaced."""
    tool_options: ToolOptions = field(default_factory=ToolOptions)


@dataclass(frozen=True)
class ChatPrompt:
    prompt: Prompt
    stops: Sequence[str]
    window: Window
    dropped_messages: int
    tool_options: ToolOptions
    syntax: CallSyntax | None
    """Of tool calls, where there are tools."""

    def stopping(self, params: SamplingParams) -> SamplingParams:
        stops = () if params.constraint else self.stops  # They must not cut it short.
        return replace(params, stop=[*params.stop, *stops])


class _Frame(NamedTuple):
    """What stands around a prompt's window."""

    format: Format
    system: Sequence[Message]
    tools: Sequence[Json]


class PromptBuilder:
    def __init__(self, model: ModelInfo) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        self._context = model.context
        self._model_key = digest(tokenizer.chat_template, len(tokenizer), model.context)
        self.chat_template = None
        if tokenizer.chat_template:
            try:
                self.chat_template = JinjaTemplate(tokenizer.chat_template, tokenizer)
            except ValueError as error:
                log.warning("The model's chat template fails (%s); using default affixes.", error)

    def plan(self, history: History, query: Query, max_length: int) -> ChatPrompt:
        conversation, fit = history.conversation, ContextBudget(self._context, max_length)
        if not (query.message or query.again or history.awaits_reply()):
            raise InvalidRequest(
                "query is required, as no user message or tool result came since the last reply.",
                field="query",
            )
        pending = (
            [query.message._replace(position=history.next_position())] if query.message else []
        )
        window, fresh = self._windows(conversation)
        tool_options = query.tool_options.checked(conversation.tools)
        frame = _Frame(conversation.format, history.system, tool_options.tools or ())
        build = partial(self._build, frame, window.date, pending, query.context)
        stored, prompt = fit.current(partial(history.newest, window.start), build)
        messages = stored + pending
        if prompt.size > fit.limit:
            if conversation.overflow == "error":
                advice = f'The reply needs {fit.reserve}. Set "overflow" to "truncate" to go on.'
                raise prompt.too_long(self._context, advice)
            build = partial(self._build, frame, fresh.date, [], query.context)
            bare = partial(self._build, frame, fresh.date, [Message("user", "")], "")
            messages, prompt = fit.moved(stored, pending, build, bare)
            window = replace(fresh, start=messages[0].position if messages else None)
        dropped = conversation.message_count - len(history.system) - len(messages) + len(pending)
        return self._plan(prompt, frame, window, dropped, tool_options)

    def plan_given(
        self,
        format: Format,
        messages: Sequence[Message],
        tool_options: ToolOptions,
        truncate_for: int | None = None,
    ) -> ChatPrompt:
        """For messages that came whole. Given a `max_length`, the oldest may be left out."""
        tool_options, system = tool_options.checked(), leading_system(messages)
        frame, rest = (
            _Frame(format, system, tool_options.tools or ()),
            list(messages[len(system) :]),
        )
        window = Window(None, _now(), "")
        build = partial(self._build, frame, window.date, [], "")
        prompt, fit = build(rest), ContextBudget(self._context, truncate_for or 0)
        if truncate_for is not None and prompt.size > fit.limit:
            bare = partial(self._build, frame, window.date, [Message("user", "")], "")
            rest, prompt = fit.moved(rest, [], build, bare)
            window = replace(window, start=rest[0].position if rest else None)
        dropped = len(messages) - len(system) - len(rest)
        return self._plan(self._fitting(prompt), frame, window, dropped, tool_options)

    def continued(self, prompt: Prompt, escaped_text: str) -> Prompt:
        return self._encode(prompt.escaped_text + escaped_text, self._tokenizer.wants_bos)

    def forecast(self, history: History, max_length: int) -> list[Sequence[int]]:
        """What the next prompt starts with, then the next window if this one is nearly full."""
        fit, (window, fresh) = (
            ContextBudget(self._context, max_length),
            self._windows(history.conversation),
        )
        frame = _Frame(history.conversation.format, history.system, history.conversation.tools)

        def build(date: str, query: str, messages: list[Message]) -> Prompt:
            return self._build(frame, date, [Message("user", query)], "", messages)

        def before_query(date: str, messages: list[Message]) -> Sequence[int]:
            one, other = (build(date, query, messages).tokens for query in "AZ")
            pairs = enumerate(zip(one, other, strict=False))
            return one[: next((at for at, (a, b) in pairs if a != b), 0)]

        read = partial(history.newest, window.start)
        stored, prompt = fit.current(read, partial(build, window.date, "A"))
        prefixes = [before_query(window.date, stored)] if prompt.size <= fit.limit else []
        if history.conversation.overflow == "truncate" and fit.is_nearly_full(prompt.size):
            start = fit.next_start(stored, partial(build, fresh.date, ""))
            if start is not None or not prefixes:
                prefixes.append(before_query(fresh.date, [] if start is None else stored[start:]))
        return [prefix for prefix in prefixes if 0 < len(prefix) < self._context]

    def raw(self, text: str, *, add_bos: bool, encode_special: bool = True) -> Prompt:
        """A prompt that the caller wrote whole."""
        prompt = self._hopeless(len(text)) or self._encode(
            text if encode_special else self._tokenizer.escape(text), add_bos
        )
        return self._fitting(prompt)

    def of_tokens(self, tokens: Sequence[int]) -> Prompt:
        self._fitting(Prompt("", tokens))
        if not 0 <= min(tokens) <= max(tokens) < len(self._tokenizer):
            last = len(self._tokenizer) - 1
            raise InvalidRequest(f"The prompt's token ids should be from 0 to {last}.")
        return Prompt(self._tokenizer.decode(tokens), tokens)

    def _fitting(self, prompt: Prompt) -> Prompt:
        if prompt.size >= self._context:
            raise prompt.too_long(self._context, "Shorten it, or serve a longer --length.")
        return _not_empty(prompt)

    def _windows(self, conversation: Conversation) -> tuple[Window, Window]:
        """The window that holds, and a new one with today's date."""
        key = window_key(self._model_key, conversation.format.affixes, conversation.overflow)
        fresh, stored = Window(None, _now(), key), conversation.window
        return stored if stored and stored.key == key else fresh, fresh

    def _plan(
        self, prompt: Prompt, frame: _Frame, window: Window, dropped: int, tool_options: ToolOptions
    ) -> ChatPrompt:
        renderer = self._renderer(frame.format)
        syntax = renderer.syntax if frame.tools else None
        return ChatPrompt(_not_empty(prompt), renderer.stops, window, dropped, tool_options, syntax)

    def _build(
        self, frame: _Frame, date: str, query: list[Message], context: str, window: list[Message]
    ) -> Prompt:
        messages = [*frame.system, *_with_context(window + query, context)]
        if refused := self._hopeless(sum([len(message.content) for message in messages])):
            return refused
        text = self._renderer(frame.format).render(messages, date, frame.tools)
        return self._encode(text, self._tokenizer.wants_bos)

    def _renderer(self, format: Format) -> AffixTemplate | JinjaTemplate:
        if format.affixes is None and self.chat_template:
            return self.chat_template
        return AffixTemplate(format.affixes or Affixes(), self._tokenizer)

    def _hopeless(self, characters: int) -> Prompt | None:
        fewest = self._tokenizer.fewest_tokens(characters)
        return Prompt("", (), at_least=fewest) if fewest > self._context else None

    def _encode(self, text: str, add_bos: bool) -> Prompt:
        return self._hopeless(len(text)) or Prompt(
            text, self._tokenizer.encode(text, add_bos=add_bos)
        )


def _now() -> str:
    return datetime.now().isoformat(timespec="seconds")


def _with_context(messages: list[Message], context: str) -> list[Message]:
    """Put this turn's `context` before the last user message."""
    if not context:
        return messages
    at = max((n for n, message in enumerate(messages) if message.role == "user"), default=None)
    if at is None:
        return [*messages, Message("user", context)]
    gap = "" if context[-1].isspace() else "\n\n"
    query = messages[at]._replace(content=context + gap + shown(messages[at]), name=None)
    return [*messages[:at], query, *messages[at + 1 :]]


def _not_empty(prompt: Prompt) -> Prompt:
    if not prompt.tokens:
        raise InvalidRequest("The prompt is empty. Send some text.", field="query")
    return prompt
