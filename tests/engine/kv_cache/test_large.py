"""KV caches that fill the slots' shared memory, or that take long to copy."""

import random
import threading
import time
from types import SimpleNamespace

import pytest

from sessions.backends.capacity import Capacity
from sessions.engine.base import CacheOwner, Prefix
from sessions.engine.kv_cache import costs, file_format, slots
from tests.support.engine import cold, computed, result, settle, submit, text, together
from tests.support.scripted import ScriptedBackend
from tests.support.server import eventually

pytestmark = pytest.mark.usefixtures("quick_idle")

SHARED = Capacity(256, 1024, 1024, is_shared=True)


def test_one_request_takes_all_the_memory_and_the_others_come_back_from_ram(start):
    engine = start(ScriptedBackend(capacity=SHARED), kv_cache_disk=0)
    assert [computed(engine, text(name), name) for name in "abc"] == [300] * 3
    assert computed(engine, text("long", 1023)) == 1023
    assert [computed(engine, text(name) + b"?", name) for name in "abc"] == [1] * 3


def test_replies_that_outgrow_the_memory_are_paused_and_compute_nothing_twice(start):
    engine = start(backend := ScriptedBackend(capacity=SHARED))
    prompts = [text(name, 10) for name in "abc"]
    submissions = (lambda p=p: submit(engine, p, max_length=600) for p in prompts)
    for prompt, stream in zip(prompts, together(backend, *submissions), strict=True):
        assert result(stream).text == cold(prompt, 600)
    assert max(len(chunks) for chunks, _ in backend.steps) == 3
    assert backend.computed <= 3 * 610 and not backend.overflows


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_stays_within_the_memory_and_gets_its_own_text(start, seed):
    chance = random.Random(seed)
    backend = ScriptedBackend(capacity=SHARED, can_rewind=seed % 2 == 0)
    engine = start(
        backend,
        time_slice=0.002 * (seed % 3),
        kv_cache_ram=chance.choice([0, 1, 100]),
        speculative_decoding=True,
    )
    for _ in range(3):
        jobs = []
        for name in chance.choices("abcde", k=8):
            prompt, length = text(name, chance.choice([20, 300, 900])), chance.choice([2, 100])
            owner = CacheOwner(chance.choice("xy"), name)
            engine.prefetch(owner, lambda name=name: [Prefix(list(text(name, 700)), "")])
            jobs.append((prompt, length, submit(engine, prompt, source=owner, max_length=length)))
        for prompt, length, stream in jobs:
            assert result(stream).text == cold(prompt, length)
        engine.prefetch(owner, lambda: [Prefix(list(text("a", 800)), "")])
        settle(engine)
    assert not (backend.overflows or backend.wrong_checkpoints)


@pytest.mark.parametrize("by_prefetch", [False, True])
def test_others_go_on_while_a_file_is_read(start, monkeypatch, by_prefetch):
    first = start(ScriptedBackend())
    computed(first, text("a"), "a")
    first.close()
    is_reading, may_end, read = threading.Event(), threading.Event(), file_format.read_data
    reads = []

    def slow_read(*arguments):
        reads.append(threading.current_thread().name)
        is_reading.set()
        assert may_end.wait(60)
        return read(*arguments)

    monkeypatch.setattr(file_format, "read_data", slow_read)
    engine, owner = start(ScriptedBackend()), CacheOwner("", "a")
    if by_prefetch:
        engine.prefetch(owner, lambda: [Prefix(list(text("a")), "")])
        assert is_reading.wait(60)
    restored = submit(engine, text("a") + b"?", source=owner)
    assert is_reading.wait(60) and result(submit(engine, b"other")).text == cold(b"other")
    may_end.set()
    end = result(restored)
    assert (end.cached_tokens, end.tier, end.text) == (300, "disk", cold(text("a") + b"?"))
    assert {name[:15] for name in reads} == {"kv-cache-reader"}


def test_a_large_save_waits_for_the_running_replies(start, monkeypatch, tmp_path):
    monkeypatch.setattr(slots, "_STALLING_BYTES", 100_000)
    engine = start(backend := ScriptedBackend())
    backend.before_step = lambda chunks: time.sleep(0.001)
    saved_at, save = [], backend.save
    backend.save = lambda slot: saved_at.append(len(backend.steps)) or save(slot)
    running = submit(engine, b"?", max_length=200)
    result(submit(engine, text("a"), source=CacheOwner("", "a"), max_length=1))
    result(running)
    eventually(lambda: list(tmp_path.glob("state/*.state")))
    assert saved_at == [len(backend.steps)]


@pytest.mark.parametrize("slow, expected", [("load", 301), ("forward", 1)])
def test_a_restore_that_was_slower_than_a_prefill_is_not_repeated(
    start, monkeypatch, slow, expected
):
    monkeypatch.setattr(costs, "LARGE_BYTES", 1)
    backend, now = ScriptedBackend(slots=1), [0]
    monkeypatch.setattr(costs, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    for name in ("forward", "load", "save"):

        def timed(*arguments, name=name, call=getattr(backend, name)):  # noqa: B008
            now[0] += 100 if name == slow else 1
            return call(*arguments)

        setattr(backend, name, timed)
    engine = start(backend, kv_cache_disk=0)
    assert [computed(engine, text(name), name) for name in "abc"] == [300] * 3
    assert computed(engine, text("a") + b"?", "a") == 1
    assert computed(engine, text("b") + b"?", "b") == expected
