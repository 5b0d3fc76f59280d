"""Conversations under several models, and under models that are unloaded."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import pytest

from sessions.caller import Caller
from sessions.engine.base import block
from sessions.engine.cancellation import Cancellation
from sessions.errors import (
    InvalidRequest,
    ModelFailed,
    NotFound,
    StartError,
    UnknownConversation,
)
from sessions.models.loader import Loader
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
    for module in ("models.pool", "engine.base"):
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

    monkeypatch.setattr("sessions.models.reload.find_model", lambda name: None)
    return start


def unload(bot, name):
    bot.service.pool.unload(named(bot, name), Cancellation())


def named(bot, name):
    return bot.service.models.require(name).model


def reload(bot, **changes):
    bot.service.watcher.reload(replace(bot.service.settings, **changes))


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


def test_a_sole_model_ignores_a_requests_name_but_never_a_stored_one(start):
    bot = start()
    bot.put(settings={"model": "b"})
    reload(bot, models={})
    for each in (lambda: bot, lambda: start(models={})):
        with pytest.raises(InvalidRequest, match="'b' in the conversation's stored settings"):
            (bot := each()).say("Hi", model="gpt-5")
    bot.put(settings={"model": "gpt-5", "top_k": 3}, resume=True)
    assert bot.say("Hi", model="gpt-5").model == "a" and stored(bot).settings == {"top_k": 3}


@pytest.mark.parametrize("name", "ab")
@pytest.mark.parametrize("kind", KINDS)
def test_after_an_unload_a_turn_computes_only_its_new_tokens(start, kind, name):
    bot = start({name: KINDS[kind]}, prefetch=True)
    bot.put(("system", "Be brief."), settings={"model": name})
    for _ in range(3):
        bot.say("And now?")
        model = named(bot, name)
        settle(model.chat.engine)
        unload(bot, name)
        assert not model.loaded and prefilled(bot) == OWN


def test_only_a_turn_wakes_a_model(start):
    bot = start(prefetch=True, unload_after="0.02s", memory={"recall": 50, "summary": 50})
    eventually(lambda: bot.engine is None)
    bot.put(PERSONA, Message("user", "Hi", pinned=True))
    append(bot, *lines(range(200)))
    assert bot.plan("Hi").dropped_messages
    assert bot.service.idle_work.wait_until_done(60)
    bot.conversations.delete(bot.conversation_id, Caller())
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
        bot.service.sweeper.work()
    assert not on_disk() and not named(bot, name).loaded


def test_removed_text_leaves_every_loaded_model_and_one_that_is_no_longer_offered(start, on_disk):
    bot = confide(start(), model="b")
    bot.say("Hi")
    settle(named(bot, "b").chat.engine)
    REMOVALS["replace"](bot)
    sweep(bot)
    assert not on_disk()
    folder = named(confide(bot, model="b"), "b").kv_cache_folder
    settle(named(bot, "b").chat.engine)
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
    settle(named(bot, "b").chat.engine)
    assert stored(bot).next_summary and not bot.loads[0].steps
    assert prefilled(bot, model="b") == OWN


def test_a_long_prefill_shares_the_thread_with_another_models_reply(start):
    endless = {"model": lambda tokens, adapter: ord("x"), "context": 10**5}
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
    assert bot.say("Hi").prompt_tokens < len(PERSONA[1])


def test_a_turn_that_waits_for_its_model_can_be_cancelled(start):
    bot = start(max_loaded=1)
    models = bot.service.models
    bot.put(PERSONA)
    with bot.service.pool.lease(b := named(bot, "b")) as lease, ThreadPoolExecutor() as pool:
        block(lease.wait(Cancellation()))
        b.loaded_at += 600
        turn = pool.submit(bot.say, "Hi")
        eventually(lambda: models.default.waiting)
        assert bot.service.stopper.cancel(bot.conversation_id, None, Caller())
        b.loaded_at -= 600
    assert turn.result().finished.reason == "cancelled" and len(bot.loads) == 2


def test_a_slow_reader_keeps_no_model_loaded_and_still_gets_its_reply(start, monkeypatch):
    monkeypatch.setattr("sessions.models.drain.STALL_SECONDS", 0.02)
    bot = start()
    events = bot.complete("Hi", stream=True, max_length=5)
    next(events), next(events)
    unload(bot, "a")
    assert list(events)[-1].finished.tokens == 5


def test_a_download_evicts_nothing_and_its_failure_ends_with_new_settings(start, monkeypatch):
    may_end = threading.Event()

    def download(name, weights, on_progress):
        on_progress(43)
        may_end.wait(60)
        raise StartError("There is no such model on the hub.")

    monkeypatch.setattr("sessions.models.model.find_model", download)
    bot = start(b={"model": "owner/typo"}, max_loaded=1)
    monkeypatch.setattr("sessions.models.eviction.MIN_GRACE_SECONDS", 0)
    bot.put(PERSONA)
    with bot.service.pool.lease(named(bot, "b")) as lease:
        heartbeats = lease.wait(Cancellation())
        next(heartbeats)
        assert bot.say("Hi").model == "a" and len(bot.loads) == 1
        assert named(bot, "b").percent_downloaded == 43
        may_end.set()
        with pytest.raises(ModelFailed, match="on the hub"):
            list(heartbeats)
    reload(bot, models={"b": "b"})
    assert bot.say("Hi", model="b").model == "b"


def test_a_request_does_not_download_a_model_again_whose_cache_was_cleared(start, monkeypatch):
    monkeypatch.setattr("sessions.models.model.find_model", lambda name, **_: None)
    bot = start(b={"model": "owner/not-in-the-cache"})
    bot.put(PERSONA)
    with pytest.raises(ModelFailed, match="is not downloaded"):
        bot.say("Hi", model="b")
    assert len(bot.loads) == 1


def test_a_start_deletes_the_file_that_a_crash_left_unfinished(start):
    folder = named(start(), "b").kv_cache_folder
    folder.mkdir(parents=True)
    (folder / "1.partial").write_text("a secret")
    start()
    assert not any(folder.iterdir())


def test_a_model_that_has_failed_holds_up_no_memory_work(start):
    bot = start(prefetch=True)
    bot.put(PERSONA, memory={"recall": 50})
    bot.plan("Hi", model="b")
    engine = named(bot, "b").chat.engine
    engine.failure = RuntimeError("the device is lost")
    engine.close()
    append(bot, *lines(range(3)))
    assert bot.service.idle_work.wait_until_done(10)


def held_load(monkeypatch):
    """Holds every load from now on, until the event that it returns is set."""
    may_load, load = threading.Event(), Loader.load
    monkeypatch.setattr(Loader, "load", lambda *given: may_load.wait(60) and load(*given))
    return may_load


@pytest.mark.parametrize("is_turn", [False, True])
def test_a_request_whose_model_changes_while_it_waits_runs_on_the_new_one(
    start, monkeypatch, is_turn
):
    bot = start({"c": {"tokenizer": ByteTokenizer(["Hi"])}})
    bot.put(PERSONA)
    unload(bot, "a")
    may_load = held_load(monkeypatch)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(lambda: bot.say("Hi") if is_turn else list(bot.complete("Hi"))[-1])
        eventually(lambda: bot.service.models.default.state == "loading")
        reload(bot, model="c")
        may_load.set()
    assert reply.result().finished.text == " I am c."


def test_a_turn_whose_model_becomes_an_embedding_model_gets_an_error(start, monkeypatch):
    monkeypatch.setattr("sessions.models.loader.load_embedder", lambda _: Mock(batch_size=8))
    bot = start()
    bot.put(PERSONA)
    may_load = held_load(monkeypatch)
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(bot.say, "Hi", model="b")
        eventually(lambda: named(bot, "b").state == "loading")
        reload(bot, models={"b": {"model": "b", "embedding": True}})
        may_load.set()
    with pytest.raises(InvalidRequest, match="has become an embedding model"):
        turn.result()
    assert bot.say("Hi").model == "a"


@pytest.mark.parametrize(
    "name, is_embedding, found",
    [
        *[(name, False, None) for name in ("bigg", "b:pirat", "b:7b", "gpt-5")],
        ("germna", True, None),
        ("", False, "a"),
        ("B:latest", False, "b"),
        ("b:pirate", False, "b:pirate"),
        ("German", True, "german"),
        ("", True, "english"),
    ],
)
def test_among_several_models_of_a_kind_a_name_must_be_known(start, name, is_embedding, found):
    embedding = {each: {"model": each, "embedding": True} for each in ("english", "german")}
    tables = {"b": {"model": "b", "lora": "pirate=/x"}, **embedding}
    models = start(models=tables).service.models
    if found:
        model, adapter, _ = models.choose(name, is_embedding=is_embedding)
        assert model.name_with(adapter) == found
        return
    listed = "'english', 'german'" if is_embedding else "'a', 'b', 'b:pirate'"
    with pytest.raises(NotFound, match=f"Choose one of: {listed}\\."):
        models.choose(name, is_embedding=is_embedding)
    sole = start(models={"english": embedding["english"]}).service.models
    assert sole.choose(name, is_embedding=is_embedding).model.name in ("a", "english")


def test_a_writer_of_a_loaded_file_waits_until_its_model_is_unloaded(start, tmp_path):
    (file := tmp_path / "b.gguf").write_text("GGUF")
    bot = start(b={"model": str(file)})
    bot.put(PERSONA)
    bot.say("Hi", model="b")
    with file.open("w"):
        assert bot.loads[1].is_closed
        with pytest.raises(ModelFailed, match=r"Another program is writing b\.gguf"):
            bot.say("Hi", model="b")
    assert bot.say("Hi", model="b").model == "b" and not bot.loads[0].is_closed
