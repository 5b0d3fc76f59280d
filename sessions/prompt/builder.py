"""Building the prompt's tokens from a stored conversation, a list of messages or raw text."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from sessions.conversation.layout import FreeTokens, Layout, PromptParts
from sessions.conversation.memory.summary_step import SummaryStep, backlog_end, next_step
from sessions.conversation.responses.fields import instructions_of, tools_of
from sessions.engine.base import ModelInfo, Prefix, Transcript
from sessions.errors import InvalidRequest
from sessions.params.memory import Memory
from sessions.params.sampling import SamplingParams
from sessions.prompt.cast import Cast
from sessions.prompt.context_window import ContextBudget, Prompt
from sessions.prompt.divergence import Divergence, common_prefix
from sessions.prompt.renderer import NO_PREFIX, NO_QUERY, FixedParts, Renderer, before
from sessions.prompt.reply_start import ReplyPrefix, ReplyStart
from sessions.prompt.thought import with_reasoning_apart
from sessions.prompt.tools.syntax import CallSyntax, ToolOptions, has_tools
from sessions.records import Affixes, Conversation, Format, Message, Window
from sessions.store.history import History, leading_system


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
    earlier: Sequence[Message] = ()
    """Further new messages, such as tool results. They go before `message`."""
    instructions: str = ""
    """System text for this prompt alone, after the stored system prompt."""

    @property
    def messages(self) -> list[Message]:
        return [*self.earlier, self.message] if self.message else list(self.earlier)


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
    """How tool calls are written. None if the reply need not be watched for them."""
    model_thinks: bool
    """The model's template or vocabulary has markup for a thought."""
    prefix: ReplyPrefix
    start: ReplyStart
    """The part of the reply that `prompt` already ends with."""
    transcript: Transcript
    cast: Cast
    speaker: str | None
    """Whose label is written before the answer."""
    checkpoints: Sequence[int] = ()
    """See `Request.checkpoints`."""
    has_moved: bool = False
    """Whether a stored conversation's window moves with this prompt."""
    recalled: Sequence[int] = ()
    """The ids of the messages that were recalled into it."""
    quotable: range = range(0)
    """See `Request.quotable`."""
    free_tokens: FreeTokens = field(default_factory=FreeTokens)

    def with_stops(self, params: SamplingParams) -> SamplingParams:
        if params.constraint:  # The template's stop strings must not cut a constrained text short.
            return params
        return params.replace(stop=[*params.stop, *self.stops])


