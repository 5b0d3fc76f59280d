"""Driving an engine on a scripted back end."""

import random
import threading

from sessions.engine.base import CacheOwner, Delta, Finished, Request
from sessions.engine.cancellation import Cancellation
from sessions.params.sampling import DEFAULT_PARAMS
from tests.support.scripted import hashing

NOBODY = CacheOwner()


def submit(
    engine,
    prompt=b"?",
    cancellation=None,
    source=NOBODY,
    continuation=False,
    checkpoints=(),
    **fields,
):
    params = DEFAULT_PARAMS.replace(**{"temperature": 0, "stream": True, "max_length": 20} | fields)
    cancellation = cancellation or Cancellation()
    return engine.submit(
        Request(
            list(prompt),
            params,
            source,
            cancellation,
            is_continuation=continuation,
            checkpoints=checkpoints,
        )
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


def text(name, length=300):
    return bytes(random.Random(name).choices(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ", k=length))


def computed(engine, prompt, name=None, owner="", **fields):
    """Answer, check the answer, and say how many tokens the back end had to compute for it."""
    backend = engine._backend
    backend.steps.clear()
    end = result(submit(engine, prompt, source=CacheOwner(owner, name), max_length=1, **fields))
    assert end.text == cold(prompt, 1, fields.get("lora", ""))
    assert backend.computed == len(prompt) - end.cached_tokens
    assert not backend.wrong_checkpoints
    return backend.computed
