"""KV caches moving between slots, RAM and disk. The scripted one takes 1 kB for each token."""

import errno
import random
import shutil
import stat
import time

import pytest

from sessions.engine.base import CacheOwner
from sessions.engine.cancellation import Cancellation
from sessions.engine.kv_cache import disk, file_format
from sessions.engine.kv_cache.tiers import MIN_TOKENS_TO_WRITE
from tests.support.engine import computed, result, settle, submit, text
from tests.support.scripted import ScriptedBackend

pytestmark = pytest.mark.usefixtures("quick_idle")


@pytest.fixture
def files(tmp_path):
    return lambda: sorted((tmp_path / "state").glob("*"))


@pytest.fixture
def writes(monkeypatch):
    """The size of each file that is written."""
    sizes = []
    write = file_format.write

    def write_and_record(path, key, snapshot):
        write(path, key, snapshot)
        sizes.append(path.stat().st_size)

    monkeypatch.setattr(file_format, "write", write_and_record)
    return sizes


@pytest.fixture
def skip_time(monkeypatch):
    """Moves the clock forward by some seconds."""

    def skip(seconds):
        monotonic = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + seconds)

    return skip


@pytest.mark.parametrize(
    "tiers, expected",
    [
        ({}, 4),
        ({"kv_cache_ram": 0}, 4),
        ({"kv_cache_disk": 0}, 4),
        ({"kv_cache_ram": 0, "kv_cache_disk": 0}, 304),
    ],
)
@pytest.mark.parametrize("can_rewind", [True, False])
def test_more_conversations_than_slots_are_not_prefilled_again(
    start, files, tiers, expected, can_rewind
):
    engine = start(ScriptedBackend(slots=2, can_rewind=can_rewind), **tiers)
    for name in "abcde":
        computed(engine, text(name), name)
    settle(engine)
    costs = [computed(engine, text(name) + b"more", name) for name in "abcde"]
    assert all(expected - 2 <= cost <= expected for cost in costs)
    engine.close()
    assert len(files()) == (0 if tiers.get("kv_cache_disk") == 0 else 5)


def test_a_persona_and_a_fork_share_a_kv_cache_but_owners_do_not(start):
    engine = start(ScriptedBackend(slots=1))
    persona = text("persona")
    computed(engine, persona + text("a"), "a")
    computed(engine, b"something else entirely", "other")
    assert computed(engine, persona + b"hi", "b") == 2
    assert computed(engine, persona + text("a")[:100] + b"hi", "fork") == 2
    assert computed(engine, persona + b"hi", "b", owner="someone else") == 302


@pytest.mark.parametrize("length", [20, 1000])
def test_after_a_restart_only_the_new_turn_is_computed(start, files, length):
    engine = start(ScriptedBackend(slots=2))
    for name in "abc":
        computed(engine, text(name, length), name)
    engine.close()
    assert {stat.S_IMODE(path.stat().st_mode) for path in files()} == {0o600}
    assert stat.S_IMODE(files()[0].parent.stat().st_mode) == 0o700
    engine = start(ScriptedBackend(slots=2))
    assert [computed(engine, text(name, length) + b"more", name) for name in "abc"] == [4] * 3


def test_a_busy_chat_writes_rarely_and_a_crash_loses_little(start, files, writes):
    engine = start(ScriptedBackend())
    for length in range(40, 2001, 40):
        computed(engine, text("a", length), "a")
        settle(engine)
    assert len(writes) <= 2000 // MIN_TOKENS_TO_WRITE and len(files()) == 1
    after_a_crash = start(ScriptedBackend())
    assert computed(after_a_crash, text("a", 2001), "a") <= MIN_TOKENS_TO_WRITE


def test_an_idle_conversation_is_saved_while_another_generates(start, files):
    engine = start(backend := ScriptedBackend())
    computed(engine, text("a"), "a")
    backend.before_step = lambda chunks: time.sleep(0.005)
    end = result(submit(engine, max_length=0, cancellation=Cancellation(lambda: bool(files()))))
    assert end.reason == "cancelled"


def test_writes_keep_to_the_hourly_budget_and_catch_up_later(start, files, writes, skip_time):
    engine = start(ScriptedBackend(slots=1), kv_cache_writes=1)
    for name in "abcde":
        computed(engine, text(name), name)
    settle(engine)
    assert len(writes) == 3 and sum(writes) <= 10**6
    skip_time(3600)
    settle(engine)
    assert len(files()) == 5


def test_ram_holds_the_most_recent_conversations_that_fit(start):
    engine = start(ScriptedBackend(slots=1), kv_cache_ram=3.5, kv_cache_disk=0)
    for name in "abcde":
        computed(engine, text(name, 1000), name)
    assert computed(engine, text("c", 1000), "c") == 1
    assert computed(engine, text("a", 1000), "a") > 990


def test_fifty_conversations_of_a_megabyte_stay_under_the_disk_limit(start, files):
    engine = start(ScriptedBackend(slots=2), kv_cache_disk=10, kv_cache_ram=3)
    for n in range(50):
        computed(engine, text(n, 1000), str(n))
        computed(engine, text("hot", 1000), "hot")
        settle(engine)
        assert sum(path.stat().st_size for path in files()) <= 10**7
    engine.close()
    engine = start(ScriptedBackend(), kv_cache_disk=5)
    assert sum(path.stat().st_size for path in files()) <= 5 * 10**6
    assert [computed(engine, text(n, 1000), str(n)) for n in ("hot", 49, 48)] == [1, 1, 1]
    assert computed(engine, text(0, 1000), "0") > 990


