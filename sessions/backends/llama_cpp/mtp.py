"""An MTP (multi-token prediction) head, as a `DraftModel`.

With each token, a head takes the target's hidden state at the position before. Beyond the target's
last token, it takes its own hidden state instead.
"""

from collections.abc import Sequence
from typing import Any

import llama_cpp as llama
import numpy as np
from llama_cpp import llama_cpp_ext as extension

from sessions.backends.base import Chunk, Logits
from sessions.backends.llama_cpp.context import Context, Rows, float_view, in_batch_order

MAX_LAG = 256
"""The target's hidden states are kept until the head has taken them, so it may lag only so far."""


class MtpHead(Context):
    """A head with a KV cache of its own, as Qwen's and GLM's are."""

    def __init__(self, handle: Any, target: Context, fingerprint: str) -> None:
        super().__init__(handle, target.kernels)
        self.sliding_window = 0  # Its context keeps all keys.
        self._target, self._fingerprint = target, fingerprint
        self._width: int = llama.llama_model_n_embd_out(llama.llama_get_model(handle))
        self._hidden: list[dict[int, Rows]] = [{} for _ in range(self.slots)]
        """For each slot, by position: the hidden states that may yet be needed."""
        self._exact = [0] * self.slots
        """How many of each slot's tokens were computed from the target's hidden states."""
        extension.llama_set_embeddings_nextn(target.handle, True, False)
        extension.llama_set_embeddings_nextn(handle, True, True)

    def record_target(self, chunks: Sequence[Chunk]) -> None:
        """Call this after each of the target's forward passes."""
        count = sum(len(chunk.tokens) for chunk in chunks)
        pointer = extension.llama_get_embeddings_nextn(self._target.handle)
        rows = iter(float_view(pointer, count, self._width))
        for chunk in in_batch_order(chunks):
            end = self._target.lengths[chunk.slot]
            for position in range(end - len(chunk.tokens), end):
                self._hidden[chunk.slot][position] = next(rows).copy()

    def forward(self, chunks: Sequence[Chunk]) -> list[Logits]:
        logits = self._compute(chunks)
        guessing = [chunk for chunk in in_batch_order(chunks) if chunk.outputs]
        for chunk in chunks:
            slot, known = chunk.slot, self._target.lengths[chunk.slot]
            self._exact[slot] = min(self.lengths[slot], known + 1)
            self._keep_hidden(slot, min(self.lengths[slot], known) - 1, known)
        if guessing:
            pointer = extension.llama_get_embeddings_nextn(self.handle)
            own = float_view(pointer, len(guessing), self._width)
            for chunk, row in zip(guessing, own, strict=True):
                self._hidden[chunk.slot][self.lengths[chunk.slot] - 1] = row.copy()
        return logits

    def rewind(self, slot: int, keep: int) -> int:
        """Guessed tokens go even if they were right, as the target now has better states."""
        self._keep_hidden(slot, 0, self._target.lengths[slot])
        self._exact[slot] = self._truncate(slot, min(keep, self._exact[slot]))
        return self._exact[slot]

    def rewind_limit(self, slot: int) -> int:
        return 0

    def save(self, slot: int, suffix: bytes = b"") -> memoryview:
        last = self._hidden_before(slot, self.lengths[slot])
        return self._save_cache(slot, last.tobytes() + suffix)

    def load(self, slot: int, state: memoryview) -> None:
        cut = state.nbytes - 4 * self._width
        self._load_cache(slot, state[:cut])
        self._exact[slot] = self.lengths[slot]
        self._hidden[slot] = {self.lengths[slot] - 1: np.frombuffer(state[cut:], np.float32).copy()}

    def fingerprint(self) -> str:
        return self._fingerprint

    def close(self) -> None:
        """The target frees the context."""
        self._hidden.clear()

    def _compute(self, chunks: Sequence[Chunk]) -> list[Logits]:
        hidden = [
            self._hidden_before(chunk.slot, self.lengths[chunk.slot] + offset)
            for chunk in in_batch_order(chunks)
            for offset in range(len(chunk.tokens))
        ]
        return self.decode(chunks, np.array(hidden))

    def _truncate(self, slot: int, keep: int) -> int:
        return super().rewind(slot, keep)

    def _save_cache(self, slot: int, suffix: bytes) -> memoryview:
        return super().save(slot, suffix)

    def _load_cache(self, slot: int, state: memoryview) -> None:
        super().load(slot, state)

    def _hidden_before(self, slot: int, position: int) -> Rows:
        """Zeros stand in at the start, and where a prompt leaves a cached one."""
        row = self._hidden[slot].get(position - 1)
        return np.zeros(self._width, np.float32) if row is None else row

    def _keep_hidden(self, slot: int, start: int, end: int) -> None:
        hidden = self._hidden[slot]
        for position in [position for position in hidden if not start <= position < end]:
            del hidden[position]


class CachelessHead(MtpHead):
    """A head that reads the target's KV cache, as Gemma 4's does. It skips all but its guesses."""

    def _compute(self, chunks: Sequence[Chunk]) -> list[Logits]:
        lengths = list(self.lengths)
        for chunk in chunks:
            lengths[chunk.slot] += len(chunk.tokens)
        logits: list[Logits] = []
        if slots := [chunk.slot for chunk in in_batch_order(chunks) if chunk.outputs]:
            hidden = [self._hidden_before(slot, lengths[slot] - 1) for slot in slots]
            self.lengths = list(self._target.lengths)  # All guesses have the same position.
            logits = self.decode([Chunk(c.slot, c.tokens[-1:]) for c in chunks], np.array(hidden))
        self.lengths = lengths
        return logits

    def _truncate(self, slot: int, keep: int) -> int:
        self.lengths[slot] = min(self.lengths[slot], keep)
        return self.lengths[slot]

    def _save_cache(self, slot: int, suffix: bytes) -> memoryview:
        return memoryview(suffix)

    def _load_cache(self, slot: int, state: memoryview) -> None:
        self.lengths[slot] = self._target.lengths[slot]
