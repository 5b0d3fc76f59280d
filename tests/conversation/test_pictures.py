"""A picture is computed once, on every kind of KV cache."""

import threading
from dataclasses import replace
from itertools import groupby

import pytest

from sessions.caller import Caller
from sessions.engine.kv_cache.key import CacheKey
from sessions.errors import CannotSee, ContextExceeded
from sessions.pictures.tiles import Tile, is_text
from sessions.records import ConversationId, Message
from tests.support.engine import settle
from tests.support.erasure import KINDS, PERSONA, edit, sweep, undo
from tests.support.pictures import ScriptedVision, picture
from tests.support.scripted import ScriptedBackend
from tests.support.server import eventually

RED, BLUE = picture("red"), picture("blue")


def seeing(kind="full", **options):
    """Each letter of its replies depends on all that is in the slot."""
    backend = ScriptedBackend(**KINDS[kind], **options)
    backend.vision = ScriptedVision()
    return backend


def tiles_computed(bot):
    return sum(bool(chunk.tile) for step, _ in bot.backend.steps for chunk in step)


def show(bot, *pictures):
    edit(bot, lambda editor: len(editor.append([Message("user", "", images=pictures)])))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("context", ["", "It is noon."])
def test_once_through_turns_an_undo_and_a_restart(make_bot, cheap_drafts, kind, context):
    def talk(bot, text, **fields):
        return bot.say(text, context, max_length=6, temperature=0, **fields).finished.text

    bot = make_bot(seeing(kind))
    bot.put(PERSONA)
    talk(bot, "Look.", images=[RED, BLUE], repetition_penalty=1.2, dry_multiplier=1)
    talk(bot, "And?")
    undo(bot)
    talk(bot, "So?")
    assert len(bot.backend.vision.encoded) == tiles_computed(bot) == 4
    bot = make_bot(seeing(kind))
    warm = talk(bot, "Well?")
    assert not tiles_computed(bot) and not bot.backend.wrong_checkpoints
    undo(bot)
    bot = make_bot(seeing(kind), kv_cache_disk=0)
    assert talk(bot, "Well?") == warm and tiles_computed(bot) == 4


def test_no_key_is_shared_within_a_tile():
    red, blue = (list(Tile(each, 0, 40).cells) for each in (RED, BLUE))
    assert red != blue and not any(map(is_text, red))
    keys = [CacheKey.of("", [1, 2, *cells, 3]) for cells in (red, red[:9] + blue[9:])]
    assert keys[0].common_prefix(keys[1]) == 2 and keys[0].common_prefix(keys[0]) == 43


def test_another_picture_or_another_key_shares_nothing(make_bot):
    bot, replies = make_bot(seeing()), []
    for owner, shown in (("default", RED), ("default", BLUE), ("bob", RED)):
        bot.conversation_id = ConversationId("room", owner)
        bot.put(PERSONA)
        replies.append(bot.say("Look.", images=[shown], max_length=9).finished.text)
    assert replies[0] == replies[2] != replies[1] and len(bot.backend.vision.encoded) == 6


@pytest.mark.parametrize("kind", KINDS)
def test_an_appended_picture_is_prefetched_and_encoded_once(make_bot, quick_idle, kind):
    bot = make_bot(seeing(kind), prefetch=True)
    bot.put(PERSONA)
    show(bot, RED)
    eventually(lambda: tiles_computed(bot) == 2, 20)
    settle(bot.engine)
    reply = bot.say("Hi", max_length=2)
    assert reply.prompt_tokens - reply.finished.cached_tokens < 16
    bot.put(("system", "Another persona."), resume=True)
    bot.say("Hi", max_length=2)
    assert (tiles_computed(bot), len(bot.backend.vision.encoded)) == (4, 2)


def test_pictures_count_in_the_window_without_the_encoder(make_bot):
    bot = make_bot(seeing(context=512))
    bot.put(PERSONA)
    for _ in range(5):
        show(bot, RED)
    chat = bot.plan("Hi", max_length=9)
    assert chat.dropped_messages == 4 and len(chat.prompt.tiles) == 2
    with pytest.raises(ContextExceeded):
        bot.say("Hi", images=[BLUE] * 7)
    assert not bot.backend.vision.encoded


def test_a_stream_goes_on_between_the_tiles(make_bot):
    bot = make_bot(seeing(context=16384))
    bot.put(PERSONA)
    stop = threading.Event()

    def stream():
        for _ in bot.complete("Go", max_length=0, stream=True):
            if stop.is_set():
                break

    (other := threading.Thread(target=stream)).start()
    eventually(lambda: len(bot.backend.steps) > 9)
    bot.say("Look.", images=[picture(size=(192, 48))], max_length=1)
    stop.set()
    other.join()
    runs = groupby(bot.backend.steps, lambda step: bool(step[0][0].tile))
    assert [len(list(run)) for is_tile, run in runs if is_tile] == [1] * 6


def test_a_failed_encoder_fails_only_its_turn(make_bot, monkeypatch):
    bot = make_bot(seeing())
    bot.put(PERSONA)
    with monkeypatch.context() as patch, pytest.raises(Exception, match="Nothing was stored"):
        patch.setattr(bot.backend.vision, "encode", lambda *_: 1 / 0)
        bot.say("Look.", images=[RED])
    assert bot.say("Look.", images=[RED], max_length=2).finished.text


def test_a_blind_model_refuses_a_new_picture_and_skips_an_old_one(make_bot):
    bot = make_bot(seeing())
    bot.put(PERSONA)
    bot.say("Look.", images=[RED], max_length=2)
    bot = make_bot()
    assert "USER: [picture] Look.\n" in bot.plan("Hi").prompt.text
    for send in (lambda: bot.say("Hi", images=[RED]), lambda: show(bot, BLUE)):
        with pytest.raises(CannotSee):
            send()
    assert len(bot.stored()) == 3


def test_erasing_its_last_message_erases_a_picture_from_every_file(
    make_bot, quick_idle, on_disk, tmp_path
):
    def is_stored():
        return any(RED.data[-80:] in file.read_bytes() for file in (tmp_path / "data").iterdir())

    cells = Tile(RED, 0, 40).cells
    bot = make_bot(seeing())
    bot.put(PERSONA)
    bot.say("Look.", images=[RED], max_length=2)
    fork = replace(bot.conversation_id, uuid="fork")
    bot.conversations.fork(bot.conversation_id, fork, None, Caller())
    eventually(lambda: on_disk(cells), 20)
    undo(bot)
    assert bot.service.store.picture("default", RED.id).data == RED.data and is_stored()
    bot.conversations.delete(fork, Caller())
    sweep(bot)
    bot.service.store.erase_now()
    eventually(lambda: not (on_disk(cells) or is_stored()), 20)