def test_a_small_disk_ends_up_with_the_most_recent_and_is_then_left_alone(
    start, writes, monkeypatch, skip_time
):
    monkeypatch.setattr(disk, "_MAX_QUEUED_BYTES", 0)  # A write is retried 1 s after a busy writer.
    engine = start(ScriptedBackend(), kv_cache_disk=1.35)
    for n in range(12):
        computed(engine, text(n, 300 if n % 2 else 200), str(n))
    for _ in range(12):
        settle(engine)
        skip_time(1)
    engine.close()
    assert len(writes) <= 12
    engine = start(ScriptedBackend(), kv_cache_disk=1.35)
    assert [computed(engine, text(n, 200), str(n)) for n in (11, 10, 9, 8, 7)] == [1] * 5


def flip_a_byte(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1000]),
    "empty": lambda path: path.write_bytes(b""),
    "foreign": lambda path: path.write_bytes(b"\x80\x04someone's pickle" * 100),
    "changed state": lambda path: flip_a_byte(path, 5239),
    "changed checksum": lambda path: flip_a_byte(path, 33),
    "huge length": lambda path: flip_a_byte(path, 23),
    "deleted folder": lambda path: shutil.rmtree(path.parent),
}


@pytest.mark.parametrize("while_running", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_costs_time_and_nothing_else(start, files, damage, while_running):
    engine = start(ScriptedBackend())
    computed(engine, text("a"), "a")
    engine.close()
    engine = start(ScriptedBackend()) if while_running else None
    DAMAGE[damage](files()[0])
    engine = engine or start(ScriptedBackend())
    harmless = while_running and damage == "huge length"
    assert computed(engine, text("a"), "a") == (1 if harmless else 300)
    engine.close()
    assert harmless or computed(start(ScriptedBackend()), text("a"), "a") == 1


def test_the_kv_cache_of_another_model_or_adapter_is_not_used(start):
    engine = start(ScriptedBackend(adapters=["x"]))
    computed(engine, text("a"), "a")
    engine.close()
    assert computed(start(ScriptedBackend(adapters=["x"])), text("a"), "a", lora="x") == 300
    other = ScriptedBackend()
    other.weights = "replaced under the same path"
    assert computed(start(other), text("a"), "a") == 300


def test_a_full_disk_costs_time_and_one_warning(start, files, monkeypatch, caplog):
    def write_a_part(path, key, snapshot):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"the start")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file_format, "write", write_a_part)
    engine = start(ScriptedBackend(slots=1), kv_cache_ram=0)
    for name in "aba":
        assert computed(engine, text(name), name) > 290
        settle(engine)
    assert files() == [] and caplog.text.count("No space left") == 1


@pytest.mark.parametrize("operation", ["save", "load"])
def test_a_back_end_that_fails_to_copy_a_kv_cache_still_answers(start, operation):
    engine = start(backend := ScriptedBackend(slots=1))
    setattr(backend, operation, lambda *_: 1 // 0)
    assert all(computed(engine, text(name), name) > 290 for name in "aba")


@pytest.mark.parametrize("restart", [False, True])
def test_forgetting_deletes_what_only_that_conversation_used(start, files, restart):
    engine = start(ScriptedBackend(slots=2))
    persona = text("persona")
    prompts = {name: persona + text(name) for name in "abc"}
    for name, prompt in prompts.items():
        computed(engine, prompt, name)
    if restart:
        engine.close()
        engine = start(ScriptedBackend(slots=2))
    settle(engine)
    for name in "ac":
        engine.forget(CacheOwner("", name))
    assert len(files()) == 1
    assert [computed(engine, prompts[name], name) for name in "bac"] == [1, 300, 300]


def test_a_kv_cache_that_a_fork_used_whole_outlives_the_original_and_no_longer(start, files):
    engine = start(ScriptedBackend())
    computed(engine, text("a"), "a")
    settle(engine)
    with pytest.MonkeyPatch.context() as patch:
        # This engine stays alive, but a crashed engine would write no more files.
        patch.setattr("sessions.engine.kv_cache.slots.IDLE_SECONDS", 600)
        computed(engine, text("a") + b"x", "fork")
        engine.forget(CacheOwner("", "a"))
    after_a_crash = start(ScriptedBackend())
    assert computed(after_a_crash, text("a") + b"x", "fork") == 1
    after_a_crash.forget(CacheOwner("", "fork"))
    assert files() == []


@pytest.mark.parametrize("seed", range(6))
def test_whatever_happens_to_the_cache_the_text_is_that_of_a_cold_run(start, seed):
    chance, histories = random.Random(seed), {}

    def restarted():
        kind = [{}, {"can_rewind": False}, {"sliding_window": 64}][seed % 3]
        return start(
            ScriptedBackend(slots=chance.randint(1, 3), adapters=["x"], **kind),
            kv_cache_ram=chance.choice([0, 1, 50]),
            kv_cache_disk=chance.choice([1, 50]),
            checkpoint_ram=chance.choice([0, 0.03, 50, 50]),
        )

    engine = restarted()
    for _ in range(120):
        name, action = chance.choice("abcdef"), chance.random()
        if action < 0.05:
            engine.close()
            engine = restarted()
        elif action < 0.1:
            engine.forget(CacheOwner("", name))
        base = histories.get(chance.choice([name] * 4 + ["a"]), text("persona", 100))
        kept = base[: chance.choice([900, 900, chance.randrange(len(base))])]
        histories[name] = kept + text(chance.random(), chance.randint(1, 150))
        assert computed(engine, histories[name], name, lora=chance.choice(["", "", "x"])) > 0
