"""A back end whose logits a test decides, for exact token sequences and faults."""

import re
import threading

import numpy as np

from sessions.backends.base import BASE_MODEL
from sessions.backends.capacity import Capacity
from sessions.backends.drafted import DraftedBackend
from sessions.backends.footprint import Usage
from sessions.hashing import digest
from sessions.pictures.tiles import is_text
from sessions.tokenizer import AddedToken, Tokenizer

CONTROL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
BOS, EOS, IM_START, IM_END = range(256, 260)


class ByteTokenizer(Tokenizer):
    """A token for each byte, then the control tokens, then `words`."""

    def __init__(self, words=(), *, chat_template=None, wants_bos=False):
        pieces = [bytes([byte]) for byte in range(256)]
        pieces += [text.encode() for text in (*CONTROL, *words)]
        self.ids = {piece: token for token, piece in enumerate(pieces)}
        longest_first = sorted((re.escape(word.encode()) for word in words), key=len, reverse=True)
        self._piece = re.compile(b"|".join([*longest_first, b"."]), re.S)
        super().__init__(
            pieces=pieces,
            added=[AddedToken(256 + n, text, control=True) for n, text in enumerate(CONTROL)],
            end_tokens=[EOS],
            bos=BOS,
            eos=EOS,
            wants_bos=wants_bos,
            chat_template=chat_template,
            trained_context=4096,
        )

    def _tokenize(self, text, place):
        return [self.ids[piece] for piece in self._piece.findall(text.encode())]


def reciting(script):
    """A model that goes on with `script` from wherever the tokens end in its start, then ends."""
    script = [*script, EOS]

    def model(tokens, adapter):
        said = next(
            n for n in range(len(script) - 1, -1, -1) if tokens[len(tokens) - n :] == script[:n]
        )
        return script[said]

    return model


def hashing(tokens, adapter):
    """A model whose every letter depends on all that is in its slot, and on the adapter."""
    return ord("a") + int(digest(tokens, adapter), 16) % 26


def _checkpoint_of(cells):
    return digest(cells).encode().ljust(10_000)


class ScriptedBackend:
    """`model(tokens, adapter)` gives the next token, or logits as {token: logit}, or raises."""

    kind = "scripted"
    usage = Usage()
    is_closed = False
    vision = None

    def __init__(
        self,
        model=hashing,
        tokenizer=None,
        *,
        slots=4,
        context=4096,
        batch_size=512,
        adapters=(),
        can_rewind=True,
        sliding_window=0,
        rollback=0,
        capacity=None,
    ):
        self.model, self.tokenizer = model, tokenizer or ByteTokenizer()
        self.slots, self.batch_size = slots, batch_size
        self.capacity = capacity or Capacity.separate(context, slots)
        self.adapters = frozenset(adapters)
        self.steps = []
        self.loads = self.overflows = 0
        self.wrong_checkpoints = 0
        """A real back end could not notice these, and would compute wrong logits."""
        self.threads = set()
        self.can_rewind = can_rewind
        self.sliding_window = sliding_window
        self.rollback = rollback
        self._rollbacks = {}
        self.weights = "the same in every run"
        self.before_step = lambda chunks: None
        self._cells = [[] for _ in range(slots)]
        self._oldest = [0] * slots
        """The first position that each slot's sliding window still holds."""

    @property
    def computed(self):
        return sum(len(chunk.tokens) for step, _ in self.steps for chunk in step)

    def forward(self, chunks, adapter=BASE_MODEL):
        assert 0 < sum(len(chunk.tokens) for chunk in chunks) <= self.batch_size
        assert len({chunk.slot for chunk in chunks}) == len(chunks)
        self.threads.add(threading.current_thread())
        self.before_step(chunks)
        self.steps.append((list(chunks), adapter))
        [length, *others] = {len(chunk.tokens) for chunk in chunks}
        has_snapshots = not others and length <= self.rollback + 1
        self._rollbacks = {chunk.slot: length - 1 for chunk in chunks if has_snapshots}
        return [self._extend(chunk, adapter) for chunk in chunks]

    def rewind(self, slot, keep):
        cells = self._cells[slot]
        if keep < len(cells):
            del cells[keep if keep >= self.rewind_limit(slot) else 0 :]
            self._rollbacks.pop(slot, None)
        if not cells:
            self._oldest[slot] = 0
        return len(cells)

    def rewind_limit(self, slot):
        if not self.can_rewind:
            return len(self._cells[slot]) - self._rollbacks.get(slot, 0)
        return self._oldest[slot] + self.sliding_window - 1 if self._oldest[slot] else 0

    def checkpoint(self, slot):
        """Ten kilobytes, which depend on all of the slot's tokens."""
        return memoryview(_checkpoint_of(self._cells[slot]))

    def restore(self, slot, length, checkpoint):
        cells = self._cells[slot]
        if length > len(cells) or checkpoint != _checkpoint_of(cells[:length]):
            self.wrong_checkpoints += 1
            raise ValueError("a checkpoint of other tokens")
        del cells[length:]
        self._rollbacks = {}
        self._slide(slot)

    def save(self, slot, suffix=b""):
        """A kilobyte for each token."""
        cells = np.array([-1, *self._cells[slot]], np.int32)
        return memoryview(cells.repeat(250).tobytes() + suffix)

    def load(self, slot, state):
        self.loads += 1
        self._rollbacks = {}
        self._cells[slot] = []
        marker, *cells = np.frombuffer(state, np.int32)[::250].tolist()
        if marker != -1:
            raise ValueError("not a KV cache")
        self._cells[slot] = cells
        self._check_capacity(slot)
        self._slide(slot)

    def fingerprint(self, adapter=BASE_MODEL):
        return digest(self.weights, adapter)

    def close(self):
        self.is_closed = True

    def _check_capacity(self, slot):
        fits = sum(map(len, self._cells)) <= self.capacity.total
        self.overflows += not (fits and len(self._cells[slot]) <= self.capacity.context)
        assert not self.overflows

    def _slide(self, slot):
        if self.sliding_window:
            self._oldest[slot] = max(len(self._cells[slot]) - self.sliding_window, 0)

    def _extend(self, chunk, adapter):
        seen = chunk.encoding.rows.ravel().tolist() if chunk.encoding else []
        assert seen == [token for token in chunk.tokens if not is_text(token)], "a cut tile"
        self._slide(chunk.slot)
        cells = self._cells[chunk.slot]
        mark = (1 + sorted(self.adapters).index(adapter)) << 20 if adapter else 0
        assert not cells or cells[-1] >> 20 == mark >> 20, "a KV cache from another adapter"
        cells += [mark | token for token in chunk.tokens]
        self._check_capacity(chunk.slot)
        logits = np.full((chunk.outputs, len(self.tokenizer)), -100, np.float32)
        for row, end in zip(logits, range(len(cells) - chunk.outputs, len(cells)), strict=True):
            scores = self.model([cell & 0xFFFFF for cell in cells[: end + 1]], adapter)
            for token, logit in (scores if isinstance(scores, dict) else {scores: 100}).items():
                row[token] = logit
        return logits


def with_draft(target, draft):
    """The two as one back end, which has the target's record of steps."""
    pair = DraftedBackend(target, draft, len(draft.tokenizer))
    pair.steps = target.steps
    draft.steps.clear()
    return pair
