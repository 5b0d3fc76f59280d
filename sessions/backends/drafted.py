"""A model together with the draft model or MTP head that guesses its tokens.

The pair is one `Backend`, so the draft's KV cache is rewound, saved, loaded and erased with the
target's. The draft computes only when it is asked to, so it may lag behind the target.
"""

import math
import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import NamedTuple, Protocol

import numpy as np

from sessions.backends.base import BASE_MODEL, Backend, Chunk, Logits
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from sessions.hashing import digest
from sessions.tokenizer import Tokenizer

DRAFT_BATCH = 128
"""The most tokens in a draft's forward pass. That keeps its compute buffer small."""

_MAX_DIFFERING_SHARE = 0.01  # The sizes of one family differ in special tokens and in padding.
_FOOTER = struct.Struct("<QQQ")  # The size of the draft's part, its length, and a count of tokens.


class DraftModel(Protocol):
    """The part of `Backend` that drafting needs."""

    sliding_window: int

    def forward(self, chunks: Sequence[Chunk]) -> list[Logits]: ...
    def rewind(self, slot: int, keep: int) -> int: ...
    def rewind_limit(self, slot: int) -> int: ...
    def checkpoint(self, slot: int) -> memoryview: ...
    def restore(self, slot: int, length: int, checkpoint: memoryview) -> None: ...
    def save(self, slot: int) -> memoryview: ...
    def load(self, slot: int, state: memoryview) -> None: ...
    def fingerprint(self) -> str: ...
    def close(self) -> None: ...


class _Checkpoint(NamedTuple):
    length: int
    state: memoryview


@dataclass
class _Slot:
    tokens: list[int] = field(default_factory=list)
    """Those of the target."""
    computed: int = 0
    """How many of `tokens` the draft holds."""
    ahead: list[int] = field(default_factory=list)
    """What the draft holds after `tokens`, between `guess` and the target's next pass."""
    checkpoint: _Checkpoint | None = None
    """Of a draft that cannot rewind: where it goes back to after wrong guesses."""


