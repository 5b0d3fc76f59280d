"""Which models are loaded when. The engines here only record their lives."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from sessions.config.model_tables import ModelConfig
from sessions.config.settings import Settings
from sessions.engine.base import block
from sessions.engine.cancellation import Cancellation
from sessions.errors import Busy, ClientDisconnected, ModelFailed
from sessions.models.lease import LoadedEmbedding
from sessions.models.model import Model
from sessions.models.pool import Pool
from tests.support.server import eventually


class Engine:
    failure = None

    def __init__(self, lives, name):
        self.lives, self.name = lives, name

    def stop(self, grace_seconds=0):
        pass

    def close(self, save_seconds=0):
        self.lives.events.append(f"-{self.name}")
        self.lives.alive.remove(self)


def config(name, **settings):
    return ModelConfig(Settings(model="/absent", model_name=name, **settings))


class Lives:
    """A pool whose models are named by letters, and its loader."""

    def __init__(self, max_loaded, **settings):
        self.pool = Pool(self, max_loaded)
        self.events, self.alive, self.most_alive, self.broken = [], set(), 0, ""
        self.sizes, self.memory = dict.fromkeys("abc", 0), 0
        self.may_load = {name: threading.Event() for name in "abc"}
        self.models = {name: Model(config(name, **settings), None, False) for name in "abc"}
        for name in "abc":
            self.may_load[name].set()
            self.pool.add(self.models[name])

    def fits(self, config):
        return sum(self.sizes[each.name] for each in [config, *self.alive]) <= self.memory

    def load_for_requests(self, model, config):
        self.events.append(f"+{config.name}")
        assert self.may_load[config.name].wait(60)
        if config.name in self.broken:
            return ModelFailed("It is broken.")
        self.alive.add(engine := Engine(self, config.name))
        self.most_alive = max(self.most_alive, len(self.alive))
        return LoadedEmbedding(config, engine)

    def lease(self, name, **options):
        return Held(self.pool.lease(self.models[name], **options))

    def hold(self, name):
        return self.lease(name).wait()

    def use(self, names):
        for name in names:
            with self.hold(name) as lease:
                assert lease.engine in self.alive


class Held(ExitStack):
    """A lease that a test may also give up outside a `with` block."""

    def __init__(self, context):
        super().__init__()
        self.lease = self.enter_context(context)
        self.decided = self.lease.decided

    @property
    def engine(self):
        return self.lease.loaded.engine

    def wait(self):
        try:
            block(self.lease.wait(Cancellation()))
        except BaseException:
            self.close()
            raise
        return self


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr("sessions.models.eviction.MIN_GRACE_SECONDS", 0)
    monkeypatch.setattr("sessions.engine.base.HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr("sessions.models.drain.MIN_HOLD_SECONDS", 600)
    monkeypatch.setattr("sessions.models.pool.HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr("sessions.backends.hardware.return_freed_memory", lambda: None)
    started = []

    def start(max_loaded, **options):
        started.append(Lives(max_loaded, **options))
        return started[-1]

    yield start
    for lives in started:
        lives.pool.close()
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


@pytest.mark.parametrize("limit, options", [(0, {}), (1, {"upstream": "http://127.0.0.1:1"})])
def test_models_beyond_any_limit_all_stay(start, limit, options):
    lives = start(limit, **options)
    lives.use("abcabc")
    assert lives.events == ["+a", "+b", "+c"]


def test_a_slow_load_holds_up_no_loaded_model(start):
    lives = start(2)
    lives.use("b")
    lives.may_load["a"].clear()
    with lives.lease("a") as first, lives.lease("a") as second:
        lives.use("bb")
        lives.may_load["a"].set()
        first.wait(), second.wait()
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
    monkeypatch.setattr("sessions.models.eviction.MIN_WAIT_SECONDS", 600)
    lives = start(1)
    running = lives.hold("a")
    with lives.lease("b") as waiting:
        lives.use("aaa")
        monkeypatch.setattr("sessions.models.eviction.MIN_WAIT_SECONDS", 0)
        lives.models["a"].loaded_at -= 600
        with lives.lease("a") as late:
            assert not (late.decided.is_set() or waiting.decided.is_set())
            running.close()
            waiting.wait()
    assert lives.events == ["+a", "-a", "+b"]


def test_a_request_that_gives_up_evicts_nothing(start, monkeypatch):
    monkeypatch.setattr("sessions.models.eviction.MIN_WAIT_SECONDS", 0)
    lives = start(1)
    with lives.hold("a"):
        lives.models["a"].loaded_at -= 600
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
    lives = start(0, unload_after="0.01s")
    with lives.hold("a"):
        lives.use("b")
        eventually(lambda: "-b" in lives.events)
        assert "-a" not in lives.events
    eventually(lambda: not lives.alive)


def test_new_settings_apply_once_the_running_request_has_ended(start):
    lives = start(0)
    with lives.hold("a") as running:
        lives.pool.reconfigure(lives.models["a"], config("c"))
        later = lives.lease("a")
        assert running.engine in lives.alive and not later.decided.is_set()
    with later:
        later.wait()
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
        lives.pool.stop(600)
        with pytest.raises(Busy):
            lease.wait()
    with pytest.raises(Busy):
        lives.use("b")
    lives.may_load["a"].set()


@pytest.mark.parametrize("limit", [1, 2])
def test_under_any_mix_the_limit_holds_and_every_request_is_served(start, monkeypatch, limit):
    monkeypatch.setattr("sessions.models.eviction.MIN_WAIT_SECONDS", 0.002)
    lives = start(limit, unload_after="0.001s")

    def client(seed):
        chance = random.Random(seed)
        for name in chance.choices("abc", k=40):
            lives.use(name)
            if chance.random() < 0.1:
                lives.pool.unload(lives.models[name], Cancellation())

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(client, range(6)))
    assert lives.most_alive == limit


def test_a_third_model_gets_its_turn_while_two_are_never_idle(start, monkeypatch):
    monkeypatch.setattr("sessions.models.eviction.MIN_WAIT_SECONDS", 0)
    lives = start(2)
    running = {name: lives.hold(name) for name in "ab"}
    for name in "ab":
        lives.models[name].loaded_at -= 600
    lives.models["a"].load_seconds = lives.models["b"].load_seconds = 8
    with lives.lease("c"):
        for name in "ab":
            running[name].close()
            running[name] = lives.lease(name)
        assert "-a" in eventually(lambda: lives.events[2:])


def test_closing_twice_waits_for_a_load_only_once(start, monkeypatch):
    monkeypatch.setattr("sessions.models.pool.CLOSE_SECONDS", 0.2)
    lives = start(0)
    lives.broken = "a"
    lives.may_load["a"].clear()
    with lives.lease("a"):
        lives.pool.close()
    began = time.monotonic()
    lives.pool.close()
    assert time.monotonic() - began < 0.2
    lives.may_load["a"].set()


def leave_for_a_third_model(lives):
    return lives.lease("b")


def leave_for_new_settings(lives):
    lives.pool.reconfigure(lives.models["a"], config("c"))
    return lives.lease("a", is_patient=True)


@pytest.mark.parametrize("leave", [leave_for_a_third_model, leave_for_new_settings])
def test_an_endless_reply_holds_a_bystander_back_only_briefly(start, monkeypatch, leave):
    monkeypatch.setattr("sessions.models.eviction.MIN_WAIT_SECONDS", 0)
    monkeypatch.setattr("sessions.models.drain.MIN_HOLD_SECONDS", 0.01)
    lives = start(1)
    endless = lives.hold("a")
    lives.models["a"].loaded_at -= 600
    with leave(lives) as waiting:
        lives.use("aaa")
        assert lives.events == ["+a"] and not waiting.decided.is_set()
        endless.close()
        waiting.wait()


def test_a_model_that_is_never_idle_leaves_although_its_replies_outlast_the_hold(
    start, monkeypatch
):
    monkeypatch.setattr("sessions.models.eviction.MIN_WAIT_SECONDS", 0)
    monkeypatch.setattr("sessions.models.drain.MIN_HOLD_SECONDS", 0.005)
    lives, is_over = start(1), threading.Event()

    def client(number):
        time.sleep(0.02 * number)
        while not is_over.is_set():
            with lives.hold("a"):
                time.sleep(0.08)

    with ThreadPoolExecutor(4) as threads:
        threads.map(client, range(4))
        try:
            eventually(lambda: len(lives.models["a"].holders) == 4)
            with lives.lease("b") as waiting:
                assert waiting.decided.wait(60)
        finally:
            is_over.set()


def test_a_request_to_unload_that_has_gone_leaves_nothing_in_force(start):
    lives = start(0)
    with lives.hold("a"):
        with pytest.raises(ClientDisconnected):
            lives.pool.unload(lives.models["a"], Cancellation(lambda: True))
        lives.use("a")
    lives.use("a")
    assert lives.events == ["+a"]


def test_a_model_that_lacks_memory_evicts_others_until_it_fits():
    lives = Lives(max_loaded=0)
    lives.sizes, lives.memory = {"a": 4, "b": 5, "c": 7}, 10
    lives.use("abc")
    assert lives.events == ["+a", "+b", "-a", "-b", "+c"]
    lives.sizes["b"] = 3
    lives.use("b")
    assert lives.events[5:] == ["+b"]
    lives.sizes["a"] = 99  # It does not fit alone either, so its load has to make the best of it.
    lives.use("a")
    assert lives.events[6:] == ["-c", "-b", "+a"]
    lives.pool.close()


def test_two_models_that_each_need_all_the_memory_are_both_served():
    lives = Lives(max_loaded=0)
    lives.sizes, lives.memory = dict.fromkeys("abc", 99), 10
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lives.use, "abc"))
    assert lives.most_alive == 1
    lives.pool.close()


def test_an_evicted_model_does_not_take_its_memory_back_first():
    lives = Lives(max_loaded=0)
    lives.sizes, lives.memory = {"a": 7, "b": 0, "c": 8}, 10
    lives.may_load["c"].clear()
    lives.use("a")
    with lives.lease("c") as large:
        eventually(lambda: "+c" in lives.events)
        with lives.lease("a") as again:
            assert lives.models["a"].state == "unloaded"
            lives.may_load["c"].set()
            large.wait().close()
            again.wait()
    assert lives.events == ["+a", "-a", "+c", "-c", "+a"]
    lives.pool.close()
