"""A llama.cpp context: forward passes over its slots, and their KV caches."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from sessions.backends.base import Chunk, Encoding, Logits
from sessions.backends.llama_cpp import library
from sessions.backends.llama_cpp.kernels.loading import Kernels
from sessions.backends.llama_cpp.positions import Positions

Rows = NDArray[np.float32]
"""A hidden state for each token."""

_WHOLE_STATE = 0  # No llama_state_seq_flags.


class Placement(NamedTuple):
    """How a tile is computed."""

    positions: NDArray[np.int32]
    """A row for each of RoPE's axes and a column for each cell, for a tile at position 0."""
    slopes: NDArray[np.int32]
    """What each later start adds to them."""
    advance: int
    is_causal: bool


class Context:
    """Each slot is one llama.cpp sequence. The methods are those of `Backend`."""

    def __init__(self, handle: Any, kernels: Kernels) -> None:
        """The caller frees `handle`."""
        self.handle, self.kernels = handle, kernels
        model: Any = llama.llama_get_model(handle)
        self.slots: int = llama.llama_n_seq_max(handle)
        self.batch_size: int = llama.llama_n_batch(handle)
        self.sliding_window: int = llama.llama_model_n_swa(model)
        self.rollback: int = llama.llama_n_rs_seq(handle)
        self.lengths = [0] * self.slots
        self.positions = [Positions() for _ in range(self.slots)]
        self._vocabulary: int = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._memory: Any = llama.llama_get_memory(handle)
        self._rollbacks: dict[int, int] = {}
        """How many tokens of the last batch each slot can still take back."""
        self._slot_ids = np.arange(self.slots, dtype=np.int32)
        self._slot_addresses = [self._slot_ids[n:].ctypes.data for n in range(self.slots)]
        self._ones = np.ones(self.batch_size, np.int32)

    def decode(self, chunks: Sequence[Chunk], hidden: Rows | None = None) -> list[Logits]:
        """`hidden` is an MTP head's further input, in the order of `in_batch_order`."""
        if sum(len(chunk.tokens) for chunk in chunks) > self.batch_size:
            raise ValueError(f"a batch holds at most {self.batch_size} tokens")
        tokens: list[int] = []
        positions: list[int] = []
        slot_addresses: list[int] = []
        wants_logits = b""
        first_row = {}
        for chunk in in_batch_order(chunks):
            count, start = len(chunk.tokens), self._next_position(chunk.slot)
            first_row[chunk.slot] = wants_logits.count(1)
            tokens += chunk.tokens
            positions += range(start, start + count)
            slot_addresses += [self._slot_addresses[chunk.slot]] * count
            wants_logits += bytes(count - chunk.outputs) + b"\1" * chunk.outputs
            self.lengths[chunk.slot] += count
        arrays = {
            "token": np.array(tokens, np.int32),
            "embd": hidden,
            "pos": np.array(positions, np.int32),
            "n_seq_id": self._ones,
            "seq_id": np.array(slot_addresses, np.uintp),
            "logits": np.frombuffer(wants_logits, np.int8),
        }
        self._rollbacks = {}
        self._run(len(tokens), arrays)
        # Chunks of several lengths are computed in parts, and a later part may move the
        # recurrent state of an earlier one away from its snapshots.
        [length, *others] = {len(chunk.tokens) for chunk in chunks}
        if not others and length <= self.rollback + 1:
            self._rollbacks = {chunk.slot: length - 1 for chunk in chunks}
        logits = self._logits_view(wants_logits.count(1))
        return [logits[first_row[c.slot] : first_row[c.slot] + c.outputs] for c in chunks]

    def decode_tile(self, slot: int, encoding: Encoding) -> Iterator[int]:
        """Yields the number of cells after each forward pass. The caller must exhaust this."""
        rows, placement = encoding
        assert isinstance(placement, Placement)
        start = self._next_position(slot)
        positions = placement.positions + start * placement.slopes
        self._rollbacks = {}
        if not placement.is_causal:
            llama.llama_set_causal_attn(self.handle, False)
        try:
            for first in range(0, len(rows), self.batch_size):
                part = slice(first, first + self.batch_size)
                count = len(rows[part])
                self.lengths[slot] += count
                arrays = {
                    "embd": rows[part],
                    "pos": np.ascontiguousarray(positions[:, part], np.int32),
                    "n_seq_id": self._ones,
                    "seq_id": np.full(count, self._slot_addresses[slot], np.uintp),
                    "logits": np.zeros(count, np.int8),
                }
                self._run(count, arrays)
                yield count
        finally:
            if not placement.is_causal:
                llama.llama_set_causal_attn(self.handle, True)
        self.positions[slot].add_tile(self.lengths[slot], start + placement.advance)

    def rewind(self, slot: int, keep: int) -> int:
        if 0 < self.lengths[slot] <= keep:
            return self.lengths[slot]
        can_truncate = 0 < keep < self.lengths[slot] and keep >= self.rewind_limit(slot)
        position = self.positions[slot].at(keep)
        if not (can_truncate and llama.llama_memory_seq_rm(self._memory, slot, position, -1)):
            llama.llama_memory_seq_rm(self._memory, slot, -1, -1)
            keep = 0
        self.lengths[slot] = keep
        self.positions[slot].truncate(keep)
        self._rollbacks.pop(slot, None)
        return keep

    def rewind_limit(self, slot: int) -> int:
        # This is the oldest position that all layers hold. For recurrent state, it is the newest.
        oldest = llama.llama_memory_seq_pos_min(self._memory, slot)
        if oldest <= 0:
            return 0
        if self.rollback or not self.sliding_window:
            return self.lengths[slot] - self._rollbacks.get(slot, 0)
        lag = self.lengths[slot] - self._next_position(slot)
        return min(oldest + lag + self.sliding_window - 1, self.lengths[slot])

    def checkpoint(self, slot: int) -> memoryview:
        return self._get_state(slot, llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)

    def restore(self, slot: int, length: int, checkpoint: memoryview) -> None:
        self._set_state(slot, checkpoint, llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)
        # Only the full-attention layers still have later tokens to remove.
        positions = self.positions[slot]
        is_truncated = llama.llama_memory_seq_rm(self._memory, slot, positions.at(length), -1)
        is_at_end = llama.llama_memory_seq_pos_max(self._memory, slot) + 1 == positions.at(length)
        if not (is_truncated and (is_at_end or positions.ends_in_tile(length))):
            raise ValueError("the checkpoint is for another position")
        self.lengths[slot] = length
        positions.truncate(length)

    def save(self, slot: int, suffix: bytes = b"") -> memoryview:
        return self._get_state(slot, _WHOLE_STATE, suffix)

    def load(self, slot: int, state: memoryview) -> None:
        self.rewind(slot, 0)
        self._set_state(slot, state, _WHOLE_STATE)
        self.lengths[slot] = llama.llama_memory_seq_pos_max(self._memory, slot) + 1

    def _next_position(self, slot: int) -> int:
        return self.positions[slot].at(self.lengths[slot])

    def _run(self, count: int, arrays: Mapping[str, np.ndarray | None]) -> None:
        """`arrays` are the fields of a `llama_batch`."""
        batch = llama.llama_batch(count)
        for name, array in arrays.items():
            if array is not None:
                setattr(batch, name, ctypes.cast(array.ctypes.data, type(getattr(batch, name))))
        with self.kernels.in_use():
            status = llama.llama_decode(self.handle, batch)
        if status:
            raise RuntimeError(f"llama.cpp failed with status {status}: {library.failure_reason()}")

    def _logits_view(self, rows: int) -> Logits:
        if not rows:
            return np.empty((0, self._vocabulary), np.float32)
        return float_view(llama.llama_get_logits(self.handle), rows, self._vocabulary)

    def _get_state(self, slot: int, flags: Any, suffix: bytes = b"") -> memoryview:
        room = llama.llama_state_seq_get_size_ext(self.handle, slot, flags)
        state = np.empty(room + len(suffix), np.uint8)
        size = llama.llama_state_seq_get_data_ext(self.handle, _pointer(state), room, slot, flags)
        if not size:
            raise RuntimeError(f"llama.cpp could not save a slot: {library.failure_reason()}")
        state.data[size : size + len(suffix)] = suffix
        return state[: size + len(suffix)].data

    def _set_state(self, slot: int, state: memoryview, flags: Any) -> None:
        self._rollbacks = {}
        data = np.frombuffer(state, np.uint8)
        if not llama.llama_state_seq_set_data_ext(
            self.handle, _pointer(data), data.size, slot, flags
        ):
            self.rewind(slot, 0)
            raise ValueError(f"llama.cpp refused the saved KV cache: {library.failure_reason()}")


def in_batch_order(chunks: Sequence[Chunk]) -> list[Chunk]:
    """llama.cpp batches sequences together only if they come in ascending order."""
    return sorted(chunks, key=lambda chunk: chunk.slot)


def float_view(pointer: Any, rows: int, columns: int) -> NDArray[np.float32]:
    """One of llama.cpp's own buffers, which its next forward pass overwrites."""
    buffer: Any = (ctypes.c_float * (rows * columns)).from_address(
        ctypes.addressof(pointer.contents)
    )
    return np.ndarray((rows, columns), np.float32, buffer)


def _pointer(array: np.ndarray) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
