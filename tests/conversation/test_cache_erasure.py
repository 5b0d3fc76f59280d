"""Removed text leaves the cache folder, and the prefix before it is not prefilled again."""

import random

import pytest

from sessions.backends.loader import load_backend
from sessions.config.settings import ModelSettings
from sessions.conversation.responses.chains import ResponseRequest
from sessions.conversation.upkeep.cache_sweeper import CacheSweeper
from sessions.engine.kv_cache import slots
from sessions.params.sampling import DEFAULT_PARAMS
from sessions.records import ConversationId, Message
from tests.support.engine import settle
from tests.support.erasure import (
    DELETIONS,
    FUNCTION,
    HISTORY,
    KINDS,
    PADDING,
    PERSONA,
    REMOVALS,
    SECRET,
    TOOLS,
    backend,
    confide,
    edit,
    ending_in_a_kill,
    prefilled,
    sweep,
    undo,
)
from tests.support.tiny_gguf import write_gguf

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_idle")]


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("name", REMOVALS | DELETIONS)
def test_removed_text_leaves_the_files_and_never_returns(make_bot, on_disk, name, prefetch):
    bot = confide(make_bot(backend("recurrent", slots=1), prefetch=prefetch))
    assert on_disk()
    (REMOVALS | DELETIONS)[name](bot)
    sweep(bot)
    assert not on_disk() and on_disk(PERSONA[1]) == (name in REMOVALS)
    list(bot.complete("Evict the slot."))
    bot.engine.close()  # Saves the slots and RAM, and no sweep follows.
    assert not on_disk()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "name, steps, settings",
    [
        ("undo", "remove restart", {}),
        ("undo", "restart remove restart", {"kv_cache_ram": 0}),
        ("edit", "remove kill", {"prefetch": True}),
        ("delete a message", "restart remove", {}),
        ("replace", "restart remove restart", {}),
    ],
)
def test_the_next_turn_costs_no_more_than_with_no_erasure(
    make_bot, on_disk, tmp_path, monkeypatch, kind, name, steps, settings
):
    def next_turn_cost():
        bot = confide(make_bot(backend(kind), **settings))
        for step in steps.split():
            if step == "remove":
                REMOVALS[name](bot)
                sweep(bot)
                continue
            if step == "kill":
                with ending_in_a_kill(tmp_path, bot):
                    pass
            bot = make_bot(backend(kind), **settings | {"prefetch": False})
        result = on_disk(), prefilled(bot)
        assert not bot.backend.wrong_checkpoints
        DELETIONS["delete"](bot)
        return result

    is_on_disk, cost = next_turn_cost()
    monkeypatch.setattr(CacheSweeper, "sweep", lambda _: None)
    was_on_disk, old_cost = next_turn_cost()
    assert was_on_disk and not is_on_disk
    assert cost <= old_cost < len(PERSONA[1])


@pytest.mark.parametrize("architecture", ["llama", "qwen35", "gemma3"])
def test_on_llama_cpp_the_file_is_cut_before_the_removed_text(
    make_bot, on_disk, tmp_path, architecture
):
    model = write_gguf(tmp_path / "model.gguf", architecture)
    settings = ModelSettings(model=str(model), length=2048, threads=1, flash_attention="on")
    bot = confide(make_bot(load_backend(settings)), max_length=4)
    secret = bot.backend.tokenizer.encode(SECRET)[2:-1]
    bot = make_bot(load_backend(settings))
    assert on_disk(secret)
    undo(bot)
    bot = make_bot(load_backend(settings))
    assert not on_disk(secret)
    assert prefilled(bot, "?", max_length=1) <= 32


@pytest.mark.parametrize("kind", KINDS)
def test_a_regenerate_erases_the_old_reply_and_keeps_the_new(make_bot, on_disk, kind):
    bot = make_bot(backend(kind, says=SECRET))
    bot.put(PERSONA, *HISTORY)
    bot.say("Where is the key?", tool_options=TOOLS)
    bot = make_bot(backend(kind, says="It is lost for good."))
    assert on_disk()
    bot.say(None, action="regenerate", tool_options=TOOLS)
    sweep(bot)
    assert not on_disk() and on_disk("It is lost for good")


