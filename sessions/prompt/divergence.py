"""Finding where later prompts will diverge from a chat prompt, so that checkpoints go there.

Templates differ in what they rewrite as a conversation grows: many drop a thought from the history,
and some move the system text. So the positions come from rendering the likely next prompts and
comparing tokens. Only the last exchange is rendered, and positions are counted from the end, so the
cost does not grow with the history. A wrong position costs a prefill and nothing else.
"""

from collections.abc import Collection, Sequence

from sessions.engine.base import PROMPT_TAIL
from sessions.engine.kv_cache.key import CacheKey
from sessions.errors import InvalidRequest
from sessions.prompt.context_window import Build
from sessions.records import Message

_QUERY = Message("user", "¿")  # Few real messages start like these.
_REPLY = Message("assistant", "¡")
_LONGEST_HEADER = 8


class Divergence:
    """Works out checkpoint positions, most important first, for one system prompt and template."""

    def __init__(self, build: Build, control_tokens: Collection[int]) -> None:
        self._build = build
        self._control_tokens = control_tokens

    def in_prompt(
        self, tokens: Sequence[int], messages: list[Message], build_this_turn: Build
    ) -> list[int]:
        """Before the reply, before the last user message, and after the system prompt.

        `build_this_turn` adds what only this prompt has, such as `context` and a reply prefix.
        """
        exchange = last_exchange(messages)
        short = _tokens(build_this_turn, exchange)
        offset = len(tokens) - len(short)
        # A position is one token early, as the text that follows may merge with that token.
        next_turn = offset + common_prefix(short, self._try([*exchange, _REPLY, _QUERY])) - 1
        positions = [next_turn, *self._before_queries(tokens, short, offset)]
        if next_turn < len(tokens) - PROMPT_TAIL:
            # The next turn rewrites a tool loop, but the loop's next round extends this prompt.
            positions.insert(0, len(tokens) - PROMPT_TAIL)
        return positions

    def in_prefix(self, tokens: Sequence[int], messages: list[Message]) -> list[int]:
        """For a prefetch: before the next query, and where `in_prompt` had the last turn's."""
        positions = [self._message_start(tokens, len(tokens))]
        exchange = last_exchange(messages)
        short = self._try([*exchange, _QUERY])
        offset = len(tokens) - common_prefix(short, self._try([*exchange, Message("user", "A")]))
        if exchange and exchange[-1].role == "assistant":
            positions.append(offset + common_prefix(short, self._try(exchange[:-1])) - 1)
        positions += self._before_queries(tokens, short, offset)
        return [position for position in positions if position <= len(tokens)]

    def _before_queries(
        self, tokens: Sequence[int], short: Sequence[int], offset: int
    ) -> list[int]:
        """The positions before the last user message and before the first.

        `short` is the prompt without earlier exchanges, which has `offset` fewer tokens.
        """
        other_query = self._try([_QUERY])
        last = offset + common_prefix(short, other_query)
        first = common_prefix(tokens, other_query)
        return [self._message_start(tokens, last), self._message_start(tokens, first)]

    def _message_start(self, tokens: Sequence[int], text_start: int) -> int:
        """Where the header before a message's text starts. The next prompt's role may differ."""
        text_start = min(text_start, len(tokens))
        for position in reversed(range(max(text_start - _LONGEST_HEADER, 0), text_start)):
            if tokens[position] in self._control_tokens:
                return position
        return text_start - 1

    def _try(self, messages: list[Message]) -> Sequence[int]:
        return _tokens(self._build, messages)


def common_prefix(one: Sequence[int], other: Sequence[int]) -> int:
    return CacheKey.of("", one).common_prefix(CacheKey.of("", other))


def _tokens(build: Build, messages: list[Message]) -> Sequence[int]:
    try:
        return build(messages).tokens
    except InvalidRequest:  # The template refuses these messages, so no prompt will have them.
        return ()


def last_exchange(messages: list[Message]) -> list[Message]:
    """The last user message and all that follows it."""
    queries = (index for index in reversed(range(len(messages))) if messages[index].role == "user")
    return messages[next(queries, 0) :]
