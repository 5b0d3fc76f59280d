"""Building the prompt's tokens from a stored conversation, a list of messages or raw text."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Literal, NamedTuple

from sessions.conversation.prompt.affix_template import AffixTemplate, prompt_text
from sessions.conversation.prompt.context_window import ContextBudget, Prompt, window_key
from sessions.conversation.prompt.divergence import Divergence, common_prefix
from sessions.conversation.prompt.jinja_template import JinjaTemplate
from sessions.conversation.prompt.reply_start import ReplyPrefix, ReplyStart, start_reply
from sessions.conversation.prompt.think_syntax import THINK, find_think_syntax
from sessions.conversation.records import Affixes, Conversation, Format, Json, Message, Window
from sessions.conversation.store.history import History, leading_system
from sessions.conversation.tools.syntax import CallSyntax, ToolOptions
from sessions.engine.base import ModelInfo, Prefix
from sessions.errors import InvalidRequest
from sessions.hashing import digest
from sessions.sampling_params import SamplingParams

log = logging.getLogger(__name__)

NO_PREFIX = ReplyPrefix()


@dataclass(frozen=True)
class Query:
    """What a turn adds to a conversation's prompt."""

    message: Message | None
    """None answers the history as it is."""
    context: str = ""
    """Text for this prompt alone. It is not stored."""
    action: Literal["add", "regenerate", "continue"] = "add"
    """Whether the reply is a new message, replaces the last reply, or extends the last reply."""
    prefix: ReplyPrefix = NO_PREFIX
    tool_options: ToolOptions = field(default_factory=ToolOptions)


@dataclass(frozen=True, kw_only=True)
class ChatPrompt:
    """Rendered messages, with what is needed to generate and store their reply."""

    prompt: Prompt
    stops: Sequence[str]
    """The template's stop strings."""
    window: Window
    dropped_messages: int
    tool_options: ToolOptions
    syntax: CallSyntax | None
    """How tool calls are written. None if there are no tools."""
    model_thinks: bool
    """The model's template or vocabulary has markup for a thought."""
    prefix: ReplyPrefix
    start: ReplyStart
    """The part of the reply that `prompt` already ends with."""
    checkpoints: Sequence[int] = ()
    """See `Request.checkpoints`."""

    def with_stops(self, params: SamplingParams) -> SamplingParams:
        if params.constraint:  # The template's stop strings must not cut a constrained text short.
            return params
        return params.replace(stop=[*params.stop, *self.stops])


class _Frame(NamedTuple):
    """The parts of a prompt that stay when the context window moves."""

    format: Format
    system: Sequence[Message]
    tools: Sequence[Json]
    params: SamplingParams
    prefix: ReplyPrefix = NO_PREFIX


