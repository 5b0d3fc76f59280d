"""A stored conversation keeps to its share of the KV cache, unless it asks for more."""

import pytest

from sessions.backends.capacity import Capacity
from sessions.errors import ContextExceeded
from tests.support.engine import settle
from tests.support.scripted import ScriptedBackend, reciting

LINES = [("user", f"{n:03} " + "x" * 90) for n in range(30)]


@pytest.fixture
def bot(make_bot, quick_idle):
    capacity = Capacity(1024, 4096, 4096, is_shared=True)
    return make_bot(ScriptedBackend(reciting(b" Fine."), capacity=capacity), prefetch=True)


def test_the_window_is_the_share_and_a_request_gets_the_whole_context(bot):
    bot.put(*LINES)
    assert bot.say("Hi").prompt_tokens < 1024
    with pytest.raises(ContextExceeded, match="`context_length`"):
        bot.say("y" * 2000)
    assert list(bot.complete("y" * 4000))[-1].prompt_tokens == 4000


@pytest.mark.parametrize(
    "setup, fields",
    [
        ({"settings": {"context_length": 10**6}}, {}),
        ({}, {"context_length": 4000}),
        ({"overflow": "error"}, {}),
    ],
)
def test_a_longer_context_holds_more_and_is_prefetched(bot, setup, fields):
    bot.put(*LINES, **setup)
    assert bot.say("Hi", **fields).prompt_tokens > 3000
    settle(bot.engine)
    assert bot.say("Hi", **fields).finished.cached_tokens > 3000


def test_raising_it_brings_old_messages_back(bot):
    bot.put(*LINES)
    bot.say("Hi")
    assert "000 x" not in bot.plan("Hi").prompt.text
    bot.put(settings={"context_length": 4096}, resume=True)
    assert "000 x" in bot.plan("Hi").prompt.text


@pytest.mark.parametrize("fields, total", [({}, 1024), ({"context_length": 2000}, 2000)])
def test_an_endless_reply_ends_with_the_conversations_context(bot, fields, total):
    bot.backend.model = lambda tokens, adapter: ord("x")
    bot.put()
    reply = bot.say("Hi", max_length=0, **fields)
    assert reply.prompt_tokens + reply.finished.tokens == total
