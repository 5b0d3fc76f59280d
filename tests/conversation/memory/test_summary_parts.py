"""What becomes of a summary when its messages, its speakers or the system prompt change."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sessions.caller import Caller
from sessions.conversation.memory.attribution import Attribution
from sessions.records import Message
from sessions.store.speakers import Who
from sessions.summary import Part, Summary, edited_summary
from tests.support.database import run
from tests.support.erasure import edit
from tests.support.memory import append, backend, lines, rest, stored
from tests.support.scripted import EOS

SYSTEM = ("system", "You are a cook. Boss has gout.")
MEMORY = {"summary": 150}


def noting(tokens, adapter):
    """It lists each `X has Y.` that it can see, and each speaker's `I have Y.`"""
    prompt, _, said = bytes(tokens).decode().rpartition("ASSISTANT:")
    facts = re.findall(r"(\w+)(?: has|: I have) (\w+)\.", prompt)
    reply = "\n".join(f"- {who} has {what}." for who, what in facts) or "-"
    return ord(reply[len(said)]) if len(said) < len(reply) else EOS


def has(name, thing):
    return Message("user", f"I have {thing}.", name)


def summary(bot):
    rest(bot)
    conversation = stored(bot)
    return (conversation.next_summary or conversation.summary).text


def set_summary(bot, text):
    bot.conversations.set_summary(bot.conversation_id, text, Caller())


@pytest.fixture
def room(start):
    bot = start(backend(model=noting), speculative_decoding=False, prefetch=False)
    opening = [Message("user", "Good morning", "Ann"), has("Bob", "hives"), has("Eve", "fleas")]
    bot.put(SYSTEM, *opening, *lines(range(30), "Cy"), memory=MEMORY, settings={"max_length": 4})
    append(bot, has("Ann", "cats"), *lines(range(30), "Cy"))
    rest(bot)
    bot.say("Hi")
    return bot


def test_each_fact_stays_with_its_speaker_and_none_is_from_the_system_prompt(room):
    assert summary(room) == "- Bob has hives.\n- Eve has fleas.\n- Ann has cats."
    room.put(("system", "You are a baker."), resume=True)
    assert (
        summary(room).startswith("- Bob has hives.") and "gout" not in room.plan("Hi").prompt.text
    )


@pytest.mark.slow
@pytest.mark.parametrize("instruction", ["", "Sum up."])
def test_erasing_a_speaker_keeps_the_others_facts_however_old(room, instruction):
    room.put(memory={"instruction": instruction}, resume=True)
    for _ in range(3):  # More than the eight contexts that a backlog reaches back.
        append(room, *lines(range(400), "Cy"))
        rest(room)
    room.say("Hi")
    room.service.speaker_erasure.erase(Who("name", "Eve"), Caller())
    assert "fleas" not in str(stored(room))
    assert summary(room) == "- Bob has hives.\n- Ann has cats."
    assert "- Bob has hives." in room.plan("Hi").prompt.text


def test_an_edit_leaves_the_users_lines_and_mends_the_models(room):
    set_summary(room, "Bob likes rum.\n\n- Bob has hives.\nSo does Eve. Cy does not.")
    edit(room, lambda editor: editor.edit(room.stored()[2].id, {"content": "I have mumps."}))
    assert "hives" not in str(stored(room))
    assert summary(room).startswith("Bob likes rum.\n\n- Bob has mumps.\n- Eve has fleas.\n")
    assert "\nSo does Eve. Cy does not." in summary(room)


def test_erasing_a_speaker_takes_only_her_sentences_out_of_the_users_text(room):
    set_summary(room, "Bob likes rum. So does eve. Steve does not.")
    room.service.speaker_erasure.erase(Who("name", "Eve"), Caller())
    assert summary(room).startswith("Bob likes rum. Steve does not.")


@pytest.mark.parametrize(
    "name, text",
    [
        ("太郎", "太郎は糖尿病です。Rum is low."),
        ("Dr. Eve", "Dr. Eve has fleas. Rum is low."),
        ("Eve", "Eve lives at 4 St. Mary Road. She is ill.\nRum is low."),
    ],
)
def test_all_that_the_user_wrote_about_her_goes(name, text):
    assert edited_summary(text, 0, []).without_mentions(name).text == "Rum is low."


def test_the_parts_survive_an_export_and_an_edited_text_wins(room, start, tmp_path):
    set_summary(room, "Mine.\n- Bob has hives.")
    expected = stored(room).summary
    room.service.close()
    record = json.loads(run(tmp_path / "data", "export").stdout)
    for text, wanted in (
        (expected.text, expected),
        ("Other.", Summary.of_unknown_origin("Other.", expected.end)),
    ):
        record["summary"]["text"] = text
        (tmp_path / "file").write_text(json.dumps(record))
        run(tmp_path / "data", "import", tmp_path / "file", "--if-taken", "replace")
        bot = start(memory={"summary": 0})
        assert stored(bot).summary == wanted
        bot.service.close()


@pytest.mark.parametrize(
    "line, corrected",
    [
        ("- Ann said that she is allergic to walnuts.", "- bob: I am allergic to walnuts."),
        ("- ann: I am allergic to walnuts.", "- bob: I am allergic to walnuts."),
        ("- Bob has a walnut allergy.", None),
        ("- Bob moved to Oslo.", None),
        ("- Ann is cheerful.", None),
        ("- Anna is allergic to walnuts.", None),
    ],
)
def test_a_fact_under_the_wrong_name_becomes_a_quote(line, corrected):
    said = ["ann: Good morning", "bob: I am allergic to walnuts.", "ann: Bob moved to Oslo."]
    messages = [Message("user", each[5:], each[:3]) for each in said]
    assert Attribution(messages).corrected(line) == (corrected or line)


TEXTS = st.lists(st.sampled_from(["- A.", "- B. C.", "Mine.", "", " "]), max_size=6).map("\n".join)


@given(TEXTS, st.integers(0, 30), st.lists(st.integers(0, 9), max_size=3))
def test_the_users_lines_survive_any_change_and_any_budget(text, budget, changed):
    old = Summary((Part("- A.", range(5)), Part("- B. C.", range(5, 10))), 10)
    edited = edited_summary(text, 10, [old])
    assert edited.text == text
    later = edited.after_change(changed, 10).with_part(Part("- D.", range(10, 20)))
    kept = later.fitted(lambda each: len(each) <= budget).text
    assert kept.count("Mine.") == text.count("Mine.") and kept.endswith("- D.")
    assert not ("- A." in kept and any(position < 5 for position in changed))
