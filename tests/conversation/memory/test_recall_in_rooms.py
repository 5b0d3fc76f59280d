"""What a query in a room recalls, though each one has the bot's name."""

import pytest

from sessions.conversation.memory.topic import topic_of
from sessions.params.sampling import DEFAULT_PARAMS
from sessions.prompt.renderer import FixedParts
from sessions.records import INHERITED, Message
from sessions.store.search.ranking import Search
from tests.support.memory import append, backend, lines

CHATTER = [
    Message("user", text, "ann")
    for text in ("Cook, good morning", "Cook, see you later, and thanks a lot", "Cookie time")
]
FACTS = [
    Message("user", "My cabin is on deck four.", "bob"),
    *lines(range(5), "ann"),
    Message("user", "Sorry, my cabin is on deck nine. The cabin, I mean.", "bob"),
]


def room(start, persona):
    bot = start(backend(context=2048), prefetch=False)
    history = [*CHATTER * 7, *FACTS, *lines(range(80), "ann")]
    bot.put(("system", persona), *history, memory={"recall": 400})
    return bot


@pytest.mark.parametrize(
    "query", ["Cook, thanks", "thanks, cook!", "@Cook good morning", "cook: see you later"]
)
def test_the_bots_name_and_small_talk_recall_nothing(start, query):
    assert (
        not room(start, "You are Cook, a ship's cook.").plan(query, name="bob").retrieved.recalled
    )


def test_a_name_that_the_persona_lacks_is_learned_from_the_queries(start):
    bot = room(start, "Answer briefly.")
    for text in ("Cook, is it hot?", "cook: any soup?"):
        append(bot, Message("user", text, "bob"), Message("assistant", "Yes."))
    assert not bot.plan("Cook, thanks", name="bob").retrieved.recalled
    assert bot.plan("Cook, where is my cabin?", name="bob").retrieved.recalled


def test_the_name_is_still_a_word_in_the_rest_of_the_query():
    query = Message("user", "Cook, who can cook?", "bob")
    fixed = FixedParts(INHERITED, [Message("system", "You are Cook.")], (), DEFAULT_PARAMS)
    assert topic_of(fixed, [query]) == " , who can cook?"


def test_a_correction_follows_what_it_corrects(start):
    text = room(start, "You are Cook.").plan("Cook, where is my cabin?", name="bob").prompt.text
    assert 0 < text.index("deck four") < text.index("deck nine")


def test_a_search_still_finds_small_talk(start):
    bot = room(start, "You are Cook.")
    with bot.service.store.history(bot.conversation_id) as history:
        assert next(history.ranked(Search("morning"))).content == "Cook, good morning"
