"""From a stored conversation and a new query to the tokens that the model gets."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from sessions.backends.base import digest
from sessions.backends.vocabulary import GUARD
from sessions.conversation.chat_template import ChatTemplate
from sessions.conversation.formats import AffixRenderer, shown
from sessions.conversation.records import Affixes, Format, Message, Window
from sessions.conversation.store import History
from sessions.conversation.window import Prompt, current_window, moved_window, reply_reserve
from sessions.engine.generator import Model
from sessions.errors import InvalidRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Query:
    message: Message | None
    """None answers the history as it is."""
    context: str = ""


@dataclass(frozen=True)
class Plan:
    prompt: Prompt
    stops: Sequence[str]
    window: Window
    dropped_messages: int


class Prompter:
    def __init__(self, model: Model) -> None:
        self._vocabulary = vocabulary = model.vocabulary
        self._context = model.context
        self._model_key = digest(vocabulary.chat_template, len(vocabulary), model.context)
        self.chat_template = None
        if vocabulary.chat_template:
            try:
                self.chat_template = ChatTemplate(vocabulary.chat_template, vocabulary)
            except ValueError as error:
                log.warning("The model's chat template fails (%s); using default affixes.", error)

    def plan(self, history: History, query: Query, max_length: int) -> Plan:
        conversation, context = history.conversation, self._context
        if query.message is None and not history.awaits_reply():
            raise InvalidRequest(
                "query is required, as no user message came since the last reply.", field="query"
            )
        pending = (
            [query.message._replace(position=history.next_position())] if query.message else []
        )
        renderer = self._renderer(conversation.format)
        now = datetime.now().isoformat(timespec="seconds")
        key = digest(self._model_key, conversation.format.affixes, conversation.overflow)
        stored = conversation.window
        window = stored if stored and stored.key == key else Window(None, now, key)

        def read(characters: int) -> tuple[list[Message], bool]:
            messages, whole = history.newest(window.start, characters)
            return messages + pending, whole

        def build(messages: list[Message], date: str) -> Prompt:
            messages = [*history.system, *_with_context(messages, query.context)]
            if refused := self._hopeless(sum(len(shown(message)) for message in messages)):
                return refused
            return self._encode(renderer.render(messages, date), self._vocabulary.wants_bos)

        reserve = reply_reserve(max_length, context)
        messages, prompt = current_window(read, partial(build, date=window.date), context - reserve)
        if prompt.size > context - reserve:
            if conversation.overflow == "error":
                advice = f'The reply needs {reserve}. Set "overflow" to "truncate" to go on.'
                raise prompt.too_long(context, advice)
            messages, prompt = moved_window(messages, partial(build, date=now), context, reserve)
            window = Window(messages[0].position, now, key)
        kept = len(history.system) + len(messages) - len(pending)
        return Plan(_not_empty(prompt), renderer.stops, window, conversation.message_count - kept)

    def raw(self, text: str, *, add_bos: bool, encode_special: bool) -> Prompt:
        """A prompt that the caller wrote whole."""
        prompt = self._hopeless(len(text)) or self._encode(
            text if encode_special else self._vocabulary.defuse(text), add_bos
        )
        if prompt.size >= self._context:
            raise prompt.too_long(self._context, "Shorten it, or serve a longer --length.")
        return _not_empty(prompt)

    def _renderer(self, format: Format) -> AffixRenderer | ChatTemplate:
        if format.affixes is None and self.chat_template:
            return self.chat_template
        return AffixRenderer(format.affixes or Affixes(), self._vocabulary)

    def _hopeless(self, characters: int) -> Prompt | None:
        fewest = self._vocabulary.fewest_tokens(characters)
        return Prompt("", (), at_least=fewest) if fewest > self._context else None

    def _encode(self, text: str, add_bos: bool) -> Prompt:
        return self._hopeless(len(text)) or Prompt(
            text.replace(GUARD, ""), self._vocabulary.encode(text, add_bos=add_bos)
        )


def _with_context(messages: list[Message], context: str) -> list[Message]:
    """Put this turn's `context` before the last user message."""
    if not context:
        return messages
    at = max(index for index, message in enumerate(messages) if message.role == "user")
    gap = "" if context[-1].isspace() else "\n\n"
    query = messages[at]._replace(content=context + gap + shown(messages[at]), name=None)
    return [*messages[:at], query, *messages[at + 1 :]]


def _not_empty(prompt: Prompt) -> Prompt:
    if not prompt.tokens:
        raise InvalidRequest("The prompt is empty. Send some text in query.", field="query")
    return prompt
