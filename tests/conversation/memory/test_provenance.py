import pytest

from sessions.caller import Caller
from sessions.records import ConversationId
from tests.support.erasure import TOOLS
from tests.support.memory import CAT, backend, lines


def uniform(tokens, adapter):
    return dict.fromkeys(b"abcdefghijklmnopqrstuvwxyz", 0.0)


@pytest.mark.parametrize("tools", [[], TOOLS.tools], ids=["one step", "several steps"])
def test_the_stored_seed_reproduces_the_reply(start, tools):
    bot = start(backend(model=uniform))
    bot.put(tools=tools, settings={"max_length": 20})
    text = bot.say("Hi").finished.text
    seed = bot.stored()[-1].provenance["seed"]
    assert bot.say(None, action="regenerate").finished.text != text
    assert bot.say(None, action="regenerate", seed=seed).finished.text == text
    assert bot.stored()[-1].provenance["seed"] == seed


def test_it_names_what_shaped_the_reply_and_follows_it_into_a_fork(start):
    bot = start(backend(adapters=["x"]), model_name="chef", generation={"top_k": 7})
    settings = {"stop": ["secret"], "template_vars": {"persona": "secret"}}
    bot.put(("user", CAT), *lines(range(60)), memory={"recall": 90}, settings=settings)
    reply = bot.say(
        "My cat?",
        lora="x",
        stop=["END"],
        temperature=0,
        seed=5,
        logit_bias=dict.fromkeys(range(200), 0),
    )
    bot.conversations.fork(bot.conversation_id, ConversationId("copy"), None, Caller())
    for bot.conversation_id in (ConversationId("room"), ConversationId("copy")):
        messages = bot.stored()
        assert messages[-1].provenance == {
            "model": "chef",
            "adapter": "x",
            "seed": 5,
            "params": {
                "max_length": 256,
                "temperature": 0,
                "top_k": 7,
                "top_p": 0.9,
                "min_p": 0,
                "repetition_penalty": 1.0,
                "stop": ["END"],
                "logit_bias": "(too long to store)",
            },
            "from_request": ["temperature", "seed", "stop", "logit_bias", "lora"],
            "window_start": messages[reply.dropped_messages].id,
            "recalled": [messages[0].id],
        }


def test_a_window_that_starts_at_the_query_is_named_by_the_querys_id(start):
    bot = start()
    bot.put(("system", "You cook."))
    assert bot.say("Hi").query_id == bot.stored()[-1].provenance["window_start"]
