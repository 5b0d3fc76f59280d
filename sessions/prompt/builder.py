"""Building the prompt's tokens from messages or raw text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from sessions.engine.base import ModelInfo, Prefix, Transcript
from sessions.errors import CannotSee, InvalidRequest
from sessions.params.sampling import SamplingParams
from sessions.prompt.cast import Cast
from sessions.prompt.context_window import ContextBudget, Prompt
from sessions.prompt.divergence import Divergence, common_prefix, last_exchange
from sessions.prompt.pictures import pictures_in
from sessions.prompt.renderer import (
    NO_PREFIX,
    NO_QUERY,
    SHORT_QUERY,
    FixedParts,
    PromptParts,
    Renderer,
)
from sessions.prompt.reply_start import ReplyPrefix, ReplyStart
from sessions.prompt.thought import with_reasoning_apart
from sessions.prompt.tools.syntax import CallSyntax, ToolOptions, has_tools
from sessions.records import Affixes, Format, Json, Message, Passage, Window, leading_system


class Chat(NamedTuple):
    """The messages that a request has brought."""

    messages: Sequence[Message]
    tool_options: ToolOptions = ToolOptions()
    truncate: bool = False
    """Drop the oldest messages, to leave room for the reply."""
    continues: bool = False
    """The last message is the start of the reply."""
    window: int = 0
    """The tokens to `truncate` to, if fewer than the model's context."""


def ends_in_open_reply(messages: Sequence[Message]) -> bool:
    """On Ollama's and Anthropic's APIs, the model continues such a last message."""
    return messages[-1].role == "assistant" and not messages[-1].tool_calls


class Retrieved(NamedTuple):
    """What was found for a query, and put into its prompt. `Reply` has the same fields."""

    recalled: Sequence[int] = ()
    recalled_elsewhere: Sequence[Json] = ()
    sources: Sequence[Passage] = ()

    @property
    def has_lines(self) -> bool:
        return bool(self.recalled or self.recalled_elsewhere)


NOTHING_RETRIEVED = Retrieved()


@dataclass(frozen=True, kw_only=True)
class ChatPrompt:
    """Rendered messages, with what is needed to generate and store their reply."""

    prompt: Prompt
    context: int
    """The most tokens of prompt and reply together."""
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
    retrieved: Retrieved = NOTHING_RETRIEVED
    quotable: range = range(0)
    """See `Request.quotable`."""

    def with_stops(self, params: SamplingParams) -> SamplingParams:
        if params.constraint:  # The template's stop strings must not cut a constrained text short.
            return params
        return params.replace(stop=[*params.stop, *self.stops])


