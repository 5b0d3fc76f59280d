import threading

import pytest

from sessions.engine.base import CacheOwner
from sessions.errors import Busy
from tests.support.engine import cold, result, settle, submit
from tests.support.scripted import ScriptedBackend


def test_started_requests_finish_with_all_their_completions_and_the_rest_are_refused(start):
    engine = start(backend := ScriptedBackend(slots=1))
    in_step, stopped = threading.Event(), threading.Event()
    backend.before_step = lambda chunks: (in_step.set(), stopped.wait())
    running, waiting = submit(engine, b"A", n=3, stream=False), submit(engine, b"B")
    in_step.wait()
    engine.stop(grace_seconds=600)
    stopped.set()
    assert [end.text for end in running] == [cold(b"A")] * 3
    with pytest.raises(Busy):
        result(waiting)
    with pytest.raises(Busy):
        submit(engine)


def test_an_idle_engine_takes_continuations_until_it_is_closed_and_then_saves(start):
    engine = start(ScriptedBackend())
    engine.stop(grace_seconds=600)
    settle(engine)
    prompt, owner = b"a tool call's arguments", CacheOwner("", "a")
    assert result(submit(engine, prompt, source=owner, continuation=True)).text == cold(prompt)
    engine.close()
    with pytest.raises(Busy):
        submit(engine, continuation=True)
    assert result(submit(start(ScriptedBackend()), prompt)).cached_tokens == len(prompt) - 1


def test_an_idle_engine_ends_when_the_grace_period_does(start):
    engine = start(ScriptedBackend())
    engine.stop(grace_seconds=0.05)
    assert engine.wait(60) and engine.failure is None
