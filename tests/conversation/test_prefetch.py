import threading
import time
from pathlib import Path

import pytest

from sessions.caller import Caller
from sessions.engine.kv_cache.prefetch import MAX_HINTS
from sessions.records import ConversationId
from tests.support.engine import settle
from tests.support.scripted import ByteTokenizer, ScriptedBackend, reciting
from tests.support.server import eventually
from tests.support.tiny import CHATML

pytestmark = pytest.mark.usefixtures("quick_idle")

PERSONA = ("system", "You keep the lighthouse. " * 12)
OWN = len("Hi\nASSISTANT:")


@pytest.fixture
def eager(make_bot):
    def eager(backend=None, **settings):
        return make_bot(backend, **{"prefetch": True} | settings)

    return eager


def waited_for(bot, query="Hi", **fields):
    """The prompt tokens that a turn has to compute once the engine has come to rest."""
    settle(bot.engine)
    reply = bot.say(query, **fields)
    return reply.prompt_tokens - reply.finished.cached_tokens


def test_the_persona_the_scaffolding_and_a_changed_history_are_prefetched(eager):
    bot = eager()
    bot.put(PERSONA)
    assert [waited_for(bot), waited_for(bot)] == [OWN, OWN]
    bot.put(("system", "Now you keep bees."), resume=True)
    assert waited_for(bot) == OWN


def test_it_has_an_off_switch(eager):
    bot = eager(prefetch=False)
    bot.put(PERSONA)
    assert waited_for(bot) > len(PERSONA[1])


def test_it_reads_under_the_adapter_of_the_conversation_or_the_last_turn(eager):
    bot = eager(ScriptedBackend(reciting(b" Fine."), adapters=["x", "y"]))
    bot.put(PERSONA, settings={"lora": "x"})
    assert waited_for(bot) == OWN < waited_for(bot, lora="y")
    assert waited_for(bot, lora="y") == OWN


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("max_length", [16, 0])
@pytest.mark.parametrize("template", [None, CHATML], ids=["affixes", "jinja"])
def test_no_turn_waits_for_a_window_that_moves(eager, slots, max_length, template):
    tokenizer = ByteTokenizer(chat_template=template)
    bot = eager(
        ScriptedBackend(reciting(b" Fine."), tokenizer, context=1024, slots=slots), kv_cache_disk=0
    )
    bot.put(PERSONA, settings={"max_length": max_length})
    queries = [f"Line {n}" + "." * (n * 7 % 40) for n in range(45)]
    beyond_the_query = {waited_for(bot, query) - len(query) for query in queries}
    assert beyond_the_query == {13 if template else OWN - 2}
    assert bot.plan("Hi").dropped_messages > 50


def test_a_history_that_is_put_too_long_has_its_window_read(eager):
    bot = eager(ScriptedBackend(reciting(b" Fine."), context=1024))
    bot.put(PERSONA, *[(role, f"Line {n}") for n in range(500) for role in ("user", "assistant")])
    assert waited_for(bot) == OWN


def test_after_a_start_without_a_kv_cache_the_recent_conversations_are_prefetched(eager):
    eager(kv_cache_disk=0).put(PERSONA)
    assert waited_for(eager(kv_cache_disk=0)) == OWN


def test_a_request_waits_for_one_small_step_at_most(eager):
    bot = eager()
    engine, reading, arrived = bot.engine, threading.Event(), threading.Event()
    submit = engine.submit
    engine.submit = lambda request: (submit(request), arrived.set())[0]
    bot.backend.steps.clear()
    bot.backend.before_step = lambda chunks: (reading.set(), arrived.wait())
    bot.put(("system", "x" * 3000))
    reading.wait()
    list(bot.complete("?", max_length=1))
    settle(engine)
    sizes = [len(chunks[0].tokens) for chunks, _ in bot.backend.steps]
    assert sizes[:2] == [64, 1] and max(sizes) == 64 and sum(sizes) == 1 + 3000 + len("USER: ")


@pytest.mark.parametrize("ram", [0, 0.1, 1.5])
def test_new_conversations_never_push_out_those_in_use(eager, ram):
    bot = eager(ScriptedBackend(reciting(b" Fine."), slots=3), kv_cache_ram=ram, kv_cache_disk=0)
    for name in "abc":
        bot.conversation_id = ConversationId(name)
        bot.put(("system", name * 300))
        bot.say("Hi")
    for n in range(40):
        bot.conversation_id = ConversationId(n)
        bot.put(("system", f"{n} " * 100))
        settle(bot.engine)
    for name in "cba":
        bot.conversation_id = ConversationId(name)
        assert waited_for(bot) <= len("\nUSER: ") + OWN


def test_prefetch_evicts_a_kv_cache_that_has_long_been_unused(eager):
    bot = eager(ScriptedBackend(reciting(b" Fine."), slots=2), kv_cache_ram=1.2, kv_cache_disk=0)
    for name in "abcdef":
        bot.conversation_id = ConversationId(name)
        bot.put(("system", name * 300))
        bot.say("Hi")
    settle(engine := bot.engine)
    for held in [*engine._slots.free, *engine._tiers._ram]:
        held.last_used -= 3600
    for name in "xyz":
        bot.conversation_id = ConversationId(name)
        bot.put(("system", name * 300))
        settle(engine)
    for name in "xyz":
        bot.conversation_id = ConversationId(name)
        assert waited_for(bot) == OWN


def test_it_ends_for_a_model_that_stops_rewinding_past_its_window(eager):
    bot = eager()
    bot.put(PERSONA)
    bot.say("A long first turn. " * 10)
    settle(bot.engine)
    bot.backend.can_rewind = False
    bot.conversation_id = ConversationId("another")
    bot.put(("system", PERSONA[1] + "And bees."))
    assert waited_for(bot) == OWN
    assert bot.backend.computed < 1000


@pytest.mark.slow
def test_ten_thousand_new_conversations_leave_a_bounded_amount_to_do(eager):
    bot = eager(kv_cache_disk=0)
    held = threading.Event()
    bot.backend.before_step = lambda chunks: held.wait()
    with bot.service.store._file._connection() as db:
        db.execute("PRAGMA synchronous = OFF")
    for n in range(10_000):
        bot.conversation_id = ConversationId(n)
        bot.put(("system", f"{n} " * 20))
    held.set()
    assert waited_for(bot) == OWN
    assert bot.backend.computed < (MAX_HINTS + 2) * 110


def test_at_rest_the_engine_never_wakes(eager):
    bot = eager()
    bot.put(PERSONA)
    bot.say("Hi")
    settle(bot.engine)
    [thread] = bot.backend.threads
    stat = Path(f"/proc/self/task/{thread.native_id}/schedstat")  # Its CPU time and wake-ups.

    def sleeps():
        before = stat.read_text()
        time.sleep(0.2)
        return stat.read_text() == before

    eventually(sleeps, 10)


def test_deleting_a_conversation_deletes_its_kv_cache(eager, tmp_path):
    bot = eager()
    bot.put(PERSONA)
    waited_for(bot)
    settle(bot.engine)
    assert len(list(tmp_path.glob("cache/state/*/*"))) == 1
    bot.conversations.delete(bot.conversation_id, Caller())
    assert list(tmp_path.glob("cache/state/*/*")) == []
    text = PERSONA[1] + "USER: Hi"
    *_, reply = bot.complete(text)
    assert reply.finished.cached_tokens == 0
