"""Text that no conversation holds never reaches the disk, and the rest still does."""

import shutil
from datetime import datetime, timedelta

import pytest

from sessions.backends.loader import load_backend
from sessions.config.settings import ModelSettings
from sessions.engine.kv_cache import file_format
from sessions.errors import DiskFull
from sessions.prompt.tools.syntax import ToolOptions
from sessions.transfer.backup import back_up
from tests.support.engine import settle
from tests.support.erasure import (
    HISTORY,
    KINDS,
    PADDING,
    PERSONA,
    SECRET,
    backend,
    confide,
    prefilled,
    sweep,
)
from tests.support.memory import lines
from tests.support.scripted import ByteTokenizer, ScriptedBackend, reciting
from tests.support.tiny import CHATML
from tests.support.tiny_gguf import write_gguf

pytestmark = pytest.mark.usefixtures("quick_idle")

LONG = SECRET + PADDING


@pytest.fixture
def ever_written(monkeypatch):
    """Whether any file had a text, however briefly."""
    written, write = [], file_format.write

    def spy(path, key, snapshot):
        written.append(bytes(token for token in key.tokens() if token < 256))
        write(path, key, snapshot)

    monkeypatch.setattr(file_format, "write", spy)
    return lambda text=SECRET: any(text.encode() in each for each in written)


def evict(bot):
    list(bot.complete("Evict the slot."))


def cached(events):
    return list(events)[-1].finished.cached_tokens


LEAVING = {"idle": lambda bot: settle(bot.engine), "evicted": evict, "stopped": lambda bot: None}


@pytest.mark.parametrize("leaving", LEAVING)
@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_kv_cache_ends_before_the_context(make_bot, ever_written, on_disk, kind, leaving):
    bot = make_bot(backend(kind, slots=1))
    bot.put(PERSONA, *HISTORY)
    bot.say("Where is the key?", context=LONG)
    LEAVING[leaving](bot)
    bot = make_bot(backend(kind))
    assert not (ever_written() or on_disk()) and on_disk(HISTORY[0][1])
    assert prefilled(bot) < 100 and not bot.backend.wrong_checkpoints


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "qwen35", "gemma3"])
def test_on_llama_cpp_it_ends_there_too(make_bot, on_disk, tmp_path, architecture):
    model = write_gguf(tmp_path / "model.gguf", architecture)
    settings = ModelSettings(model=str(model), length=2048, threads=1, flash_attention="on")
    bot = make_bot(load_backend(settings))
    bot.put(PERSONA, *HISTORY)
    bot.say("Hi", context=LONG, max_length=1)
    secret = bot.backend.tokenizer.encode(SECRET)[2:-1]
    bot = make_bot(load_backend(settings))
    assert not on_disk(secret) and prefilled(bot, "?", max_length=1) <= 64


def test_a_saved_kv_cache_ends_before_the_recalled_lines(make_bot, ever_written):
    bot = make_bot(backend(context=1024))
    bot.put(PERSONA, ("user", SECRET), *lines(range(40)), memory={"recall": 128})
    assert bot.say("Where is the key?").recalled
    bot.service.close()
    assert ever_written("Line 39") and not ever_written()


@pytest.mark.parametrize("leaving", LEAVING)
@pytest.mark.parametrize(
    "how", ["complete", "response", "chained response", "tools", "variables", "failed turn"]
)
def test_what_is_not_stored_is_not_saved(make_bot, ever_written, monkeypatch, how, leaving):
    monkeypatch.setattr("sessions.engine.held.COMMIT_SECONDS", 0.05)
    template = "{{ note }}" + CHATML if how == "variables" else None
    bot = make_bot(
        ScriptedBackend(reciting(b" Fine."), ByteTokenizer(chat_template=template), slots=1)
    )
    if how == "complete":
        list(bot.complete(LONG))
    elif how == "response":
        list(bot.respond("resp_1", LONG, {}, store=False))
    elif how == "chained response":
        list(bot.respond("resp_1", "Hi", {}))
        list(bot.respond("resp_2", LONG, {}, previous="resp_1", store=False))
    elif how == "tools":
        bot.put(PERSONA)
        function = {"name": "open", "description": SECRET}
        bot.say("Hi", tool_options=ToolOptions(tools=[{"type": "function", "function": function}]))
    elif how == "variables":
        bot.put(PERSONA)
        bot.say("Hi", template_vars={"note": LONG * 4})
    else:
        bot.put(PERSONA)
        monkeypatch.setattr("sessions.store.editor.Editor.add_turn", _raise_disk_full)
        with pytest.raises(DiskFull):
            bot.say(LONG)
    LEAVING[leaving](bot)
    bot.service.close()
    assert not ever_written()


def _raise_disk_full(*_):
    raise DiskFull("No room.")


def test_the_history_is_saved_after_a_turn_that_failed(make_bot, ever_written, monkeypatch):
    bot = make_bot(prefetch=True)
    with monkeypatch.context() as patch:
        patch.setattr(bot.service.idle_work, "prepare", lambda _: None)
        bot.put(PERSONA)
    monkeypatch.setattr("sessions.store.editor.Editor.add_turn", _raise_disk_full)
    with pytest.raises(DiskFull):
        bot.say(LONG)
    bot.engine.wait_until_idle()
    assert ever_written(PERSONA[1]) and not ever_written()


def test_ram_still_serves_a_stateless_prompt(make_bot):
    bot = make_bot(backend(slots=1))
    list(bot.complete(LONG))
    evict(bot)
    assert cached(bot.complete(LONG)) == len(LONG) - 1


def test_a_turn_that_is_evicted_before_its_commit_is_saved(make_bot, on_disk, monkeypatch):
    bot = make_bot(backend(slots=1), kv_cache_ram=0)
    bot.put(PERSONA)
    change = bot.service.store.change
    monkeypatch.setattr(bot.service.store, "change", lambda *args: evict(bot) or change(*args))
    monkeypatch.setattr("sessions.engine.held.COMMIT_SECONDS", 60)
    bot.say(LONG)
    settle(bot.engine)
    assert on_disk()


def test_stateless_files_that_the_operator_asks_for_expire(make_bot, on_disk, set_clock):
    def start_at(minutes, **settings):
        set_clock(datetime(2026, 5, 8) + timedelta(minutes=minutes))
        bot = make_bot(**settings)
        sweep(bot)
        return bot

    list(start_at(0, kv_cache_stateless="1h").complete(LONG))
    assert cached(start_at(50, kv_cache_stateless="1h").complete(LONG + " Fine. And?")) >= len(LONG)
    start_at(100, kv_cache_stateless="1h")
    assert on_disk()  # The time counts from its last use.
    start_at(111, kv_cache_stateless="1h")
    assert not on_disk()

    list(start_at(200, kv_cache_stateless="1h").complete(LONG))
    start_at(201)
    assert not on_disk()


def test_turns_that_a_restored_backup_lacks_leave_the_files(make_bot, on_disk, tmp_path):
    bot = make_bot()
    bot.put(PERSONA)
    back_up(tmp_path / "data", tmp_path / "backup.db", force=False)
    bot.say(LONG)
    bot.service.close()
    assert on_disk()
    shutil.copy(tmp_path / "backup.db", tmp_path / "data" / "sessions.db")
    sweep(make_bot())
    assert not on_disk()


def test_a_former_cache_folder_is_emptied(make_bot, on_disk, tmp_path):
    confide(make_bot())
    make_bot()
    assert on_disk()
    make_bot(cache_dir=tmp_path / "another")
    assert not on_disk()
