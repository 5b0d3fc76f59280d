from itertools import pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sessions.errors import ContextExceeded
from sessions.prompt.context_window import window_key
from sessions.records import Affixes
from sessions.store.history import History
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


def test_the_start_survives_a_restart_and_is_worked_out_anew_when_things_change(small):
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


EVERY_AFFIX_SET = Affixes(
    prefix="p'",
    infix="i\n",
    suffix="«s»",
    end="e",
    system_prefix="[",
    system_suffix="]",
    system_in_user=True,
    stop=("x",),
)


@pytest.mark.parametrize(
    ("affixes", "overflow", "released_key"),
    [
        (None, "truncate", "650d23a950a0cdbb7985f191c2c4ad47"),
        (None, "error", "398c77f9033d1677423b692186a81b36"),
        (Affixes(), "truncate", "86c8712ab930a44a47c932bcaf6cebbb"),
        (EVERY_AFFIX_SET, "truncate", "fe41778889cf19669c596ce85fe9ec6c"),
    ],
)
def test_window_keys_are_those_that_release_d458334_stored(affixes, overflow, released_key):
    assert window_key("model", affixes, overflow) == released_key
