"""Driving an engine on a scripted back end."""

import threading

from sessions.engine.base import CacheOwner, Delta, Finished, Request
from sessions.engine.cancellation import Cancellation
from sessions.sampling_params import DEFAULT_PARAMS
from tests.support.scripted import hashing

NOBODY = CacheOwner()


def submit(engine, prompt=b"?", cancellation=None, source=NOBODY, continuation=False, **fields):
    params = DEFAULT_PARAMS.replace(**{"temperature": 0, "stream": True, "max_length": 20} | fields)
    cancellation = cancellation or Cancellation()
    return engine.submit(
        Request(list(prompt), params, source, cancellation, is_continuation=continuation)
    )


def result(stream):
    *before, finished = stream
    assert isinstance(finished, Finished)
    assert "".join(event.text for event in before if isinstance(event, Delta)) == finished.text
    return finished


def settle(engine):
    """Wait until the engine has finished its requests, prefetches and KV cache writes."""
    assert engine.wait_until_idle(60)


def cold(prompt, length=20, adapter=""):
    """What the hashing model says with no engine, slot or batch involved."""
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(hashing(tokens, adapter))
    return bytes(tokens[len(prompt) :]).decode()


def together(backend, *submissions):
    """Hold the engine until all are queued, so that the test decides what shares a batch."""
    queued = threading.Event()
    backend.before_step = lambda chunks: queued.wait()
    streams = [submission() for submission in submissions]
    queued.set()
    return streams
