import pytest

from tests.support.erasure import TOOLS
from tests.support.memory import backend, lines


@pytest.mark.parametrize("tools", [[], TOOLS.tools], ids=["one step", "several steps"])
@pytest.mark.parametrize("context, expected", [("", "@"), ("Mail me @ noon.", "#")])
def test_the_repetition_penalty_spares_only_what_was_recalled(start, tools, context, expected):
    bot = start(backend(model=lambda tokens, adapter: {ord("@"): 10, ord("#"): 9.5}, context=2048))
    bot.put(("user", "My cat is called @."), *lines(range(90)), memory={"recall": 99}, tools=tools)
    reply = bot.say("My cat?", context, temperature=0, max_length=1, repetition_penalty=1.15)
    assert reply.recalled and reply.finished.text == expected
