import random

import pytest

from sessions.caller import Caller
from sessions.errors import Conflict, ContextExceeded
from sessions.prompt.tools.syntax import new_call
from sessions.records import ConversationId, Message
from tests.support.erasure import edit, prefilled
from tests.support.memory import append, backend, lines, rest, stored
from tests.support.tiny import CHATML

SYSTEM = ("system", "You cook.")


def pinned(role, content):
    return Message(role, content, pinned=True)


EXAMPLE = [pinned("user", "Hungry?"), pinned("assistant", "Always.")]
OTHER_EXAMPLE = [pinned("user", "Soup?"), pinned("assistant", "Stew."), pinned("user", "Good.")]


def contents(bot):
    return [message.content for message in bot.stored()]


@pytest.mark.parametrize("seed", range(3))
def test_each_pin_is_in_every_prompt_once_and_in_order(start, seed):
    chance = random.Random(seed)
    bot = start(backend(template=CHATML), prefetch=False)
    bot.put(SYSTEM, *EXAMPLE, settings={"max_length": 16})
    for number in range(40):
        append(bot, *lines(range(100 * number, 100 * number + chance.choice([0, 1, 30]))))
        if number > 5 and chance.random() < 0.3:
            message = chance.choice([each for each in bot.stored() if "Line" in each.content])
            edit(bot, lambda editor, id=message.id: editor.edit(id, {"pinned": True}))
        chat = bot.plan("Hi")
        text, messages = chat.prompt.text, bot.stored()
        pins = [message.content for message in messages if message.pinned]
        assert [text.count(pin) for pin in pins] == [1] * len(pins)
        assert sorted(pins, key=text.index) == pins
        assert chat.dropped_messages == len(messages) + 2 - text.count("<|im_start|>")
        assert bot.say("Hi").prompt_tokens <= 1024 - 16
    assert chat.dropped_messages > 100


def test_pins_cost_no_prefill_when_the_window_moves(start):
    bot = start()
    bot.put(SYSTEM, *EXAMPLE, settings={"max_length": 16})
    for number in range(40):
        rest(bot)
        assert prefilled(bot, f"Line {number:02}, and more") == len("Line 00, and more\nASSISTANT:")
    assert bot.plan("Hi").prompt.text.startswith("You cook.USER: Hungry?\nASSISTANT:Always.\n")


@pytest.mark.slow
@pytest.mark.parametrize("which", [0, 2])
def test_a_tool_call_and_its_results_are_pinned_together(start, which):
    calls = [new_call("tide", "{}", "a"), new_call("wind", "{}", "b")]
    use = [
        Message("assistant", "", tool_calls=calls),
        Message("tool", "High water", tool_call_id="a"),
        Message("tool", "A gale", tool_call_id="b"),
    ]
    use[which] = use[which]._replace(pinned=True)
    bot = start()
    bot.put(SYSTEM, ("user", "Weather?"), *use, *lines(range(100)))
    text = bot.plan("Hi").prompt.text
    assert all(each in text for each in ("tide", "High water", "A gale")) and "Weather" not in text


def test_resume_replaces_the_opening_pins_but_none_made_later(start):
    bot = start()
    bot.put(SYSTEM, *EXAMPLE, resume=True)
    append(bot, pinned("user", "I am allergic."))
    bot.say("Hi")
    history = ["I am allergic.", "Hi", "Fine."]
    before = bot.stored(), stored(bot).window
    bot.put(SYSTEM, *EXAMPLE, resume=True)
    assert (bot.stored(), stored(bot).window) == before
    bot.put(("system", "You bake."), *OTHER_EXAMPLE, ("assistant", "Unpinned"), resume=True)
    assert contents(bot) == ["You bake.", "Soup?", "Stew.", "Good.", *history]
    bot.put(*EXAMPLE, resume=True)
    assert contents(bot) == ["You bake.", "Hungry?", "Always.", *history]
    bot.put(SYSTEM, ("system", "Be brief."), resume=True)
    assert contents(bot) == ["You cook.", "Be brief.", "Hungry?", "Always.", *history]


def test_resume_adds_an_opening_to_a_conversation_that_had_none(start):
    bot = start()
    bot.put(("user", "My first words"))
    edit(bot, lambda editor: editor.edit(editor.last(1)[0].id, {"pinned": True}))
    bot.put(SYSTEM, *EXAMPLE, resume=True)
    bot.put(SYSTEM, *OTHER_EXAMPLE, resume=True)
    assert contents(bot) == ["You cook.", "Soup?", "Stew.", "Good.", "My first words"]


def test_a_pin_made_after_undoing_the_opening_is_not_taken_for_it(start):
    bot = start()
    bot.put(SYSTEM, *EXAMPLE)
    edit(bot, lambda editor: editor.undo())
    append(bot, pinned("user", "Mine"))
    bot.put(SYSTEM, *EXAMPLE, resume=True)
    assert contents(bot) == ["You cook.", "Hungry?", "Always.", "Mine"]


def test_a_fork_and_a_regenerated_reply_keep_their_pins(start):
    bot = start()
    bot.put(SYSTEM, ("user", "Hi"), pinned("assistant", "Hello."))
    bot.say(None, action="regenerate")
    bot.conversations.fork(bot.conversation_id, ConversationId("copy"), None, Caller())
    bot.conversation_id = ConversationId("copy")
    assert [each.content for each in bot.stored() if each.pinned] == ["Fine."]


def test_pins_that_leave_no_room_are_refused_and_nothing_changes(start):
    bot = start()
    bot.put(SYSTEM, pinned("user", "a" * 400), ("user", "b" * 400))
    before = bot.stored()
    changes = [
        lambda: bot.put(SYSTEM, pinned("user", "a" * 800)),
        lambda: bot.put(("system", "s" * 400), resume=True),
        lambda: append(bot, pinned("user", "c" * 400)),
        lambda: edit(bot, lambda editor: editor.edit(before[2].id, {"pinned": True})),
        lambda: edit(bot, lambda editor: editor.edit(before[1].id, {"content": "a" * 10**6})),
    ]
    for change in changes:
        with pytest.raises(ContextExceeded, match="pinned messages, and the reply needs 256"):
            change()
    assert bot.stored() == before


def test_under_a_shorter_context_a_turn_blames_the_pins_and_unpinning_helps(start):
    start().put(SYSTEM, pinned("user", "a" * 300), pinned("user", "b" * 300))
    bot = start(backend(context=256))
    with pytest.raises(ContextExceeded, match="Pin less"):
        bot.say("Hi")
    for message in bot.stored()[1:]:
        edit(bot, lambda editor, id=message.id: editor.edit(id, {"pinned": False}))
    assert bot.say("Hi").dropped_messages == 2


@pytest.mark.parametrize("action", ["continue", "regenerate"])
def test_a_pinned_reply_cannot_grow_until_the_conversation_is_unusable(start, action):
    bot = start(backend(model=lambda tokens, adapter: ord("x"), context=512))
    bot.put(("system", "Go on."), ("user", "Hi"), Message("assistant", "x", pinned=True))
    assert bot.say(None, action=action, max_length=0).finished.reason == "length"
    assert 300 < len(bot.stored()[-1].content) < 384
    with pytest.raises(Conflict, match="Unpin it"):
        bot.say(None, action="continue")
    assert bot.say("Is there still room for a question?", max_length=64).finished.tokens == 64
