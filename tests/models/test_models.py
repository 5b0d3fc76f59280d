"""Conversations under several models, and under models that are unloaded."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from sessions.errors import Busy, InvalidRequest, ModelFailed, StartError, UnknownConversation
from sessions.models.catalog import offered_models
from sessions.records import Message
from tests.support.engine import settle
from tests.support.erasure import (
    DELETIONS,
    KINDS,
    PERSONA,
    REMOVALS,
    confide,
    prefilled,
    sweep,
)
from tests.support.memory import INSTRUCTION, append, lines, rest, stored, summarising
from tests.support.scripted import ByteTokenizer, ScriptedBackend, reciting
from tests.support.server import eventually
from tests.support.tiny import CHATML

pytestmark = pytest.mark.usefixtures("quick_idle")

OWN = len("And now?\nASSISTANT:")


@pytest.fixture
def start(make_bot, monkeypatch):
    """The models `a`, the default, and `b`. Each says its name. `bot.loads` has their back ends."""
    monkeypatch.setattr("sessions.backends.hardware.return_freed_memory", lambda: None)
    for module in ("models.pool", "models.model"):
        monkeypatch.setattr(f"sessions.{module}.HEARTBEAT_SECONDS", 0.01)

    def start(options=None, b=None, **settings):
        loads = []

        def load(settings):
            model = reciting(f" I am {settings.model}.".encode())
            given = {"model": model} | (options or {}).get(settings.model, {})
            loads.append(ScriptedBackend(**given))
            return loads[-1]

        models = {"b": {"model": "b", **(b or {})}}
        bot = make_bot(load=load, **{"model": "a", "models": models} | settings)
        bot.loads = loads
        return bot

    return start


def unload(bot, name):
    models = bot.service.models
    models.registry.unload(models.named(name).entry, lambda: None)


def test_the_request_chooses_then_the_settings_then_the_default(start):
    bot = start({"b": {"tokenizer": ByteTokenizer(chat_template=CHATML)}})
    bot.put(PERSONA)
    assert len(bot.loads) == 1
    replies = [bot.say("Hi"), bot.say("Hi", model="B:latest")]
    bot.put(settings={"model": "b"}, resume=True)
    replies += [bot.say("Hi"), bot.say("Hi", model="a")]
    assert [(each.model, each.finished.text[-2]) for each in replies] == [(n, n) for n in "abba"]
    assert bot.plan("Hi").prompt.text.count("<|im_start|>assistant\n I am") == 4
    assert len(set.union(*(each.threads for each in bot.loads))) == 1


def test_a_model_has_its_own_defaults_and_template(start):
    bot = start(b={"generation": {"max_length": 3}, "template": "alpaca"}, generation={"top_k": 7})
    bot.put(PERSONA)
    assert "### Response" in bot.plan("Hi", model="b").prompt.text
    assert "### Response" not in bot.plan("Hi").prompt.text
    bot.say("Hi", model="b")
    assert bot.stored()[-1].provenance["params"].items() >= {"max_length": 3, "top_k": 7}.items()


def test_errors_name_what_is_missing_and_say_if_it_was_stored(start):
    bot = start({"a": {"adapters": ["x"]}})
    bot.put(settings={"lora": "x"})
    with pytest.raises(InvalidRequest, match="stored settings names no adapter of b: 'x'"):
        bot.say("Hi", model="b")
    assert bot.say("Hi", model="b", lora="").model == "b"
    with pytest.raises(InvalidRequest, match=r"'/etc/passwd' is not offered. .* 'a', 'b'"):
        bot.put(settings={"model": "/etc/passwd"})
    bot.put(settings={"model": "b"})
    with pytest.raises(InvalidRequest, match="'b' in the conversation's stored settings is not"):
        start(models={"c": "c"}).say("Hi")
    assert start(models={}).say("Hi").model == "a"


@pytest.mark.parametrize("name", "ab")
@pytest.mark.parametrize("kind", KINDS)
def test_after_an_unload_a_turn_computes_only_its_new_tokens(start, kind, name):
    bot = start({name: KINDS[kind]}, prefetch=True)
    bot.put(("system", "Be brief."), settings={"model": name})
    for _ in range(3):
        bot.say("And now?")
        model = bot.service.models.named(name)
        settle(model.engine)
        unload(bot, name)
        assert model.engine is None and prefilled(bot) == OWN


def test_only_a_turn_wakes_a_model(start):
    bot = start(prefetch=True, unload_after="0.02s", memory={"recall": 50, "summary": 50})
    eventually(lambda: bot.engine is None)
    bot.put(PERSONA, Message("user", "Hi", pinned=True))
    append(bot, *lines(range(200)))
    assert bot.plan("Hi").dropped_messages
    assert bot.service.idle_work.wait_until_done(60)
    bot.conversations.delete(bot.conversation_id)
    with pytest.raises(UnknownConversation):
        bot.say("Hi")
    assert len(bot.loads) == 1


@pytest.mark.parametrize("name", "ab")
@pytest.mark.parametrize("remove", ["undo", "delete"])
def test_removed_text_leaves_the_files_of_an_unloaded_model(start, on_disk, remove, name):
    bot = confide(start(), model=name)
    unload(bot, name)
    assert on_disk()
    (REMOVALS | DELETIONS)[remove](bot)
    if remove == "undo":
        bot.service.sweeper.sweep()
    assert not on_disk() and bot.service.models.named(name).engine is None


def test_removed_text_leaves_every_loaded_model_and_one_that_is_no_longer_offered(start, on_disk):
    bot = confide(start(), model="b")
    bot.say("Hi")
    settle(bot.service.models.named("b").engine)
    REMOVALS["replace"](bot)
    sweep(bot)
    assert not on_disk()
    folder = confide(bot, model="b").service.models.named("b").kv_cache_folder
    assert any(folder.iterdir())
    start(models={})
    assert not folder.exists()


def test_prefetch_and_the_summary_use_the_model_of_the_last_turn(start):
    bot = start({"b": {"model": summarising, "context": 1024}}, prefetch=True)
    bot.put(("system", "Be brief."), memory={"summary": 40, "instruction": INSTRUCTION})
    bot.say("Hi", model="b")
    rest(bot)
    bot.loads[0].steps.clear()
    append(bot, *lines(range(30)))
    rest(bot)
    settle(bot.service.models.named("b").engine)
    assert stored(bot).next_summary and not bot.loads[0].steps
    assert prefilled(bot, model="b") == OWN


def test_a_long_prefill_shares_the_thread_with_another_models_reply(start):
    endless = {"model": lambda tokens, adapter: ord("x")}
    bot = start({"a": endless, "b": endless}, speculative_decoding=False)
    bot.put(("system", "s" * 3000), settings={"model": "b", "max_length": 1})
    bot.plan("Hi")
    order = []
    is_running = threading.Event()
    bot.loads[0].before_step = lambda chunks: (order.append("a"), is_running.set())
    bot.loads[1].before_step = lambda chunks: order.append(len(chunks[0].tokens))
    events = bot.complete("?", max_length=0, stream=True)
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(lambda: is_running.wait(60) and bot.say("Hi"))
        while not turn.done():
            next(events)
    events.close()
    steps_of_b = [index for index, step in enumerate(order) if step != "a"]
    assert max(order[index] for index in steps_of_b) == 64
    assert "a" in order[steps_of_b[0] : steps_of_b[-1]]


def test_a_model_whose_file_has_changed_gets_no_prompt_of_the_old_tokenizer(start):
    options = {}
    bot = start(options)
    bot.put(PERSONA)
    unload(bot, "a")
    options["a"] = {"tokenizer": ByteTokenizer(["keep"])}
    with pytest.raises(Busy, match="changed"):
        bot.say("Hi")
    assert bot.say("Hi").prompt_tokens < len(PERSONA[1])


def test_a_turn_that_waits_for_its_model_can_be_cancelled(start):
    bot = start(max_loaded=1)
    models = bot.service.models
    bot.put(PERSONA)
    with models.named("b").lease() as lease, ThreadPoolExecutor() as pool:
        list(lease.wait())
        lease.entry.loaded_at += 600
        turn = pool.submit(bot.say, "Hi")
        eventually(lambda: models.default.entry.waiting)
        assert bot.service.turns.stopper.cancel(bot.conversation_id, None)
        lease.entry.loaded_at -= 600
    assert turn.result().finished.reason == "cancelled" and len(bot.loads) == 2


def test_a_slow_reader_keeps_no_model_loaded_and_still_gets_its_reply(start, monkeypatch):
    monkeypatch.setattr("sessions.models.pool.STALL_SECONDS", 0.02)
    bot = start()
    events = bot.complete("Hi", stream=True, max_length=5)
    next(events), next(events)
    unload(bot, "a")
    assert list(events)[-1].finished.tokens == 5


def test_a_download_evicts_nothing_and_its_failure_ends_with_new_settings(start, monkeypatch):
    may_end = threading.Event()

    def download(name, weights):
        may_end.wait(60)
        raise StartError("There is no such model on the hub.")

    monkeypatch.setattr("sessions.models.model.find_model", download)
    bot = start(b={"model": "owner/typo"}, max_loaded=1)
    models = bot.service.models
    bot.put(PERSONA)
    heartbeats = models.named("b").wait_for_load(lambda: None)
    next(heartbeats)
    assert not models.named("b").entry.waiting
    may_end.set()
    with pytest.raises(ModelFailed, match="on the hub"):
        list(heartbeats)
    models.reconfigure(offered_models(replace(bot.service.settings, models={"b": "b"})), 2)
    assert bot.say("Hi", model="b").model == "b"


def test_a_request_does_not_download_a_model_again_whose_cache_was_cleared(start, monkeypatch):
    monkeypatch.setattr("sessions.models.model.find_model", lambda name, weights: None)
    bot = start(b={"model": "owner/not-in-the-cache"})
    bot.put(PERSONA)
    with pytest.raises(ModelFailed, match="is not downloaded"):
        bot.say("Hi", model="b")
    assert len(bot.loads) == 1


def test_a_start_deletes_the_file_that_a_crash_left_unfinished(start):
    folder = start().service.models.named("b").kv_cache_folder
    folder.mkdir(parents=True)
    (folder / "1.partial").write_text("a secret")
    start()
    assert not any(folder.iterdir())


def test_a_model_that_has_failed_holds_up_no_memory_work(start):
    bot = start(prefetch=True)
    bot.put(PERSONA, memory={"recall": 50})
    bot.plan("Hi", model="b")
    engine = bot.service.models.named("b").engine
    engine.failure = RuntimeError("the device is lost")
    engine.close()
    append(bot, *lines(range(3)))
    assert bot.service.idle_work.wait_until_done(10)
