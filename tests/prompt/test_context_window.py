import random
from bisect import bisect_left
from datetime import datetime
from itertools import accumulate, pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sessions.caller import Caller
from sessions.conversation.turn_prompts import TurnPrompts
from sessions.errors import ContextExceeded
from sessions.prompt.context_window import _first
from sessions.prompt.renderer import Renderer
from sessions.records import Message
from sessions.store.history import History
from tests.support.memory import append, stored
from tests.support.scripted import ScriptedBackend, reciting

PERSONA = "P" * 60


@pytest.fixture
def small(make_bot):
    return lambda context=256: make_bot(ScriptedBackend(reciting(b" Fine."), context=context))


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    persona=st.integers(0, 150),
    history=st.lists(
        st.tuples(st.sampled_from(["user", "assistant", "system"]), st.integers(0, 90))
    ),
    turns=st.lists(st.tuples(st.integers(0, 80), st.sampled_from([-1, 8, 500])), max_size=12),
)
def test_the_prompt_is_the_persona_and_the_newest_messages_that_fit(small, persona, history, turns):
    bot = small()
    earlier = [(role, "h" * size) for role, size in [("user", 1), *history]]
    bot.put(("system", "P" * persona), *earlier)
    wrap = {"user": "USER: {}\n", "assistant": "ASSISTANT:{}\n", "system": "{}"}
    dropped = 0
    for size, max_length in turns:
        query, stored = "q" * size, bot.stored()

        def text(skipped, query=query, stored=stored):
            window = (wrap[m.role].format(m.content) for m in stored[1 + skipped :])
            return f"{'P' * persona}{''.join(window)}USER: {query}\nASSISTANT:"

        limit = 256 - (8 if max_length == 8 else 64)
        plan = bot.plan(query, max_length=max_length)
        assert plan.prompt.text == text(plan.dropped_messages)
        window = stored[1 + plan.dropped_messages :]
        assert not window or (window[0].role == "user" and plan.prompt.size <= limit)
        if len(text(dropped)) <= limit:
            assert plan.dropped_messages == dropped
        reply = bot.say(query, max_length=max_length)
        assert reply.dropped_messages == plan.dropped_messages >= dropped
        assert reply.prompt_tokens + reply.finished.tokens <= 256
        assert bot.stored()[:-2] == stored
        dropped = reply.dropped_messages


def test_thirty_turns_keep_the_persona_and_all_stay_stored(small):
    bot = small()
    bot.put(("system", PERSONA))
    for n in range(30):
        plan = bot.plan(f"q{n}")
        assert plan.prompt.text.startswith(f"{PERSONA}USER: q{plan.dropped_messages // 2}\n")
        bot.say(f"q{n}")
    assert plan.dropped_messages > 40
    assert len(bot.stored()) == 61


def test_the_window_moves_rarely_to_about_half_so_most_turns_compute_only_their_own(small):
    bot = small(1024)
    bot.put()
    replies = [bot.say(f"q{n:02}") for n in range(100)]
    moves = [b for a, b in pairwise(replies) if b.dropped_messages != a.dropped_messages]
    assert 3 < len(moves) < 12
    assert all(450 < reply.prompt_tokens <= 530 for reply in moves)
    computed = [reply.prompt_tokens - reply.finished.cached_tokens for reply in replies]
    assert sum(count > len("\nUSER: q00\nASSISTANT:") for count in computed) == len(moves)


@pytest.mark.parametrize("size, exact", [(1000, True), (5_000_000, False)])
def test_a_query_that_leaves_no_room_is_refused_with_both_counts(small, size, exact):
    bot = small()
    bot.put(("system", PERSONA))
    with pytest.raises(ContextExceeded, match="256") as refusal:
        bot.say("x" * size)
    count = refusal.value.details["prompt_tokens"]
    assert count == 60 + size + len("USER: \nASSISTANT:") if exact else count > 256
    assert ("at least" in str(refusal.value)) != exact
    assert len(bot.stored()) == 1


