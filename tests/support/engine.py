"""Driving an engine on a scripted back end."""

import math
import threading

from sessions.engine.base import CacheOwner, Delta, Finished, Request
from sessions.engine.cancellation import Cancellation
from sessions.sampling_params import SamplingParams
from tests.support.scripted import hashing
from tests.support.server import eventually

NOBODY = CacheOwner()


def submit(engine, prompt=b"?", cancellation=None, source=NOBODY, **fields):
    params = SamplingParams(**{"temperature": 0, "stream": True, "max_length": 20} | fields)
    return engine.submit(Request(list(prompt), params, source, cancellation or Cancellation()))


def result(stream):
    *before, finished = stream
    assert isinstance(finished, Finished)
    assert "".join(event.text for event in before if isinstance(event, Delta)) == finished.text
    return finished


def settle(engine):
    """Wait until it has read ahead, saved and written all that it is going to."""
    slots = engine._slots
    engine.forget(CacheOwner("nobody", "nothing"))  # A reply ends a moment before its slot is free.
    eventually(lambda: not engine._ahead and all(s.save_at == math.inf for s in slots.free))
    engine.forget(CacheOwner("nobody", "nothing"))  # Returns once the engine's thread is free.
    slots._states._files.wait()


def cold(prompt, length=20, adapter=""):
    """What the hashing model says with no engine, slot or batch involved."""
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(hashing(tokens, adapter))
    return bytes(tokens[len(prompt) :]).decode()


def together(backend, *submissions):
    """Hold the engine until all are queued, so that the test decides what meets in a step."""
    queued = threading.Event()
    backend.before_step = lambda chunks: queued.wait()
    streams = [submission() for submission in submissions]
    queued.set()
    return streams