class DraftedBackend:
    """The target's `Backend`, with methods that run the draft."""

    def __init__(
        self, target: Backend, draft: DraftModel, vocabulary: int, max_lag: float = math.inf
    ) -> None:
        """`vocabulary` is the draft's size. With a `max_lag`, it catches up by itself."""
        self._target, self._draft = target, draft
        self._vocabulary, self._max_lag = vocabulary, max_lag
        self.kind, self.tokenizer, self.adapters = target.kind, target.tokenizer, target.adapters
        self.slots, self.capacity = target.slots, target.capacity
        self.batch_size, self.rollback = target.batch_size, target.rollback
        self.sliding_window = target.sliding_window
        self.usage, self.vision = target.usage, target.vision
        self._slots = [_Slot() for _ in range(target.slots)]
        draft.forward([Chunk(0, [0, 0], outputs=0)])
        self._needs_checkpoints = bool(draft.sliding_window or draft.rewind_limit(0))
        draft.rewind(0, 0)

    def lag(self, slot: int) -> int:
        """How many of the target's tokens the draft has yet to compute."""
        return len(self._slots[slot].tokens) - self._slots[slot].computed

    def catch_up(self, slot: int, max_tokens: float = math.inf) -> None:
        record = self._slots[slot]
        end = int(min(len(record.tokens), record.computed + max_tokens))
        while record.computed < end:
            tokens = record.tokens[record.computed : min(record.computed + DRAFT_BATCH, end)]
            self._run_draft([Chunk(slot, tokens, outputs=0)])
            record.computed += len(tokens)

    def guess(self, tokens: dict[int, int]) -> list[Logits]:
        """Append a token to the draft in each of these slots, and return a row of logits for each.

        A slot's first token must be the one that the target computes next.
        """
        if sum(self.lag(slot) + 1 for slot in tokens) > DRAFT_BATCH:
            for slot in tokens:
                self.catch_up(slot)
        chunks = []
        for slot, token in tokens.items():
            record = self._slots[slot]
            if self._needs_checkpoints:
                self._draft_checkpoint(slot)
            chunks.append(Chunk(slot, [*record.tokens[record.computed :], token]))
            record.computed = len(record.tokens)
            record.ahead.append(token)
        return [logits[0, : len(self.tokenizer)] for logits in self._run_draft(chunks)]

    def forward(self, chunks: Sequence[Chunk], adapter: str = BASE_MODEL) -> list[Logits]:
        for chunk in chunks:
            if self.lag(chunk.slot) >= self._max_lag:
                self.catch_up(chunk.slot)
        logits = self._target.forward(chunks, adapter)
        for chunk in chunks:
            record = self._slots[chunk.slot]
            record.tokens += chunk.tokens
            if record.ahead:
                pairs = enumerate(zip_longest([*record.ahead, -1], chunk.tokens))
                confirmed = next(at for at, (guessed, token) in pairs if guessed != token)
                self._truncate_draft(chunk.slot, record.computed + confirmed)
        return logits

    def rewind(self, slot: int, keep: int) -> int:
        kept = self._target.rewind(slot, keep)
        self._follow_target(slot, kept)
        return kept

    def rewind_limit(self, slot: int) -> int:
        return self._target.rewind_limit(slot)

    def checkpoint(self, slot: int) -> memoryview:
        state = self._target.checkpoint(slot)
        if not self._needs_checkpoints:
            return state
        length, own = self._draft_checkpoint(slot)
        return memoryview(b"".join([state, own, _FOOTER.pack(own.nbytes, length, 0)]))

    def restore(self, slot: int, length: int, checkpoint: memoryview) -> None:
        record = self._slots[slot]
        if self._needs_checkpoints:
            checkpoint, own, computed, _ = _split(checkpoint)
            if computed <= record.computed:
                record.checkpoint = _Checkpoint(computed, own)
        self._target.restore(slot, length, checkpoint)
        self._follow_target(slot, length)

    def save(self, slot: int, suffix: bytes = b"") -> memoryview:
        if self._max_lag < math.inf:
            self.catch_up(slot)
        record = self._slots[slot]
        own = self._draft.save(slot) if record.computed else memoryview(b"")
        footer = _FOOTER.pack(own.nbytes, record.computed, len(record.tokens))
        return self._target.save(slot, b"".join([own, array("I", record.tokens), footer, suffix]))

    def load(self, slot: int, state: memoryview) -> None:
        self.rewind(slot, 0)
        targets, own, computed, tokens = _split(state)
        self._target.load(slot, targets)
        if computed:
            self._draft.load(slot, own)
        self._slots[slot] = _Slot(tokens, computed)

    def fingerprint(self, adapter: str = BASE_MODEL) -> str:
        return digest(self._target.fingerprint(adapter), self._draft.fingerprint())

    def close(self) -> None:
        self._draft.close()
        self._target.close()

    def _draft_checkpoint(self, slot: int) -> _Checkpoint:
        """The draft's checkpoint at the target's end."""
        record = self._slots[slot]
        if not (record.checkpoint and record.checkpoint.length == len(record.tokens)):
            self.catch_up(slot)
            record.checkpoint = _Checkpoint(record.computed, self._draft.checkpoint(slot))
        return record.checkpoint

    def _run_draft(self, chunks: list[Chunk]) -> list[Logits]:
        """A failure empties the draft's slots, and leaves the target's as they are.

        Token 0 stands in for what the draft does not know, such as a picture's cells.
        """
        size = self._vocabulary
        known = [replace(c, tokens=[t if t < size else 0 for t in c.tokens]) for c in chunks]
        try:
            return self._draft.forward(known)
        except Exception:
            for chunk in chunks:
                self._truncate_draft(chunk.slot, 0)
            raise

    def _follow_target(self, slot: int, length: int) -> None:
        record = self._slots[slot]
        del record.tokens[length:]
        self._truncate_draft(slot, min(record.computed, length))

    def _truncate_draft(self, slot: int, keep: int) -> None:
        record = self._slots[slot]
        record.ahead = []
        if record.checkpoint and record.checkpoint.length > keep:
            record.checkpoint = None
        if record.checkpoint and keep < self._draft.rewind_limit(slot):
            self._draft.restore(slot, *record.checkpoint)
            record.computed = record.checkpoint.length
        else:
            record.computed = self._draft.rewind(slot, keep)


def _split(data: memoryview) -> tuple[memoryview, memoryview, int, list[int]]:
    """The target's part, the draft's part, the draft's length, and the tokens."""
    tokens_end = data.nbytes - _FOOTER.size
    size, computed, count = _FOOTER.unpack(data[tokens_end:]) if tokens_end > 0 else (0, 0, 0)
    own_end = tokens_end - 4 * count
    if own_end - size < 0:
        raise ValueError("the saved KV cache has no part for the draft model")
    tokens = np.frombuffer(data[own_end:tokens_end], np.uint32).tolist()
    return data[: own_end - size], data[own_end - size : own_end], computed, tokens


def draft_settings(settings: ModelSettings, context: int) -> ModelSettings:
    """The settings of `--draft-model`, for a target whose requests have `context` tokens."""
    shared = (
        *("device", "slots", "cache_dir", "threads", "batch_threads", "flash_attention"),
        *("cpu_kernels", "mmap", "mlock", "kv_offload", "remote"),
    )
    return ModelSettings(
        model=settings.draft_model,
        length=context,
        batch_size=DRAFT_BATCH,
        gpu_layers=0 if settings.gpu_layers == 0 else -1,
        speculative_decoding=False,
        mmproj="none",
        **{name: getattr(settings, name) for name in shared},
    )


def check_vocabulary(target: Tokenizer, draft: Tokenizer, name: str) -> None:
    pairs = enumerate(zip_longest(target.pieces, draft.pieces))
    differing = [token for token, (ours, theirs) in pairs if ours != theirs]
    if len(differing) > _MAX_DIFFERING_SHARE * len(target):
        raise StartError(
            f"The draft model {name} has another vocabulary than the model: {len(differing):,} "
            f"tokens differ, from id {differing[0]} on. Give --draft-model a smaller model of the "
            "same family."
        )
