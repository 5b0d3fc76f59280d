"""The interface of an embedding model, and what its back ends share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from sessions.config.settings import ModelSettings
from sessions.model_files.checkpoint.files import UnsupportedModel

Vectors = NDArray[np.float32]
"""One row for each input."""

MAX_BATCH_INPUTS = 64
_DEFAULT_LIMIT = 8192


@dataclass(frozen=True)
class Frame:
    """The special tokens that a tokenizer puts around every text, such as [CLS] and [SEP]."""

    start: list[int]
    end: list[int]

    @classmethod
    def around(cls, bare: list[int], whole: list[int]) -> Self:
        """Find the frame from one text's tokens, without and with the special tokens."""
        for offset in range(len(whole) - len(bare) + 1):
            if whole[offset : offset + len(bare)] == bare:
                return cls(whole[:offset], whole[offset + len(bare) :])
        return cls([], [])

    def __len__(self) -> int:
        return len(self.start) + len(self.end)

    def cut(self, tokens: list[int], limit: int) -> list[int]:
        """At most `limit` of a framed text's tokens, still framed."""
        return tokens if len(tokens) <= limit else tokens[: limit - len(self.end)] + self.end

    def encloses(self, tokens: list[int]) -> bool:
        """Whether the frame has any tokens, and `tokens` starts and ends with them."""
        if not 0 < len(self) <= len(tokens):
            return False
        end = tokens[len(tokens) - len(self.end) :]
        return tokens[: len(self.start)] == self.start and end == self.end


class Embedder(Protocol):
    """A loaded embedding model. `tokenize` may run on any thread, the rest on one at a time."""

    max_tokens: int
    """The limit for one input, with its special tokens."""
    vocab_size: int
    dimensions: int
    frame: Frame
    batch_size: int
    """The most tokens in a batch of several inputs. One input alone may have `max_tokens`."""

    def tokenize(self, text: str) -> list[int]:
        """The whole input for a text, with special tokens. It is never truncated."""

    def embed(self, inputs: Sequence[Sequence[int]]) -> Vectors:
        """Embed one batch of up to `MAX_BATCH_INPUTS` inputs."""

    def close(self) -> None:
        """Free the model's memory."""


def token_limit(settings: ModelSettings, *stated: int) -> int:
    """The lowest of the model's own limits, where 0 is unknown, and of the `length` setting."""
    return min(filter(None, (*stated, settings.length or _DEFAULT_LIMIT)))


def normalized(vectors: Vectors) -> Vectors:
    """Scale each row to length 1. A row of zeros stays as it is."""
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    scaled: Vectors = vectors / np.maximum(lengths, np.float32(1e-12))
    return scaled


def not_an_embedding_model(path: Path, reason: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"{path} is not an embedding model: {reason}. "
        "Use one such as sentence-transformers/all-MiniLM-L6-v2."
    )
