"""A start-up check that incremental or packed decoding gives the right logits for a model."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sessions.backends.base import Chunk
from sessions.tokenizer import Tokenizer

_TEXT = "Pack my box with five dozen liquor jugs, then count to ten and say which of them is full."
_TOKENS = 16
_CHECKED = 6  # Logits are compared for this many final tokens.


class Probe:
    """A short text, with reference logits from one plain forward pass."""

    def __init__(self, model: Any, tokenizer: Tokenizer) -> None:
        self._tokens = tokenizer.encode(_TEXT)[:_TOKENS]
        ids = torch.tensor([self._tokens], device=model.device)
        self._expected = model(input_ids=ids).logits[0, -_CHECKED:].float().cpu()
        is_exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
        self.tolerance = 1e-3 if is_exact else 0.1
        """The largest error that rounding can explain."""

    def error(
        self, forward: Callable[[Sequence[Chunk]], Tensor], *, neighbour: bool = False
    ) -> float:
        """Run the text through slot 0 in two chunks, and return the logits' relative error.

        With `neighbour`, another text in slot 1 shares the second batch.
        """
        others = [Chunk(1, self._tokens[::-1], 0)] if neighbour else []
        forward([Chunk(0, self._tokens[:-_CHECKED], 0)])
        got = forward([*others, Chunk(0, self._tokens[-_CHECKED:], _CHECKED)]).float().cpu()
        error = float((got - self._expected).std() / self._expected.std())
        return error if math.isfinite(error) else math.inf
