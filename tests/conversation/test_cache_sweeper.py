"""Erasure from the cache folder despite kills, other programs and work in progress."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from sessions.caller import Caller
from sessions.conversation.upkeep import cache_sweeper
from sessions.engine.cancellation import Cancellation, CancelReason
from sessions.engine.kv_cache import file_format
from sessions.errors import UnknownConversation
from sessions.records import ConversationId
from tests.support.database import run
from tests.support.engine import settle, submit
from tests.support.erasure import (
    DELETIONS,
    PERSONA,
    REMOVALS,
    SECRET,
    backend,
    confide,
    ending_in_a_kill,
    prefilled,
    run_sql,
    sweep,
    undo,
)
from tests.support.scripted import ScriptedBackend
from tests.support.server import eventually

pytestmark = pytest.mark.usefixtures("quick_idle")


def test_the_sweep_runs_by_itself(make_bot, on_disk, monkeypatch):
    monkeypatch.setattr(cache_sweeper, "SWEEP_SECONDS", 0.01)
    bot = confide(make_bot())
    assert on_disk()
    undo(bot)
    eventually(lambda: not on_disk())


def test_a_removal_after_the_engine_has_ended_is_erased_by_the_stop(make_bot, on_disk):
    bot = confide(make_bot())
    bot.engine.stop()
    bot.engine.wait()
    undo(bot)
    assert on_disk()
    bot.service.close()
    assert not on_disk()


@pytest.mark.parametrize("name", ["undo", "replace", "delete"])
def test_a_kill_between_the_commit_and_the_erasure(make_bot, on_disk, tmp_path, name):
    bot = confide(make_bot())
    with ending_in_a_kill(tmp_path, bot):
        (REMOVALS | DELETIONS)[name](bot)
    assert on_disk()
    bot = make_bot()
    sweep(bot)
    assert not on_disk()


@pytest.mark.parametrize("while_running", [False, True])
@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM conversations",
        "DELETE FROM messages WHERE content LIKE 'The key%'",
        "UPDATE messages SET content = replace(content, 'mat', '***')",
    ],
)
def test_a_removal_by_another_program(make_bot, on_disk, tmp_path, statement, while_running):
    bot = confide(make_bot())
    if not while_running:
        bot.service.close()
    assert on_disk()
    run_sql(tmp_path, statement)
    sweep(bot if while_running else make_bot())
    assert not on_disk()


def test_the_files_of_other_models_and_adapters_are_erased(make_bot, on_disk):
    bot = confide(make_bot())
    other = backend(adapters=["x"])
    other.weights = "another model"
    bot = make_bot(other)
    for lora in ("", "x"):
        bot.say("Again.", lora=lora)
    settle(bot.engine)
    for _ in range(3):
        undo(bot)
    sweep(bot)
    assert not on_disk()
    assert [prefilled(bot, lora=lora) < 60 for lora in ("", "x")] == [True, True]


@pytest.mark.parametrize("name", ["undo", "delete"])
def test_a_write_in_flight_is_dropped(make_bot, on_disk, monkeypatch, name):
    written, removed, write = threading.Event(), threading.Event(), file_format.write

    def write_slowly(*arguments):
        write(*arguments)
        written.set()
        removed.wait()

    monkeypatch.setattr(file_format, "write", write_slowly)
    bot = make_bot()
    try:
        bot.put(PERSONA)
        bot.say(SECRET)
        written.wait()
        assert on_disk()
        (REMOVALS | DELETIONS)[name](bot)
        bot.service.sweeper.work()
    finally:
        removed.set()
    settle(bot.engine)
    assert not on_disk()


def test_a_write_that_the_budget_postponed_is_dropped(make_bot, on_disk):
    bot = confide(make_bot(kv_cache_writes=0))
    undo(bot)
    sweep(bot)
    bot.engine.close()
    assert not on_disk()


def test_with_every_slot_busy_the_file_still_goes(make_bot, on_disk):
    confide(make_bot())
    bot = make_bot(ScriptedBackend(slots=1, context=10**5))
    stream = submit(bot.engine, max_length=0, cancellation=(stop := Cancellation()))
    next(iter(stream))
    undo(bot)
    bot.service.sweeper.work()
    assert not on_disk()
    stop.cancel(CancelReason.REQUESTED)


@pytest.mark.parametrize("kv_cache_ram", [0, 50])
@pytest.mark.parametrize("name", ["undo", "delete"])
def test_a_paused_replys_kv_cache_stays_off_the_disk(make_bot, on_disk, name, kv_cache_ram):
    model = ScriptedBackend(lambda *_: ord("x"), slots=1, context=10**5)
    model.before_step = lambda _: time.sleep(0.002)
    bot = make_bot(model, time_slice=0.05, kv_cache_ram=kv_cache_ram)
    engine, room = bot.engine, bot.conversation_id
    bot.put(PERSONA)
    with ThreadPoolExecutor(1) as pool:
        turn = pool.submit(bot.say, SECRET, max_length=0)
        eventually(lambda: engine.generating)
        submit(engine, max_length=0, cancellation=(stop := Cancellation()))
        eventually(lambda: model.loads)  # It has been paused, and resumed.
        assert not on_disk()
        if name == "delete":
            DELETIONS[name](bot)
            assert isinstance(turn.exception(), UnknownConversation)
        else:
            bot.service.stopper.cancel(room, None, Caller())
            assert turn.result().finished.reason == "cancelled"
            undo(bot)
            bot.service.sweeper.work()
        eventually(lambda: not on_disk())
        stop.cancel(CancelReason.REQUESTED)
    engine.close()
    assert not on_disk()


@pytest.mark.parametrize("is_running", [False, True])
def test_a_backup_erases_the_outdated_files(make_bot, on_disk, tmp_path, is_running):
    bot = make_bot()
    bot.conversation_id = ConversationId("bystander")
    bot.put(("system", "Another conversation. " * 20))
    bot.say("Hi")
    bot.conversation_id = ConversationId("room")
    confide(bot)
    with nullcontext() if is_running else ending_in_a_kill(tmp_path, bot):
        undo(bot)
    assert on_disk()
    done = run(tmp_path / "data", "backup", tmp_path / "copy", "--cache-dir", tmp_path / "cache")
    assert done.exit_code == 0 and not on_disk() and on_disk("Another conversation.")