class PromptBuilder:
    """Renders and tokenizes prompts for one model, and fits them to its context."""

    def __init__(self, model: ModelInfo) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        self._context = model.context
        self._needs_checkpoints = model.needs_checkpoints
        self._model_key = digest(tokenizer.chat_template, len(tokenizer), model.context)
        self.think_syntax = find_think_syntax(tokenizer)
        self.chat_template = None
        if tokenizer.chat_template:
            try:
                self.chat_template = JinjaTemplate(tokenizer.chat_template, tokenizer)
            except ValueError as error:
                log.warning("The model's chat template fails (%s); using default affixes.", error)

    def for_turn(self, history: History, query: Query, params: SamplingParams) -> ChatPrompt:
        """The prompt of a stored conversation. Its context window moves if it has to."""
        if not (query.message or query.action != "add" or history.awaits_reply()):
            problem = "is required, as no user message or tool result came since the last reply."
            raise InvalidRequest.about("query", problem)
        conversation = history.conversation
        budget = ContextBudget(self._context, params.max_length)
        pending = []
        if query.message:
            pending.append(query.message._replace(position=history.next_position()))
        window, fresh = self._windows(conversation)
        tool_options = query.tool_options.with_declared(conversation.tools)
        tools = tool_options.tools or ()
        frame = _Frame(conversation.format, history.system, tools, params, query.prefix)
        build = partial(self._build, frame, window.date, pending, query.context)
        stored, prompt = budget.read_window(partial(history.newest, window.start), build)
        messages = stored + pending
        if prompt.size > budget.limit:
            if conversation.overflow == "error":
                advice = f'The reply needs {budget.reserve}. Set "overflow" to "truncate" to go on.'
                raise prompt.too_long(self._context, advice)
            build = partial(self._build, frame, fresh.date, [], query.context)
            bare = partial(self._build, frame, fresh.date, [Message("user", "")], "")
            messages, prompt = budget.move_window(stored, pending, build, bare)
            window = replace(fresh, start=messages[0].position if messages else None)
        dropped = conversation.message_count - len(history.system) - len(messages) + len(pending)
        chat = self._chat_prompt(prompt, frame, window, dropped, tool_options)
        return self._with_checkpoints(chat, frame, messages, query.context)

    def for_messages(
        self,
        format: Format,
        messages: Sequence[Message],
        tool_options: ToolOptions,
        params: SamplingParams,
        *,
        truncate: bool = False,
        continues: bool = False,
    ) -> ChatPrompt:
        """The prompt of messages that a request brought.

        With `truncate`, the oldest are dropped to leave room for the reply. With `continues`, the
        last message is the start of the reply.
        """
        tool_options = tool_options.with_declared(())
        prefix = NO_PREFIX
        if continues:
            *messages, last = messages
            prefix = ReplyPrefix.continuing(last)
        system = leading_system(messages)
        rest = list(messages[len(system) :])
        frame = _Frame(format, system, tool_options.tools or (), params, prefix)
        window = Window(None, _now(), "")
        budget = ContextBudget(self._context, params.max_length)
        build = partial(self._build, frame, window.date, [], "")
        prompt = build(rest)
        if truncate and prompt.size > budget.limit:
            bare = partial(self._build, frame, window.date, [Message("user", "")], "")
            rest, prompt = budget.move_window(rest, [], build, bare)
            window = replace(window, start=rest[0].position if rest else None)
        dropped = len(messages) - len(system) - len(rest)
        chat = self._chat_prompt(self._checked(prompt), frame, window, dropped, tool_options)
        return self._with_checkpoints(chat, frame, rest, "")

    def for_text(self, text: str, *, add_bos: bool, encode_special: bool = True) -> Prompt:
        """A raw prompt. Without `encode_special`, special tokens in it stay plain text."""
        prompt = self._far_too_long(len(text)) or self._encode(
            text if encode_special else self._tokenizer.escape(text), add_bos
        )
        return self._checked(prompt)

    def for_tokens(self, tokens: Sequence[int]) -> Prompt:
        """A raw prompt of token ids."""
        self._checked(Prompt("", tokens))
        if not 0 <= min(tokens) <= max(tokens) < len(self._tokenizer):
            last = len(self._tokenizer) - 1
            raise InvalidRequest(f"The prompt's token ids should be from 0 to {last}.")
        return Prompt(self._tokenizer.decode(tokens), tokens)

    def continued(self, prompt: Prompt, escaped_text: str) -> Prompt:
        """A chat prompt followed by the start of its reply."""
        return self._encode(prompt.escaped_text + escaped_text, self._tokenizer.wants_bos)

    def next_prefixes(self, history: History, params: SamplingParams) -> list[Prefix]:
        """The tokens that the next prompt will start with, whatever its query.

        If the context is nearly full, the start of the next context window follows.
        """
        conversation = history.conversation
        budget = ContextBudget(self._context, params.max_length)
        window, fresh = self._windows(conversation)
        frame = _Frame(conversation.format, history.system, conversation.tools, params)

        def build(date: str, query: str, messages: list[Message]) -> Prompt:
            return self._build(frame, date, [Message("user", query)], "", messages)

        def before_query(date: str, messages: list[Message]) -> Prefix:
            """The common prefix of the prompts for two different queries."""
            one, other = (build(date, query, messages).tokens for query in "AZ")
            tokens = one[: common_prefix(one, other)] if one != other else ()
            if not self._needs_checkpoints:
                return Prefix(tokens, params.lora)
            checkpoints = self._divergence(frame, date).in_prefix(tokens, messages)
            return Prefix(tokens, params.lora, checkpoints=checkpoints)

        read = partial(history.newest, window.start)
        stored, prompt = budget.read_window(read, partial(build, window.date, "A"))
        prefixes = [before_query(window.date, stored)] if prompt.size <= budget.limit else []
        if conversation.overflow == "truncate" and budget.is_nearly_full(prompt.size):
            start = budget.next_start(stored, partial(build, fresh.date, ""))
            if start is not None or not prefixes:
                prefixes.append(before_query(fresh.date, [] if start is None else stored[start:]))
        usable = [prefix for prefix in prefixes if 0 < len(prefix.tokens) < self._context]
        return [prefix._replace(later=number > 0) for number, prefix in enumerate(usable)]

    def _with_checkpoints(
        self, chat: ChatPrompt, frame: _Frame, messages: list[Message], context: str
    ) -> ChatPrompt:
        if not self._needs_checkpoints:
            return chat
        build = partial(self._build, frame, chat.window.date, [], context)
        divergence = self._divergence(frame, chat.window.date)
        positions = divergence.in_prompt(chat.prompt.tokens, messages, build)
        return replace(chat, checkpoints=positions)

    def _divergence(self, frame: _Frame, date: str) -> Divergence:
        build = partial(self._build, frame._replace(prefix=NO_PREFIX), date, [], "")
        return Divergence(build, self._tokenizer.control)

    def _checked(self, prompt: Prompt) -> Prompt:
        if prompt.size >= self._context:
            raise prompt.too_long(self._context, "Shorten it, or serve a longer --length.")
        return _not_empty(prompt)

    def _windows(self, conversation: Conversation) -> tuple[Window, Window]:
        """The context window that is in force, and a fresh one with today's date."""
        key = window_key(self._model_key, conversation.format.affixes, conversation.overflow)
        fresh = Window(None, _now(), key)
        stored = conversation.window
        return (stored if stored and stored.key == key else fresh), fresh

    def _chat_prompt(
        self, prompt: Prompt, frame: _Frame, window: Window, dropped: int, tool_options: ToolOptions
    ) -> ChatPrompt:
        template = self._template(frame.format)
        syntax = template.syntax if frame.tools else None
        assert prompt.reply_start
        if frame.prefix.text and (constraint := frame.params.constraint):
            problem = "cannot apply to a reply that starts with given text. Leave one of them out."
            raise InvalidRequest.about(constraint, problem)
        return ChatPrompt(
            prompt=_not_empty(prompt),
            stops=template.stops,
            window=window,
            dropped_messages=dropped,
            tool_options=tool_options,
            syntax=syntax,
            model_thinks=self.think_syntax is not None,
            prefix=frame.prefix,
            start=prompt.reply_start,
        )

    def _build(
        self, frame: _Frame, date: str, query: list[Message], context: str, window: list[Message]
    ) -> Prompt:
        messages = [*frame.system, *_with_context(window + query, context)]
        if too_long := self._far_too_long(_characters(messages)):
            return too_long
        text = self._template(frame.format).render(messages, date, frame.tools, frame.params)
        syntax = self.think_syntax or THINK
        start = start_reply(text, frame.prefix.text, syntax, self._tokenizer.escape)
        prompt = self._encode(text + start.markup, self._tokenizer.wants_bos)
        return replace(prompt, reply_start=start)

    def _template(self, format: Format) -> AffixTemplate | JinjaTemplate:
        if format.affixes is None and self.chat_template:
            return self.chat_template
        return AffixTemplate(format.affixes or Affixes(), self._tokenizer, self._context)

    def _far_too_long(self, characters: int) -> Prompt | None:
        """A prompt without tokens, if so many characters cannot fit however they are tokenized."""
        fewest = self._tokenizer.fewest_tokens(characters)
        return Prompt("", (), at_least=fewest) if fewest > self._context else None

    def _encode(self, text: str, add_bos: bool) -> Prompt:
        if too_long := self._far_too_long(len(text)):
            return too_long
        return Prompt(text, self._tokenizer.encode(text, add_bos=add_bos))


def _now() -> str:
    return datetime.now().isoformat(timespec="seconds")


def _characters(messages: Sequence[Message]) -> int:
    """The length of the text that every template renders."""
    calls = [call for message in messages if message.tool_calls for call in message.tool_calls]
    arguments = sum(len(call["function"]["arguments"]) for call in calls)
    return arguments + sum([len(message.content) for message in messages])


def _with_context(messages: list[Message], context: str) -> list[Message]:
    """Put this turn's `context` at the start of the last user message."""
    if not context:
        return messages
    at = max((n for n, message in enumerate(messages) if message.role == "user"), default=None)
    if at is None:
        return [*messages, Message("user", context)]
    gap = "" if context[-1].isspace() else "\n\n"
    query = messages[at]._replace(content=context + gap + prompt_text(messages[at]), name=None)
    return [*messages[:at], query, *messages[at + 1 :]]


def _not_empty(prompt: Prompt) -> Prompt:
    if not prompt.tokens:
        raise InvalidRequest("The prompt is empty. Send some text.", field="query")
    return prompt
