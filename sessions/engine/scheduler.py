"""What goes into the next step. It knows no model."""

from collections.abc import Mapping

from sessions.backends.base import BASE_MODEL, Chunk
from sessions.engine.kv_cache.slots import Slot
from sessions.engine.sequence import Sequence

STEPS_PER_ADAPTER = 16
"""A step holds one adapter, and a switch is not free, so adapters take turns of this length."""

LONGEST_DRAFTING_STEP = 16
"""Beyond this many tokens, one more in a step costs about what it can save."""

_LONGEST_SCORED_CHUNK = 32  # Each of its tokens gives a row of logits as long as the vocabulary.


class Scheduler:
    def __init__(self, batch_size: int, slots: int, chunk: int, *, drafting: bool) -> None:
        """`chunk` bounds the prompt tokens in a step that generating jobs wait for."""
        self._batch_size, self._slots, self._chunk = batch_size, slots, chunk
        self.drafting = drafting
        self._adapter = BASE_MODEL
        self._steps_left = 0

    def next_step(self, running: Mapping[Sequence, Slot]) -> dict[Sequence, Chunk]:
        """One token from each generating job, and a bounded part of the unread prompts."""
        if suspect := next((sequence for sequence in running if sequence.suspect), None):
            return {suspect: _chunk(suspect, running[suspect], self._batch_size)}
        unread = {
            sequence: len(sequence.tokens) - len(slot.tokens) for sequence, slot in running.items()
        }
        adapter = self._next_adapter(running)
        sequences = [sequence for sequence in running if sequence.adapter == adapter]
        step = {
            sequence: _chunk(sequence, running[sequence], 1)
            for sequence in sequences
            if unread[sequence] == 1
        }
        if len(step) == len(sequences):
            is_full = len(running) == self._slots > 1
            return self._with_drafts(step) if self.drafting and not is_full else step
        room = self._batch_size - len(step)
        if any(sequence.sampled for sequence in running):
            room = min(room, self._chunk)
        # The shortest goes first, so that a chat's next line does not wait behind a long prompt.
        for sequence in sorted(
            (sequence for sequence in sequences if sequence not in step), key=unread.__getitem__
        ):
            if room > 0:
                step[sequence] = _chunk(sequence, running[sequence], room)
                room -= len(step[sequence].tokens)
        return step

    def _with_drafts(self, step: dict[Sequence, Chunk]) -> dict[Sequence, Chunk]:
        each = min(LONGEST_DRAFTING_STEP, self._batch_size) // len(step) - 1
        for sequence, chunk in step.items():
            if each > 0 and sequence.sampled and (draft := sequence.draft(each)):
                step[sequence] = Chunk(chunk.slot, [*chunk.tokens, *draft], outputs=1 + len(draft))
        return step

    def _next_adapter(self, running: Mapping[Sequence, Slot]) -> str:
        wanted = sorted({sequence.adapter for sequence in running})
        if self._steps_left <= 0 or self._adapter not in wanted:
            self._adapter = next((name for name in wanted if name > self._adapter), wanted[0])
            self._steps_left = STEPS_PER_ADAPTER
        self._steps_left -= 1
        return self._adapter


def _chunk(sequence: Sequence, slot: Slot, most: int) -> Chunk:
    start = len(slot.tokens)
    end = min(start + most, len(sequence.tokens))
    if sequence.is_scoring:
        end = min(end, start + _LONGEST_SCORED_CHUNK, len(sequence.tokens) - 1)
        return Chunk(slot.index, sequence.tokens[start:end], outputs=end - start)
    # A step's size shows in the logits' last digits. A repeated prompt has only its last token
    # computed, so under a seed that token gets a step to itself the first time too.
    if sequence.request.params.seed != -1 and start + 1 < end == len(sequence.tokens):
        end -= 1
    return Chunk(slot.index, sequence.tokens[start:end], outputs=int(end == len(sequence.tokens)))
