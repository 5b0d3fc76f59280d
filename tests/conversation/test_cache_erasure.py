"""Removed text leaves the cache folder, and the next turn still finds its prefix."""

import random
from functools import partial

import pytest

from sessions.backends.loader import load_backend
from sessions.caller import Caller
from sessions.config.settings import ModelSettings
from sessions.engine.kv_cache import slots
from sessions.records import ConversationId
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
    assert not on_disk() and on_disk(PERSONA[1]) == (prefetch and name in REMOVALS)
    list(bot.complete("Evict the slot."))
    bot.engine.close()  # Saves the slots and RAM, and no sweep follows.
    assert not on_disk()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", REMOVALS)
@pytest.mark.parametrize(
    "steps, prefetch", [("remove", False), ("remove restart", True), ("restart remove", True)]
)
def test_the_next_turn_reuses_its_slot_or_the_file_that_prefetch_saves(
    make_bot, on_disk, kind, name, steps, prefetch
):
    bot = confide(make_bot(backend(kind), prefetch=prefetch))
    for step in steps.split():
        if step == "remove":
            REMOVALS[name](bot)
            settle(bot.engine)
            sweep(bot)
        else:
            bot = make_bot(backend(kind), prefetch=steps.endswith("remove"))
    assert not on_disk() and prefilled(bot) < 130 and not bot.backend.wrong_checkpoints


@pytest.mark.parametrize("architecture", ["llama", "qwen35", "gemma3"])
def test_on_llama_cpp_prefetch_saves_the_prefix_before_the_removed_text(
    make_bot, on_disk, tmp_path, architecture
):
    model = write_gguf(tmp_path / "model.gguf", architecture)
    settings = ModelSettings(model=str(model), length=2048, threads=1, flash_attention="on")
    bot = confide(make_bot(load_backend(settings)), max_length=4)
    secret = bot.backend.tokenizer.encode(SECRET)[2:-1]
    bot = make_bot(load_backend(settings), prefetch=True)
    assert on_disk(secret)
    undo(bot)
    settle(bot.engine)
    bot = make_bot(load_backend(settings))
    assert not on_disk(secret)
    assert prefilled(bot, "?", max_length=1) <= 32


@pytest.mark.parametrize("kind", KINDS)
def test_a_regenerate_erases_the_old_reply_and_keeps_the_new(make_bot, on_disk, kind):
    bot = make_bot(backend(kind, says=SECRET))
    bot.put(PERSONA, *HISTORY, tools=TOOLS.tools)
    bot.say("Where is the key?")
    bot = make_bot(backend(kind, says="It is lost for good."))
    assert on_disk()
    bot.say(None, action="regenerate")
    sweep(bot)
    assert not on_disk() and on_disk("It is lost for good")


def test_a_bot_that_sends_its_tools_with_each_turn_keeps_its_prefix(make_bot, on_disk):
    bot = confide(make_bot(prefetch=True), tool_options=TOOLS)
    undo(bot)
    sweep(bot)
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

    bot = confide(make_bot(prefetch=True))
    before = inodes()
    bot.say("A short turn.")
    bot.say(None, action="continue")
    edit(bot, lambda editor: editor.edit(editor.last(1)[0].id, {"metadata": "liked"}))
    bot.say(None, action="regenerate")
    sweep(bot)
    undo(bot)
    settle(bot.engine)
    sweep(bot)
    assert inodes() == before and len(before) == 1


def test_a_fork_keeps_the_text_until_it_loses_it_too(make_bot, on_disk):
    bot = confide(make_bot())
    original, fork = bot.conversation_id, ConversationId("fork")
    bot.conversations.fork(original, fork, None, Caller())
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
    make_bot = partial(make_bot, speculative_decoding=False)  # A rejected draft costs a few tokens.
    bot = make_bot(backend(kind, slots=1))
    bot.put(PERSONA, *HISTORY)
    bot.say("Hello.")
    bot.conversations.fork(bot.conversation_id, ConversationId("fork"), None, Caller())
    for name in ("fork", "room") if deleted == "room" else ("fork",):
        bot.conversation_id = ConversationId(name)
        bot.say(SECRET if name == deleted else "Go on.")
    if restart:
        bot = make_bot(backend(kind, slots=1))
        assert on_disk()
    bot.conversations.delete(ConversationId(deleted), Caller())
    bot = make_bot(backend(kind, slots=1))
    bot.conversation_id = ConversationId(survivor)
    assert not on_disk() and prefilled(bot) < 30


def test_an_undo_keeps_its_prefix_when_the_fork_with_the_rest_is_deleted(make_bot, on_disk):
    confide(make_bot())
    bot = make_bot(prefetch=True, kv_cache_ram=50)
    bot.conversations.fork(bot.conversation_id, ConversationId("fork"), None, Caller())
    settle(bot.engine)
    undo(bot)
    sweep(bot)
    assert on_disk()
    bot.conversations.delete(ConversationId("fork"), Caller())
    assert not on_disk() and prefilled(bot) < 30


def test_a_file_that_had_anothers_prefix_is_made_up_for(make_bot, on_disk):
    bot = confide(make_bot())
    bot.conversation_id = ConversationId("same persona")
    bot.put(PERSONA)
    bot.say("Too short for a file of its own.")
    settle(bot.engine)
    assert not on_disk("Too short")
    bot.conversations.delete(ConversationId("room"), Caller())
    settle(bot.engine)
    assert on_disk("Too short") and not on_disk()


def respond(bot, id, previous, text, instructions=PERSONA[1], store=True):
    body = {"instructions": instructions, "tools": [{"type": "function"} | FUNCTION]}
    fields = {"instructions": instructions, "tool_options": TOOLS, "store": store}
    for event in bot.respond(id, text, body, previous=previous, **fields):
        bot.service.sweeper.work()  # Also while the response is not stored yet.
        reply = event
    settle(bot.engine)
    return reply.prompt_tokens - reply.finished.cached_tokens


@pytest.mark.parametrize("place", ["input", "instructions"])
@pytest.mark.parametrize("is_branch", [False, True])
def test_deleting_a_response_erases_it(make_bot, on_disk, is_branch, place):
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
    bot.service.responses.delete(Caller(), "secret")
    bot = make_bot()
    assert not on_disk()


@pytest.mark.parametrize("seed", range(6))
def test_whatever_is_removed_is_erased(make_bot, on_disk, seed):
    chance, said, names = random.Random(seed), [], set()

    def restarted():
        model = backend([*KINDS][seed % 3], slots=chance.randint(1, 3))
        return make_bot(model, prefetch=chance.random() < 0.5, kv_cache_ram=chance.choice([0, 50]))

    def say(name):
        bot.conversation_id = ConversationId(name)
        said.append(f"<{len(said)}>")
        bot.say(said[-1] + "." * chance.choice([0, 100, 300]))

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
            say(name)
        elif action == "undo":
            say(name)
            undo(bot)
        elif action == "regenerate":
            bot.say(None, action="regenerate")
        elif action == "fork" and (free := sorted({*"abc"} - names)):
            bot.conversations.fork(bot.conversation_id, ConversationId(free[0]), None, Caller())
            names.add(free[0])
            say(free[0])
        elif action == "delete":
            DELETIONS["delete"](bot)
            names.remove(name)
        elif action == "restart":
            bot = restarted()
        if chance.random() < 0.5:
            sweep(bot)
            text = "".join(stored_text())
            assert not [word for word in said if word not in text and on_disk(word)], step