class PromptBuilder:
    """Builds the prompts for one model, and fits them to its context."""

    def __init__(self, model: ModelInfo, own_affixes: Affixes | None) -> None:
        """`own_affixes` replace the model's chat template."""
        self.model = model
        self.renderer = Renderer(model, own_affixes)
        self._tokenizer = model.tokenizer
        self._context = model.context

    def for_messages(
        self,
        format: Format,
        chat: Chat,
        params: SamplingParams,
        adapt: Callable[[FixedParts], FixedParts] = lambda fixed: fixed,
    ) -> ChatPrompt:
        """`adapt` adds what a bot gives the prompt."""
        messages, tool_options = chat.messages, chat.tool_options.with_declared(())
        prefix = NO_PREFIX
        if chat.continues:
            *messages, last = messages
            prefix = ReplyPrefix.continuing(last)
        system = leading_system(messages)
        rest = list(messages[len(system) :])
        fixed = adapt(FixedParts(format, system, tool_options.tools or (), params, prefix))
        window = Window(None, fixed.date, "")
        build = partial(self.renderer.render, fixed)
        prompt = build(rest)
        budget = ContextBudget(min(chat.window or self._context, self._context), params.max_length)
        if chat.truncate and prompt.size > budget.limit:
            if build(last_exchange(rest)).size >= budget.context:
                budget = ContextBudget(self._context, params.max_length)
            rest, prompt = budget.cut_in_steps(
                rest, prompt.size, build, lambda m: build([*m, NO_QUERY])
            )
            window = replace(window, start=rest[0].position if rest else None)
        dropped = len(messages) - len(system) - len(rest)
        parts = PromptParts(fixed, rest)
        return self.chat_prompt(self._checked(prompt), parts, window, dropped, tool_options)

    def for_text(
        self, text: str, *, add_bos: bool | None = None, encode_special: bool = True
    ) -> Prompt:
        """A raw prompt, by default with BOS if the model wants it.

        Without `encode_special`, special tokens in it stay plain text.
        """
        add_bos = self._tokenizer.wants_bos if add_bos is None else add_bos
        prompt = self.renderer.far_too_long(len(text)) or self.renderer.encode(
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
        text = prompt.escaped_text + escaped_text
        return self.renderer.encode(text, self._tokenizer.wants_bos, prompt.pictures)

    def for_summary(
        self, parts: PromptParts, params: SamplingParams, start: str = ""
    ) -> ChatPrompt:
        parts = parts._replace(fixed=replace(parts.fixed, params=params, prefix=ReplyPrefix(start)))
        prompt = self._checked(self.renderer.render(*parts))
        return self.chat_prompt(prompt, parts, Window(None, parts.fixed.date, ""), 0, ToolOptions())

    def before_query(self, parts: PromptParts, prompt: Prompt | None = None) -> Prefix:
        """The tokens that any query after these messages follows.

        `prompt`, if the caller has it, is their rendering with `SHORT_QUERY`.
        """
        fixed, messages = parts
        prompt = prompt or self.renderer.render(fixed, [*messages, SHORT_QUERY])
        # Some templates take quadratic time, so only the last exchange is rendered twice.
        one, other = (
            self.renderer.render(fixed, [*last_exchange(messages), query]).tokens
            for query in (SHORT_QUERY, Message("user", "Z"))
        )
        tokens = prompt.tokens[: common_prefix(one, other) - len(one)] if one != other else ()
        prefix = Prefix(tokens, fixed.params.lora, tiles=prompt.tiles)
        if not self.model.needs_checkpoints:
            return prefix
        return prefix._replace(checkpoints=self._divergence(fixed).in_prefix(tokens, messages))

    def _divergence(self, fixed: FixedParts) -> Divergence:
        build = partial(self.renderer.render, replace(fixed, prefix=NO_PREFIX, context=""))
        return Divergence(build, self._tokenizer.control)

    def _checked(self, prompt: Prompt) -> Prompt:
        if prompt.size >= self._context:
            raise prompt.too_long(self._context, "Shorten it, or serve a longer --length.")
        return _not_empty(prompt)

    def chat_prompt(
        self,
        prompt: Prompt,
        parts: PromptParts,
        window: Window,
        dropped: int,
        tool_options: ToolOptions,
    ) -> ChatPrompt:
        fixed = parts.fixed
        template = self.renderer.template(fixed)
        assert prompt.reply_start
        if fixed.prefix.text and (constraint := fixed.params.constraint):
            problem = "cannot apply to a reply that starts with given text. Leave one of them out."
            raise InvalidRequest.about(constraint, problem)
        _not_empty(prompt)
        if not self.model.vision and pictures_in(last_exchange(parts.messages)):
            raise CannotSee
        checkpoints: Sequence[int] = ()
        if self.model.needs_checkpoints:
            build = partial(self.renderer.render, fixed)
            checkpoints = self._divergence(fixed).in_prompt(prompt.tokens, parts.messages, build)
        # Even without tools, the model may copy the calls of the history.
        may_call = fixed.tools or (tool_options.forbids_calls and has_tools(parts.messages))
        said = [*fixed.before_window(parts.messages), *parts.messages]
        cast = fixed.cast(said)
        return ChatPrompt(
            prompt=prompt,
            context=self._context,
            stops=template.stops,
            window=window,
            dropped_messages=dropped,
            tool_options=tool_options,
            syntax=template.syntax if may_call else None,
            model_thinks=self.renderer.think_syntax is not None,
            prefix=fixed.prefix,
            start=prompt.reply_start,
            transcript=_transcript(fixed, said),
            cast=cast,
            speaker=fixed.prefix.name or self.renderer.speaker(fixed, cast),
            checkpoints=checkpoints,
        )


def _transcript(fixed: FixedParts, said: Sequence[Message]) -> Transcript:
    replies = [with_reasoning_apart(each).content for each in said if each.role == "assistant"]
    others = [each.content for each in (*fixed.system, *said) if each.role != "assistant"]
    return Transcript(replies, [*others, fixed.summary, fixed.context])


def _not_empty(prompt: Prompt) -> Prompt:
    if not prompt.tokens:
        raise InvalidRequest("The prompt is empty. Send some text.", field="query")
    return prompt