class PromptBuilder:
    """Builds the prompts for one model, and fits them to its context."""

    def __init__(self, model: ModelInfo, memory: Memory, own_affixes: Affixes | None) -> None:
        """`memory` has the server's defaults. `own_affixes` replace the model's chat template."""
        self._renderer = Renderer(model, own_affixes)
        self._tokenizer = model.tokenizer
        self._context = model.context
        self._needs_checkpoints = model.needs_checkpoints
        self._memory = memory
        self.think_syntax = self._renderer.think_syntax
        self.chat_template = self._renderer.chat_template

    def for_turn(self, history: History, query: Query, params: SamplingParams) -> ChatPrompt:
        """The prompt of a stored conversation. Its context window moves if it has to."""
        if not (query.messages or query.action != "add" or history.awaits_reply()):
            problem = "is required, as no user message or tool result came since the last reply."
            raise InvalidRequest.about("query", problem)
        conversation = history.conversation
        tool_options = query.tool_options.with_declared(conversation.tools)
        numbered = enumerate(query.messages, history.next_position() if query.messages else 0)
        pending = [message._replace(position=position) for position, message in numbered]
        system = history.system
        if conversation.message_count == len(system):  # New system messages join the prompt's.
            system = leading_system([*system, *pending])
            pending = pending[len(system) - len(history.system) :]
        fixed = FixedParts(
            conversation.format,
            _with_instructions(system, query.instructions),
            tool_options.tools or (),
            params,
            query.prefix,
            context=query.context,
        )
        fitted = self._layout(history, fixed).fit(pending)
        fixed, messages = fitted.parts
        shown = len(system) + len(fixed.pins_outside(messages)) + len(messages)
        total = conversation.message_count + len(query.messages)
        chat = self._chat_prompt(
            fitted.prompt, fitted.parts, fitted.window, total - shown, tool_options
        )
        return replace(
            chat,
            has_moved=fitted.has_moved,
            recalled=fitted.recalled,
            quotable=fitted.recalled_tokens,
            free_tokens=fitted.free_tokens,
        )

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
        fixed = FixedParts(format, system, tool_options.tools or (), params, prefix)
        window = Window(None, fixed.date, "")
        budget = ContextBudget(self._context, params.max_length)
        build = partial(self._renderer.render, fixed)
        prompt = build(rest)
        if truncate and prompt.size > budget.limit:
            rest, prompt = budget.move_window(rest, [], build, lambda m: build([*m, NO_QUERY]))
            window = replace(window, start=rest[0].position if rest else None)
        dropped = len(messages) - len(system) - len(rest)
        parts = PromptParts(fixed, rest)
        return self._chat_prompt(self._checked(prompt), parts, window, dropped, tool_options)

    def for_text(self, text: str, *, add_bos: bool, encode_special: bool = True) -> Prompt:
        """A raw prompt. Without `encode_special`, special tokens in it stay plain text."""
        prompt = self._renderer.far_too_long(len(text)) or self._renderer.encode(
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
        return self._renderer.encode(prompt.escaped_text + escaped_text, self._tokenizer.wants_bos)

    def next_prefixes(self, history: History, params: SamplingParams) -> list[Prefix]:
        """The tokens that the next prompt will start with, whatever its query.

        If the context is nearly full, the start of the next context window follows. That waits
        for its summary, unless the next turn may need it.
        """
        layout = self.layout(history, params)
        if layout.is_in_tool_loop_with_recall():
            return []
        next_windows = layout.next_windows()
        windows = [next_windows.current]
        if next_windows.is_move_imminent or backlog_end(history, layout, next_windows) is None:
            windows.append(next_windows.next)
        prefixes = [self._before_query(parts) for parts in windows if parts]
        usable = [prefix for prefix in prefixes if 0 < len(prefix.tokens) < self._context]
        return [prefix._replace(later=number > 0) for number, prefix in enumerate(usable)]

    def summary_step(self, history: History, layout: Layout) -> SummaryStep | None:
        return next_step(self._renderer, history, layout)

    def for_summary(
        self, parts: PromptParts, params: SamplingParams, start: str = ""
    ) -> ChatPrompt:
        parts = parts._replace(fixed=replace(parts.fixed, params=params, prefix=ReplyPrefix(start)))
        prompt = self._checked(self._renderer.render(*parts))
        return self._chat_prompt(
            prompt, parts, Window(None, parts.fixed.date, ""), 0, ToolOptions()
        )

    def layout(self, history: History, params: SamplingParams) -> Layout:
        """The layout that the next turn is expected to have.

        A client of the Responses API sends its instructions and tools again with every turn.
        """
        conversation, last = history.conversation, history.last_turn_response()
        system = _with_instructions(history.system, instructions_of(last))
        tools = ToolOptions(tools=tools_of(last)).with_declared(conversation.tools).tools
        return self._layout(history, FixedParts(conversation.format, system, tools or (), params))

    def memory_of(self, conversation: Conversation) -> Memory:
        return self._memory.overridden_by(conversation.memory)

    def _layout(self, history: History, fixed: FixedParts) -> Layout:
        return Layout(self._renderer, history, fixed, self.memory_of(history.conversation))

    def _before_query(self, parts: PromptParts) -> Prefix:
        """The common prefix of the prompts for two different queries."""
        fixed, messages = parts
        one, other = (
            self._renderer.render(fixed, [*messages, Message("user", query)]).tokens
            for query in "AZ"
        )
        tokens = one[: common_prefix(one, other)] if one != other else ()
        if not self._needs_checkpoints:
            return Prefix(tokens, fixed.params.lora)
        checkpoints = self._divergence(fixed).in_prefix(tokens, messages)
        return Prefix(tokens, fixed.params.lora, checkpoints=checkpoints)

    def _divergence(self, fixed: FixedParts) -> Divergence:
        build = partial(self._renderer.render, replace(fixed, prefix=NO_PREFIX, context=""))
        return Divergence(build, self._tokenizer.control)

    def _checked(self, prompt: Prompt) -> Prompt:
        if prompt.size >= self._context:
            raise prompt.too_long(self._context, "Shorten it, or serve a longer --length.")
        return _not_empty(prompt)

    def _chat_prompt(
        self,
        prompt: Prompt,
        parts: PromptParts,
        window: Window,
        dropped: int,
        tool_options: ToolOptions,
    ) -> ChatPrompt:
        fixed = parts.fixed
        template = self._renderer.template(fixed)
        assert prompt.reply_start
        if fixed.prefix.text and (constraint := fixed.params.constraint):
            problem = "cannot apply to a reply that starts with given text. Leave one of them out."
            raise InvalidRequest.about(constraint, problem)
        _not_empty(prompt)
        checkpoints: Sequence[int] = ()
        if self._needs_checkpoints:
            build = partial(self._renderer.render, fixed)
            checkpoints = self._divergence(fixed).in_prompt(prompt.tokens, parts.messages, build)
        # Even without tools, the model may copy the calls of the history.
        may_call = fixed.tools or (tool_options.forbids_calls and has_tools(parts.messages))
        said = [*fixed.pins_outside(parts.messages), *parts.messages]
        cast = Cast.of(fixed.system, said)
        return ChatPrompt(
            prompt=prompt,
            stops=template.stops,
            window=window,
            dropped_messages=dropped,
            tool_options=tool_options,
            syntax=template.syntax if may_call else None,
            model_thinks=self.think_syntax is not None,
            prefix=fixed.prefix,
            start=prompt.reply_start,
            transcript=_transcript(fixed, said),
            cast=cast,
            speaker=fixed.prefix.name or self._renderer.speaker(fixed, cast),
            checkpoints=checkpoints,
        )


def _transcript(fixed: FixedParts, said: Sequence[Message]) -> Transcript:
    replies = [with_reasoning_apart(each).content for each in said if each.role == "assistant"]
    others = [each.content for each in (*fixed.system, *said) if each.role != "assistant"]
    return Transcript(replies, [*others, fixed.summary, fixed.context])


def _with_instructions(system: Sequence[Message], instructions: str) -> Sequence[Message]:
    """Add the instructions to the last system message, as many templates take only one."""
    if not instructions:
        return system
    *earlier, last = system or [Message("system", "")]
    return [*earlier, last._replace(content=before(last.content, instructions))]


def _not_empty(prompt: Prompt) -> Prompt:
    if not prompt.tokens:
        raise InvalidRequest("The prompt is empty. Send some text.", field="query")
    return prompt