def test_a_query_that_leaves_one_token_gets_one(small):
    bot = small()
    bot.put(("user", "earlier"), ("assistant", "reply"))
    query = "x" * (255 - len("USER: \nASSISTANT:"))
    with pytest.raises(ContextExceeded):
        bot.say(query + "x")
    reply = bot.say(query)
    assert (reply.finished.tokens, reply.finished.reason, reply.dropped_messages) == (
        1,
        "length",
        2,
    )


def test_overflow_error_refuses_instead_of_dropping(small):
    bot = small()
    bot.put(("user", "x" * 150), ("assistant", ""), overflow="error")
    assert bot.plan("12345678", max_length=8).dropped_messages == 0
    with pytest.raises(ContextExceeded, match=r"193 tokens .* 256"):
        bot.say("12345678")
    bot.put(*[("user", "x" * 100)] * 400, overflow="error")
    with pytest.raises(ContextExceeded, match="at least"):
        bot.say("Only a part of this history was read.")


def test_the_start_survives_a_restart_and_is_worked_out_anew_when_things_change(small, set_clock):
    set_clock(datetime(2030, 1, 1))
    bot = small()
    bot.put(("system", PERSONA))
    for n in range(13):
        bot.say(f"q{n}")
    before = bot.plan("next")
    bot = small()
    bot.put(("system", PERSONA), resume=True)
    assert bot.plan("next") == before
    bot.put(("system", "short"), resume=True)
    assert bot.plan("next").window.date >= before.window.date
    assert bot.plan("next").prompt.text.startswith("shortUSER: ")
    assert small(4096).plan("next").dropped_messages == 0 < before.dropped_messages


def test_messages_outside_the_window_are_never_read(small, monkeypatch):
    bot = small()
    bot.put(*[("user", "question"), ("assistant", "answer")] * 5000)
    read, rows = History.read, []

    def counting(*args, **kwargs):
        for message in read(*args, **kwargs):
            rows.append(message)
            yield message

    monkeypatch.setattr(History, "read", counting)
    assert bot.say("first").dropped_messages > 9980
    assert len(rows) < 150
    rows.clear()
    bot.say("second")
    assert len(rows) < 15


@pytest.mark.parametrize("memory, most", [({}, 1), ({"summary": 40}, 1), ({"recall": 200}, 2)])
def test_a_turn_and_its_prefetch_seldom_render_the_window(make_bot, monkeypatch, memory, most):
    """Some templates take quadratic time, so each rendering counts."""
    chance, sizes, render = random.Random(0), [], Renderer.render

    def counting(self, fixed, window):
        sizes.append(len(window))
        return render(self, fixed, window)

    def renderings(action):
        sizes.clear()
        action()
        return sum(size > 20 for size in sizes)

    def prefetch():
        with bot.service.store.history(bot.conversation_id) as history:
            params = bot.profile.params.resolve()
            TurnPrompts(bot.profile.prompts, history, bot.service.memory).next_prefixes(params)

    monkeypatch.setattr("sessions.conversation.upkeep.idle_work.QUIET_SECONDS", 600)
    bot = make_bot(ScriptedBackend(reciting(b" Fine."), context=16384))
    bot.put(*[("user", "kettle " + "x" * chance.randrange(20)) for _ in range(800)], memory=memory)
    bot.say("Hi")
    if "summary" in memory:
        bot.conversations.set_summary(bot.conversation_id, "Much was said.", Caller())
    monkeypatch.setattr(Renderer, "render", counting)
    assert renderings(lambda: bot.say("Where is the kettle?")) == most
    assert renderings(prefetch) == 1
    start = stored(bot).window.start
    append(bot, *[Message("user", "x" * chance.randrange(20)) for _ in range(550)])
    assert renderings(lambda: bot.say("Hi")) <= 12 and stored(bot).window.start > start


@given(st.lists(st.integers(0, 1000)), st.integers(0, 9000), st.integers(0, 9000))
def test_the_guided_search_finds_what_bisection_finds(sizes, goal, guessed_total):
    totals = list(accumulate(sizes))
    found = _first(list(range(len(totals))), guessed_total, lambda at: totals[at] - goal)
    assert (len(totals) if found is None else found) == bisect_left(totals, goal)
