"""Driving a scheduler with no thread, forward pass or model."""

import numpy as np

from sessions.config.settings import EngineSettings
from sessions.engine.base import EventStream, ModelInfo, Request
from sessions.engine.cancellation import Cancellation
from sessions.engine.kv_cache.slots import Slots
from sessions.engine.kv_cache.tiers import CacheTiers
from sessions.engine.scheduler import Scheduler
from sessions.engine.sequence import Sequence
from sessions.engine.warm_up import CacheShape
from sessions.params.sampling import SamplingParams
from tests.support.engine import NOBODY
from tests.support.scripted import ByteTokenizer, ScriptedBackend

MODEL = ModelInfo(kind="none", tokenizer=ByteTokenizer(), context=4096, adapters=frozenset("ab"))


class Harness:
    """Plays the engine's part. Sequences have short names, and always sample "x"."""

    def __init__(
        self,
        slots=2,
        batch_size=512,
        prefill_chunk=64,
        time_slice=0,
        paused_bytes=10**9,
        capacity=None,
    ):
        tiers = CacheTiers(EngineSettings(kv_cache_ram=0), None, CacheShape())
        pool = Slots(ScriptedBackend(model=None, slots=slots, capacity=capacity), tiers)
        self.scheduler = Scheduler(
            pool,
            batch_size,
            prefill_chunk,
            time_slice=time_slice,
            paused_bytes=paused_bytes,
        )
        self.names, self.streams = {}, {}
        self.steps = 0

    def add(
        self,
        name,
        length=1,
        continuation=False,
        cancellation=None,
        ended=None,
        owner=NOBODY,
        **fields,
    ):
        """The followers of "a" are named "a1", "a2" and so on."""
        params = SamplingParams(**{"temperature": 0, "max_length": 1000} | fields)
        request = Request(
            [ord(name[0])] * length,
            params,
            owner,
            cancellation=cancellation or Cancellation(),
            is_continuation=continuation,
            reply_ended=ended,
        )
        self.streams[name] = stream = EventStream(params.n)
        leader = None
        for index in range(params.n):
            sequence = Sequence(request, MODEL, stream, leader, index)
            leader = leader or sequence
            self.names[sequence] = f"{name}{index or ''}"
            self.scheduler.add(sequence)

    def step(self):
        """The next batch, as the number of tokens for each name."""
        batch = self.scheduler.schedule()
        self.steps += 1
        for sequence, chunk in batch.items():
            slot = self.scheduler.running[sequence]
            slot.tokens += chunk.tokens
            if chunk.outputs:
                logits = np.zeros((1, len(MODEL.tokenizer)), np.float32)
                logits[0, ord("x")] = 100
                sequence.advance(logits, draft=())
                del slot.tokens[len(sequence.tokens) - 1 :]
        self.scheduler.release_finished()
        return {self.names[sequence]: len(chunk.tokens) for sequence, chunk in batch.items()}

    def order(self):
        """The names in each batch, until no work is left."""
        return [" ".join(batch) for batch in iter(self.step, {})]