@pytest.mark.parametrize("steps", ["remove restart", "restart remove"])
def test_a_bot_that_sends_its_tools_with_each_turn_keeps_its_prefix(make_bot, on_disk, steps):
    bot = confide(make_bot(), tool_options=TOOLS)
    for step in steps.split():
        if step == "remove":
            undo(bot)
            sweep(bot)
        else:
            bot = make_bot()
    assert not on_disk() and prefilled(bot, tool_options=TOOLS) < 30


def test_a_replaced_system_prompt_and_replaced_tools_are_erased(make_bot, on_disk):
    bot = make_bot()
    tools = [{"type": "function", "function": {"name": "open", "description": "The safe is 1234"}}]
    bot.put(("system", PERSONA[1] + SECRET), tools=tools)
    bot.say("Hi")
    bot = make_bot()
    assert on_disk() and on_disk("The safe is 1234")
    bot.put(resume=True, tools=[])
    sweep(bot)
    assert not on_disk("The safe is 1234")
    bot.say("Hi")
    settle(bot.engine)
    assert on_disk()
    bot.put(PERSONA, resume=True)
    sweep(bot)
    assert not on_disk()


def test_changes_that_remove_no_cached_text_rewrite_no_file(make_bot, tmp_path):
    def inodes():
        return [path.stat().st_ino for path in tmp_path.glob("cache/state/*/*")]

    bot = confide(make_bot())
    before = inodes()
    bot.say("A short turn.")
    bot.say(None, action="continue")
    edit(bot, lambda editor: editor.edit(editor.last(1)[0].id, {"metadata": "liked"}))
    bot.say(None, action="regenerate")
    sweep(bot)
    undo(bot)
    sweep(bot)
    bot.put(*[message[:2] for message in bot.stored()])
    sweep(bot)
    assert inodes() == before and len(before) == 1


def test_a_fork_keeps_the_text_until_it_loses_it_too(make_bot, on_disk):
    bot = confide(make_bot())
    original, fork = bot.conversation_id, ConversationId("fork")
    bot.conversations.fork(original, fork, None, bool)
    bot.conversation_id = fork
    bot.say("Go on.")
    bot.conversation_id = original
    undo(bot)
    bot = make_bot()
    bot.conversation_id = fork
    assert on_disk() and prefilled(bot) < 30
    for _ in range(3):
        undo(bot)
    sweep(bot)
    assert not on_disk()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("deleted, survivor", [("room", "fork"), ("fork", "room")])
def test_deleting_one_of_two_forks_leaves_the_other_its_prefix(
    make_bot, on_disk, monkeypatch, kind, restart, deleted, survivor
):
    monkeypatch.setattr(slots, "IDLE_SECONDS", 60)  # The fork takes over an unsaved slot.
    bot = make_bot(backend(kind, slots=1))
    bot.put(PERSONA, *HISTORY)
    bot.say("Hello.")
    bot.conversations.fork(bot.conversation_id, ConversationId("fork"), None, bool)
    for name in ("fork", "room") if deleted == "room" else ("fork",):
        bot.conversation_id = ConversationId(name)
        bot.say(SECRET if name == deleted else "Go on.")
    if restart:
        bot = make_bot(backend(kind, slots=1))
        assert on_disk()
    bot.conversations.delete(ConversationId(deleted))
    bot = make_bot(backend(kind, slots=1))
    bot.conversation_id = ConversationId(survivor)
    assert not on_disk() and prefilled(bot) < 30


def test_an_undo_keeps_its_prefix_when_the_fork_with_the_rest_is_deleted(make_bot, on_disk):
    confide(make_bot())
    bot = make_bot(prefetch=True, kv_cache_ram=50)
    bot.conversations.fork(bot.conversation_id, ConversationId("fork"), None, bool)
    settle(bot.engine)
    undo(bot)
    sweep(bot)
    assert on_disk()
    bot.conversations.delete(ConversationId("fork"))
    assert not on_disk() and prefilled(bot) < 30


def test_a_file_that_had_anothers_prefix_is_made_up_for(make_bot, on_disk):
    bot = confide(make_bot())
    bot.conversation_id = ConversationId("same persona")
    bot.put(PERSONA)
    bot.say("Too short for a file of its own.")
    settle(bot.engine)
    assert not on_disk("Too short")
    bot.conversations.delete(ConversationId("room"))
    settle(bot.engine)
    assert on_disk("Too short") and not on_disk()


