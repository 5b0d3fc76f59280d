"""Turns a request's texts or token ids into the model's tokens, within the limits."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from sessions.backends.embedding.base import Embedder
from sessions.errors import InputTooLong, InvalidRequest, TooLarge
from sessions.web.api.openai import cl100k

MAX_INPUTS = 2048
# OpenAI allows 300,000 tokens, and clients fill that. Our vocabularies may need more for the text.
MAX_TOTAL_TOKENS = 1_000_000
MAX_TOTAL_CHARACTERS = 16_000_000

_OPENAI_EMBEDDINGS = re.compile(r"text-embedding-(ada-002|3-small|3-large)")
# For these names, tiktoken chooses another vocabulary than cl100k_base.
_OTHER_VOCABULARIES = re.compile(
    r"(ft:|chat)?gpt-(4o|4\.\d|5|oss-).*|o[134](-.*)?|gpt-?2|ada|babbage|curie|davinci"
    r"|(text|code)-.*(ada|babbage|curie|cushman|davinci).*-00\d|(cushman|davinci)-codex"
)
_SEND_TEXTS = "Send texts instead; in LangChain, set check_embedding_ctx_length=False."


@dataclass(frozen=True)
class InputReader:
    embedder: Embedder
    raise_if_dropped: Callable[[], None]
    truncates: bool
    """An input that is too long loses its end, and is no error."""

    def from_texts(self, texts: Iterable[str]) -> list[Sequence[int]]:
        return self._within_limits(self._tokenized(texts))

    def from_token_ids(
        self, inputs: Sequence[list[int]], requested_name: str, *, is_offered: bool
    ) -> list[Sequence[int]]:
        """Token ids do not say which vocabulary they are from, so refuse them if that is in doubt.

        LangChain sends OpenAI's ids whatever the model's name. They never have our special tokens.
        """
        if not _OPENAI_EMBEDDINGS.fullmatch(requested_name):
            is_framed = [self.embedder.frame.encloses(tokens) for tokens in inputs]
            if all(is_framed):
                _check_range(inputs, self.embedder.vocab_size, "the model's vocabulary")
                return self._within_limits(inputs)
            if is_offered or _OTHER_VOCABULARIES.fullmatch(requested_name):
                raise _unknown_vocabulary(self.embedder, is_framed.index(False))
        _check_range(inputs, cl100k.SIZE, "OpenAI's vocabulary cl100k_base")
        return self.from_texts(self._decoded(inputs))

    @property
    def _max_characters(self) -> int:
        """No more of a text is tokenized."""
        return max(2**16, 32 * self.embedder.max_tokens)

    def _decoded(self, inputs: Iterable[list[int]]) -> Iterator[str]:
        for index, tokens in enumerate(inputs):
            if len(tokens) > self._max_characters:
                self._refuse_unless_truncating(index, f"{len(tokens)} token ids")
            yield cl100k.decode(tokens[: self._max_characters])

    def _tokenized(self, texts: Iterable[str]) -> Iterator[list[int]]:
        limit = self._max_characters
        characters = 0
        for index, text in enumerate(texts):
            if len(text) > limit:
                self._refuse_unless_truncating(index, f"over {limit} characters")
            characters += min(len(text), limit)
            if characters > MAX_TOTAL_CHARACTERS:
                raise _too_much(f"{MAX_TOTAL_CHARACTERS} characters")
            self.raise_if_dropped()
            yield self.embedder.tokenize(text[:limit])

    def _within_limits(self, inputs: Iterable[list[int]]) -> list[Sequence[int]]:
        limit = self.embedder.max_tokens
        checked: list[Sequence[int]] = []
        total = 0
        for index, tokens in enumerate(inputs):
            if not tokens:
                problem = "has nothing that the model can read."
                raise InvalidRequest.about(f"input[{index}]", problem)
            if len(tokens) > limit:
                self._refuse_unless_truncating(index, f"{len(tokens)} tokens")
                tokens = self.embedder.frame.cut(tokens, limit)
            total += len(tokens)
            if total > MAX_TOTAL_TOKENS:
                raise _too_much(f"{MAX_TOTAL_TOKENS} tokens")
            checked.append(array("i", tokens))  # A list takes nine times the memory.
        return checked

    def _refuse_unless_truncating(self, index: int, size: str) -> None:
        if not self.truncates:
            raise InputTooLong(index, size, self.embedder.max_tokens)


def _check_range(inputs: Sequence[list[int]], size: int, vocabulary: str) -> None:
    for index, tokens in enumerate(inputs):
        if min(tokens) < 0 or max(tokens) >= size:
            problem = f"should have token ids from 0 to {size - 1}, which is {vocabulary}."
            raise InvalidRequest.about(f"input[{index}]", problem)


def _unknown_vocabulary(embedder: Embedder, index: int) -> InvalidRequest:
    frame = embedder.frame
    shape = ", ".join(map(str, [*frame.start, "...", *frame.end]))
    own = f" The model's own ids need its special tokens: [{shape}]." if frame else ""
    return InvalidRequest.about(
        f"input[{index}]",
        f"has token ids that may be from another model's vocabulary. {_SEND_TEXTS} "
        f"For OpenAI's ids, name the model text-embedding-3-small.{own}",
    )


def _too_much(limit: str) -> TooLarge:
    return TooLarge.about("input", f"is over the limit of {limit} in all. Send less at once.")
