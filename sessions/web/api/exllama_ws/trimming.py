"""Counting a text's tokens and cutting it from the left, with a bound on the work."""

from sessions.conversation.prompt.context_window import ContextBudget, Prompt
from sessions.engine.base import ModelInfo
from sessions.errors import ContextExceeded, InvalidRequest, TooLarge
from sessions.web.api.tokenize import max_text_bytes

_CHARACTERS_PER_TOKEN = 8  # Generous, so that one reading is nearly always enough.
_MARGIN_TOKENS = 64  # Tokens. A text's end alone starts with other tokens than it has within the whole.


class TextTrimmer:
    def __init__(self, model: ModelInfo) -> None:
        self._tokenizer, self._context = model.tokenizer, model.context
        self._limit = max_text_bytes(model)

    def count(self, text: str) -> int:
        return len(self._encode(text))

    def trimmed(self, text: str, length: int) -> str:
        return self._last_tokens(text, length).text if 0 < length <= len(text.encode()) else text

    def prompt(self, bos: str, text: str, max_new_tokens: int) -> Prompt:
        """`bos`, and as much of the end of `text` as leaves room for the reply."""
        if not bos + text:
            raise InvalidRequest("text is empty. Send a prompt.", field="text")
        start, room = self._encode(bos), self._context - max_new_tokens
        if room <= len(start):  # No cut would be enough, so the reply gets what is left.
            room = ContextBudget(self._context, 0).limit
        if room <= len(start):
            raise ContextExceeded(len(start), self._context, "Shorten customBos.", exact=False)
        if (whole := self._last_tokens(bos + text, room)).escaped_text == bos + text:
            return whole
        end = self._last_tokens(text, room - len(start)) if bos else whole
        if not (tokens := [*start, *end.tokens]):
            raise InvalidRequest("max_new_tokens leaves no room for text.", field="max_new_tokens")
        return Prompt(bos + end.text, tokens)

    def _last_tokens(self, text: str, length: int) -> Prompt:
        """The last `length` tokens, from as little of `text` as it takes to find them."""
        characters = min(_CHARACTERS_PER_TOKEN * (length + _MARGIN_TOKENS), self._limit)
        while len(tokens := self._encode(text[-characters:])) <= length + _MARGIN_TOKENS:
            if characters >= len(text):
                break
            characters *= 2
        if len(tokens) <= length:
            return Prompt(text, tokens)
        pieces, at = self._tokenizer.pieces, len(tokens) - length
        while at < len(tokens) and b"\x80" <= pieces[tokens[at]][:1] < b"\xc0":
            at += 1  # It starts inside a character.
        return Prompt(self._tokenizer.decode(tokens[at:]), tokens[at:])

    def _encode(self, text: str) -> list[int]:
        if len(text) > self._limit:
            problem = f"At most {self._limit} characters are tokenised at once. Send less text."
            raise TooLarge(problem, field="text")
        return self._tokenizer.encode(text)
