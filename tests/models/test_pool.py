"""Which models are loaded when. The engines here only record their lives."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sessions.errors import Busy, ModelFailed
from sessions.models.pool import Recipe, Registry
from tests.support.server import eventually


class Lives:
    """A registry whose models are named by letters."""

    def __init__(self, max_loaded, **options):
        self.registry = Registry(max_loaded)
        self.events = []
        self.alive = set()
        self.most_alive = 0
        self.may_load = {name: threading.Event() for name in "abc"}
        self.entries = {name: self.registry.add(self.recipe(name, **options)) for name in "abc"}
        for event in self.may_load.values():
            event.set()

    def recipe(self, name, **options):
        lives = self

        class Engine:
            failure = None

            def __init__(self):
                lives.events.append(f"+{name}")
                assert lives.may_load[name].wait(60)
                if name in getattr(lives, "broken", ""):
                    raise ModelFailed("It is broken.")
                lives.alive.add(self)
                lives.most_alive = max(lives.most_alive, len(lives.alive))

            def stop(self, grace_seconds=0):
                pass

            def close(self, save_seconds=0):
                lives.events.append(f"-{name}")
                lives.alive.remove(self)

        return Recipe(name, Engine, **options)

    def lease(self, name):
        return self.registry.lease(self.entries[name])

    def hold(self, name):
        lease = self.lease(name)
        list(lease.wait())
        return lease

    def use(self, names):
        for name in names:
            with self.hold(name) as lease:
                assert lease.engine in self.alive


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr("sessions.models.eviction.MIN_GRACE_SECONDS", 0)
    monkeypatch.setattr("sessions.models.pool.HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr("sessions.backends.hardware.return_freed_memory", lambda: None)
    started = []

    def start(max_loaded, **options):
        started.append(Lives(max_loaded, **options))
        return started[-1]

    yield start
    for lives in started:
        lives.registry.close()
        assert not lives.alive


def test_the_least_recently_used_model_makes_room_before_the_next_loads(start):
    lives = start(2)
    lives.use("abac")
    assert lives.events == ["+a", "+b", "-b", "+c"]


def test_a_model_in_use_stays_and_an_idle_one_goes(start):
    lives = start(2)
    with lives.hold("a"):
        lives.use("bc")
    assert lives.events == ["+a", "+b", "-b", "+c"]


@pytest.mark.parametrize("limit, options", [(0, {}), (1, {"is_counted": False})])
def test_models_beyond_any_limit_all_stay(start, limit, options):
    lives = start(limit, **options)
    lives.use("abcabc")
    assert lives.events == ["+a", "+b", "+c"]


def test_a_slow_load_holds_up_no_other_model(start):
    lives = start(2)
    lives.may_load["a"].clear()
    with lives.lease("a") as first, lives.lease("a") as second:
        lives.use("bc")
        lives.may_load["a"].set()
        list(first.wait()), list(second.wait())
        assert first.engine is second.engine and lives.events.count("+a") == 1


def test_a_failed_load_fails_its_own_requests_and_is_tried_again(start):
    lives = start(1)
    lives.broken = "a"
    with pytest.raises(ModelFailed, match="broken"):
        lives.use("a")
    lives.use("b")
    lives.broken = ""
    lives.use("a")


def test_a_busy_model_keeps_serving_for_its_turn_and_then_gives_way(start, monkeypatch):
    monkeypatch.setattr("sessions.models.eviction.MIN_TURN_SECONDS", 600)
    lives = start(1)
    running = lives.hold("a")
    with lives.lease("b") as waiting:
        lives.use("aaa")
        monkeypatch.setattr("sessions.models.eviction.MIN_TURN_SECONDS", 0)
        lives.entries["a"].loaded_at -= 600
        with lives.lease("a") as late:
            assert not (late.decided.is_set() or waiting.decided.is_set())
            lives.registry.release(running)
            list(waiting.wait())
    assert lives.events == ["+a", "-a", "+b"]


def test_a_request_that_gives_up_evicts_nothing(start, monkeypatch):
    monkeypatch.setattr("sessions.models.eviction.MIN_TURN_SECONDS", 0)
    lives = start(1)
    with lives.hold("a"):
        lives.entries["a"].loaded_at -= 600
        with lives.lease("b"):
            held_back = lives.lease("a")
        with held_back:
            assert held_back.decided.is_set()
    assert lives.events == ["+a"]


def test_the_next_request_of_a_bot_finds_its_model_within_the_grace_period(start, monkeypatch):
    monkeypatch.setattr("sessions.models.eviction.MIN_GRACE_SECONDS", 2)
    lives = start(1)
    lives.use("a")
    with lives.lease("b"):
        lives.use("aaa")
    assert lives.events == ["+a"]


def test_an_idle_model_is_unloaded_but_not_one_in_use(start):
    lives = start(0, unload_after=0.01)
    with lives.hold("a"):
        lives.use("b")
        eventually(lambda: "-b" in lives.events)
        assert "-a" not in lives.events
    eventually(lambda: not lives.alive)


def test_new_settings_apply_once_the_running_request_has_ended(start):
    lives = start(0)
    with lives.hold("a") as running:
        lives.registry.replace(lives.entries["a"], lives.recipe("c"))
        later = lives.lease("a")
        assert running.engine in lives.alive and not later.decided.is_set()
    with later:
        list(later.wait())
    assert lives.events == ["+a", "-a", "+c"]


def test_an_engine_that_has_failed_is_replaced(start):
    lives = start(0)
    with lives.hold("a") as lease:
        lease.engine.failure = RuntimeError("the device is lost")
    lives.use("a")
    assert lives.events == ["+a", "-a", "+a"]


def test_a_stop_ends_the_wait_for_a_load_and_starts_no_other(start):
    lives = start(0)
    lives.may_load["a"].clear()
    with lives.lease("a") as lease:
        lives.registry.stop(600)
        with pytest.raises(Busy):
            list(lease.wait())
    with pytest.raises(Busy):
        lives.use("b")
    lives.may_load["a"].set()


@pytest.mark.parametrize("limit", [1, 2])
def test_under_any_mix_the_limit_holds_and_every_request_is_served(start, monkeypatch, limit):
    monkeypatch.setattr("sessions.models.eviction.MIN_TURN_SECONDS", 0.002)
    lives = start(limit, unload_after=0.001)

    def client(seed):
        chance = random.Random(seed)
        for name in chance.choices("abc", k=40):
            lives.use(name)
            if chance.random() < 0.1:
                lives.registry.unload(lives.entries[name], lambda: None)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(client, range(6)))
    assert lives.most_alive == limit


def test_a_third_model_gets_its_turn_while_two_are_never_idle(start, monkeypatch):
    monkeypatch.setattr("sessions.models.eviction.MIN_TURN_SECONDS", 0)
    lives = start(2)
    running = {name: lives.hold(name) for name in "ab"}
    for name in "ab":
        lives.entries[name].loaded_at -= 600
    lives.entries["a"].load_seconds = lives.entries["b"].load_seconds = 8
    with lives.lease("c"):
        for name in "ab":
            lives.registry.release(running[name])
            running[name] = lives.lease(name)
        assert "-a" in eventually(lambda: lives.events[2:])


def test_closing_twice_waits_for_a_load_only_once(start, monkeypatch):
    monkeypatch.setattr("sessions.models.pool.CLOSE_SECONDS", 0.2)
    lives = start(0)
    lives.broken = "a"
    lives.may_load["a"].clear()
    lives.lease("a")
    lives.registry.close()
    began = time.monotonic()
    lives.registry.close()
    assert time.monotonic() - began < 0.2
    lives.may_load["a"].set()
