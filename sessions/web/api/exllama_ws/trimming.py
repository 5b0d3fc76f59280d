"""Counting a text's tokens and truncating it from the left, with a limit on the work."""

from itertools import dropwhile

from sessions.engine.base import ModelInfo
from sessions.errors import ContextExceeded, InvalidRequest, TooLarge
from sessions.prompt.context_window import ContextBudget, Prompt
from sessions.web.api.tokenize import max_text_bytes

_CHARACTERS_PER_TOKEN = 8  # An overestimate, so one attempt is nearly always enough.
# A suffix of a text tokenizes differently near its start, so tokenize this much more than is kept.
_MARGIN_TOKENS = 64


class TextTrimmer:
    """Counts and truncates text for the websocket's actions."""

    def __init__(self, model: ModelInfo) -> None:
        self._tokenizer = model.tokenizer
        self._context = model.context
        self._limit = max_text_bytes(model)

    def count(self, text: str) -> int:
        return len(self._encode(text))

    def trimmed(self, text: str, length: int) -> str:
        """The text of the last `length` tokens. A length of 0 keeps everything."""
        if 0 < length <= len(text.encode()):
            return self._last_tokens(text, length).text
        return text

    def prompt(self, bos: str, text: str, max_new_tokens: int) -> Prompt:
        """`bos`, and as much of the end of `text` as leaves room for the reply."""
        if not bos + text:
            raise InvalidRequest("text is empty. Send a prompt.", field="text")
        bos_tokens = self._encode(bos)
        room = self._context - max_new_tokens
        if room <= len(bos_tokens):  # No truncation would be enough, so shorten the reply too.
            room = ContextBudget(self._context, 0).limit
        if room <= len(bos_tokens):
            raise ContextExceeded(len(bos_tokens), self._context, "Shorten customBos.", exact=False)
        whole = self._last_tokens(bos + text, room)
        if whole.escaped_text == bos + text:
            return whole
        end = self._last_tokens(text, room - len(bos_tokens)) if bos else whole
        tokens = [*bos_tokens, *end.tokens]
        if not tokens:
            raise InvalidRequest("max_new_tokens leaves no room for text.", field="max_new_tokens")
        return Prompt(bos + end.text, tokens)

    def _last_tokens(self, text: str, length: int) -> Prompt:
        """The last `length` tokens of `text`. Only as much of its end as needed is tokenized."""
        characters = min(_CHARACTERS_PER_TOKEN * (length + _MARGIN_TOKENS), self._limit)
        while len(tokens := self._encode(text[-characters:])) <= length + _MARGIN_TOKENS:
            if characters >= len(text):
                break
            characters *= 2
        if len(tokens) <= length:
            return Prompt(text, tokens)
        kept = list(dropwhile(self._starts_mid_character, tokens[len(tokens) - length :]))
        return Prompt(self._tokenizer.decode(kept), kept)

    def _starts_mid_character(self, token: int) -> bool:
        """Whether the token's first byte is a UTF-8 continuation byte."""
        return b"\x80" <= self._tokenizer.pieces[token][:1] < b"\xc0"

    def _encode(self, text: str) -> list[int]:
        if len(text) > self._limit:
            problem = f"At most {self._limit} characters are tokenised at once. Send less text."
            raise TooLarge(problem, field="text")
        return self._tokenizer.encode(text)
