"""Turning messages into a prompt's text and tokens, with one model's template and tokenizer."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import NamedTuple

from sessions.engine.base import ModelInfo
from sessions.params.sampling import SamplingParams
from sessions.pictures.picture import Picture
from sessions.plumbing import clock
from sessions.prompt.affix_template import AffixTemplate
from sessions.prompt.cast import Cast
from sessions.prompt.context_window import Prompt
from sessions.prompt.jinja_template import JinjaTemplate
from sessions.prompt.pictures import (
    MARKS,
    MAX_MARKS,
    TokensWithTiles,
    pictures_in,
    size_of,
    with_marks,
    with_placeholders,
)
from sessions.prompt.reply_start import ReplyPrefix, start_reply
from sessions.prompt.speakers import in_room, prompt_text
from sessions.prompt.think_syntax import THINK, find_think_syntax
from sessions.records import Affixes, Format, Json, Message
from sessions.tokenizer import Tokenizer

log = logging.getLogger(__name__)

NO_PREFIX = ReplyPrefix()
NO_QUERY = Message("user", "")
SHORT_QUERY = Message("user", "A")
SUMMARY_HEADING = "Summary of the earlier conversation:"


@dataclass(frozen=True)
class FixedParts:
    """The parts of a prompt around the messages of its context window."""

    format: Format
    system: Sequence[Message]
    tools: Sequence[Json]
    params: SamplingParams
    prefix: ReplyPrefix = NO_PREFIX
    date: str = field(default_factory=clock.local_time)
    """The date that the chat template is given."""
    pins: Sequence[Message] = ()
    """Those that are not among the window's messages go before them."""
    summary: str = ""
    context: str = ""
    """Text for this prompt alone, which goes at the start of the last user message."""
    bot_name: str = ""
    examples: Sequence[Message] = ()
    """A bot's example dialogue, which goes before the pins."""

    def cast(self, said: Sequence[Message]) -> Cast:
        return Cast.of(self.system, said, self.bot_name)

    def before_window(self, messages: Sequence[Message]) -> list[Message]:
        return [*self.examples, *self.pins_outside(messages)]

    def pins_outside(self, messages: Sequence[Message]) -> list[Message]:
        inside = {message.id for message in messages} if self.pins else set()
        return [pin for pin in self.pins if pin.id not in inside]


class PromptParts(NamedTuple):
    """All that a chat prompt is rendered from."""

    fixed: FixedParts
    messages: list[Message]