def respond(bot, id, previous, text, instructions=PERSONA[1], store=True):
    request = ResponseRequest(
        id=id,
        owner="default",
        runner=bot.runner,
        previous=previous,
        instructions=instructions,
        input=[Message("user", text)],
        params=bot.runner.params.resolve(DEFAULT_PARAMS),
        tool_options=TOOLS,
        store=store,
        describe=lambda _: {
            "instructions": instructions,
            "tools": [{"type": "function"} | FUNCTION],
        },
    )
    for event in bot.service.responses.respond(request, bool):
        bot.service.sweeper.sweep()  # Also while the response is not stored yet.
        reply = event
    settle(bot.engine)
    return reply.prompt_tokens - reply.finished.cached_tokens


@pytest.mark.parametrize("place", ["input", "instructions"])
@pytest.mark.parametrize("is_branch", [False, True])
def test_deleting_a_response_erases_it_and_keeps_the_chain(make_bot, on_disk, is_branch, place):
    bot = make_bot()
    respond(bot, "first", None, "Hello.")
    if is_branch:
        respond(bot, "second", "first", "Go on.")
    if place == "input":
        respond(bot, "secret", "first", SECRET + PADDING)
    else:
        respond(bot, "secret", "first", "Well?", instructions=PERSONA[1] + SECRET + PADDING)
    bot = make_bot()
    sweep(bot)
    assert on_disk()
    bot.service.responses.delete("default", "secret")
    bot = make_bot()
    assert not on_disk()
    assert place == "instructions" or respond(bot, "next", "first", "Well?") < 30


def test_what_unstored_requests_leave(make_bot, on_disk):
    bot = make_bot()
    respond(bot, "first", None, "Hello.")
    respond(bot, "", "first", SECRET + PADDING, store=False)
    respond(bot, "", None, "Unstored and alone" + PADDING, store=False)
    list(bot.complete("A raw prompt"))
    bot = make_bot()
    assert on_disk()
    bot.service.responses.delete("default", "first")
    bot.service.close()
    assert not on_disk() and on_disk("Unstored and alone") and on_disk("A raw prompt")


@pytest.mark.parametrize("seed", range(6))
def test_whatever_is_removed_is_erased_and_the_rest_stays_cached(make_bot, on_disk, seed):
    chance, said, names = random.Random(seed), [], set()

    def restarted():
        model = backend([*KINDS][seed % 3], slots=chance.randint(1, 3))
        return make_bot(model, prefetch=chance.random() < 0.5, kv_cache_ram=chance.choice([0, 50]))

    def say(name):
        bot.conversation_id = ConversationId(name)
        said.append(f"<{len(said)}>")
        return prefilled(bot, said[-1] + "." * chance.choice([0, 100, 300])) - len(
            bot.stored()[-2].content
        )

    def stored_text():
        for name in names:
            with bot.service.store.history(ConversationId(name)) as history:
                yield from (message.content for message in history.page(None, -1))

    bot = restarted()
    for step in range(40):
        name = chance.choice("abc")
        bot.conversation_id = ConversationId(name)
        action = chance.choice(["say", "say", "undo", "regenerate", "fork", "delete", "restart"])
        if name not in names:
            bot.put(PERSONA, *HISTORY)
            names.add(name)
            say(name)
        elif action == "say":
            assert say(name) < 40, step
        elif action == "undo":
            say(name)
            undo(bot)
        elif action == "regenerate":
            bot.say(None, action="regenerate")
        elif action == "fork" and (free := sorted({*"abc"} - names)):
            bot.conversations.fork(bot.conversation_id, ConversationId(free[0]), None, bool)
            names.add(free[0])
            assert say(free[0]) < 40, step
        elif action == "delete":
            DELETIONS["delete"](bot)
            names.remove(name)
        elif action == "restart":
            bot = restarted()
        if chance.random() < 0.5:
            sweep(bot)
            text = "".join(stored_text())
            assert not [word for word in said if word not in text and on_disk(word)], step