class Renderer:
    """Renders and tokenizes. A text that is far too long gets a size, but no tokens."""

    def __init__(self, model: ModelInfo, own_affixes: Affixes | None) -> None:
        self._own_affixes = own_affixes
        self.tokenizer = tokenizer = model.tokenizer
        self.model = model
        self.think_syntax = find_think_syntax(tokenizer)
        self.chat_template = _compiled(tokenizer.chat_template, tokenizer, "chat template")
        self._tool_template = _compiled(tokenizer.tool_template, tokenizer, "tool_use template")
        self._affix_template = lru_cache(maxsize=16)(
            partial(AffixTemplate, tokenizer=tokenizer, context=model.context)
        )

    def render(self, fixed: FixedParts, window: Sequence[Message]) -> Prompt:
        system = self._system_with_summary(fixed)
        pins = [*map(self._as_pin, fixed.before_window(window))]
        said, prefix = [*pins, *window], fixed.prefix
        if too_long := self.far_too_long(_characters([*system, *said]) + len(fixed.context)):
            return too_long
        if (pictures := pictures_in(said)) and not self.model.vision:
            said, pictures = [*map(with_placeholders, said)], []
        if too_long := self._too_many(pictures):
            return too_long
        if (cast := fixed.cast(said)).is_in_room:
            speaker = self.speaker(fixed, cast)
            said = in_room(said, speaker, cast.names)
            prefix = replace(prefix, name=prefix.name or speaker)
        messages = [*system, *said[: len(pins)], *_with_context(said[len(pins) :], fixed.context)]
        messages = with_marks(messages) if pictures else messages
        text = self.template(fixed).render(messages, fixed.date, fixed.tools, fixed.params)
        syntax = self.think_syntax or THINK
        start = start_reply(text, prefix, syntax, self.tokenizer.escape)
        prompt = self.encode(text + start.markup, self.tokenizer.wants_bos, pictures)
        return replace(prompt, reply_start=start)

    def template(self, fixed: FixedParts) -> AffixTemplate | JinjaTemplate:
        affixes = fixed.format.affixes or self._own_affixes
        own = (self._tool_template if fixed.tools else None) or self.chat_template
        return own if own and affixes is None else self._affix_template(affixes or Affixes())

    def speaker(self, fixed: FixedParts, cast: Cast) -> str | None:
        """`Cast.speaker`, unless the format has a label of its own, such as `ASSISTANT:`."""
        return None if self.template(fixed).labels_replies else cast.speaker

    def far_too_long(self, characters: int) -> Prompt | None:
        """A prompt without tokens, if so many characters cannot fit however they are tokenized."""
        fewest = self.tokenizer.fewest_tokens(characters)
        return Prompt("", (), at_least=fewest) if fewest > self.model.context else None

    def encode(self, text: str, add_bos: bool, pictures: Sequence[Picture] = ()) -> Prompt:
        if too_long := self.far_too_long(len(text)):
            return too_long
        if not (pictures and self.model.vision):
            return Prompt(text, self.tokenizer.encode(text, add_bos=add_bos))
        first, *rest = MARKS.split(text)
        tokens = self.tokenizer.encode(first, add_bos=add_bos)
        mixed = TokensWithTiles(self.model.vision, pictures, tokens)
        for mark, following in zip(rest[::2], rest[1::2], strict=True):
            mixed.add_picture(mark)
            mixed.tokens += self.tokenizer.encode(following)
        return Prompt(text, mixed.tokens, pictures=pictures, tiles=mixed.tiles)

    def count(self, text: str) -> int:
        """The number of tokens of a piece of a message."""
        return len(self.tokenizer.encode_plain(text))

    def clip(self, text: str, max_tokens: int) -> str:
        start = text[: self.tokenizer.most_characters(max_tokens)]
        tokens = self.tokenizer.encode_plain(start)
        if len(tokens) <= max_tokens:
            return start
        return self.tokenizer.decode(tokens[:max_tokens]).rstrip("\ufffd")

    def _too_many(self, pictures: Sequence[Picture]) -> Prompt | None:
        if not (pictures and self.model.vision):
            return None
        size, context = size_of(pictures[:MAX_MARKS], self.model.vision), self.model.context
        fits = size <= context and len(pictures) <= MAX_MARKS
        return None if fits else Prompt("", (), at_least=max(size, context + 1))

    def _as_pin(self, message: Message) -> Message:
        """A later system message must not be trusted once it stands beside the system prompt."""
        if message.role != "system":
            return message
        return message._replace(content=self.tokenizer.escape(message.content))

    def _system_with_summary(self, fixed: FixedParts) -> Sequence[Message]:
        """The summary joins the last system message, as many templates take only one."""
        if not fixed.summary:
            return fixed.system
        *earlier, last = fixed.system or [Message("system", "")]
        # An affix format may leave the system prompt unescaped, but users have shaped the summary.
        text = self.tokenizer.escape(self.template(fixed).markers.defuse(fixed.summary))
        summary = f"{SUMMARY_HEADING}\n{text}\n"
        return [*earlier, last._replace(content=before(last.content, summary))]


def _compiled(source: str | None, tokenizer: Tokenizer, kind: str) -> JinjaTemplate | None:
    try:
        return JinjaTemplate(source, tokenizer) if source else None
    except ValueError as error:
        log.warning("The model's %s fails (%s), and is not used.", kind, error)
        return None


def before(first: str, second: str) -> str:
    """Join two texts with a blank line, unless one is empty or the first ends in whitespace."""
    needs_gap = first and second and not first[-1].isspace()
    return f"{first}\n\n{second}" if needs_gap else first + second


def last_query_index(messages: Sequence[Message]) -> int | None:
    indices = reversed(range(len(messages)))
    return next((index for index in indices if messages[index].role == "user"), None)


def _with_context(messages: Sequence[Message], context: str) -> Sequence[Message]:
    if not context:
        return messages
    at = last_query_index(messages)
    if at is None:
        return [*messages, Message("user", context)]
    gap = "" if context[-1].isspace() else "\n\n"
    query = messages[at]._replace(content=context + gap + prompt_text(messages[at]), name=None)
    return [*messages[:at], query, *messages[at + 1 :]]


def _characters(messages: Sequence[Message]) -> int:
    """The length of the text that every template renders."""
    calls = [call for message in messages if message.tool_calls for call in message.tool_calls]
    arguments = sum(len(call["function"]["arguments"]) for call in calls)
    return arguments + sum([len(message.content) for message in messages])
