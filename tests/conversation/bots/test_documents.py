import pytest
from hypothesis import given
from hypothesis import strategies as st

from sessions.caller import Caller
from sessions.store.bots.passages import split
from tests.support.embeddings import MINILM
from tests.support.engine import settle
from tests.support.erasure import KINDS, backend
from tests.support.inn import FAQ
from tests.support.server import eventually

LINES = st.sampled_from(
    ["", "# A", "## B c", "===", "```", "Why?", "word " * 90, "字" * 400, "- x"]
)


@given(st.lists(LINES, max_size=20))
def test_splitting_keeps_every_line_and_bounds_each_passage(lines):
    numbered = [f"{line} n{n}n" if line[:1] not in "=`" else line for n, line in enumerate(lines)]
    passages = split("title", "\n".join(numbered))
    everything = " ".join(each.labelled for each in passages).replace(" ", "")
    assert all(f"n{n}n" in everything for n, line in enumerate(lines) if line[:1] not in "=`")
    assert all(len(each.text.encode()) <= 1800 for each in passages)


def test_headings_in_code_are_text_and_a_question_stays_with_its_answer():
    text = "Setup\n=====\n\nHow do I start it?\n\n```sh\n# first\n\nmake run\n```\n"
    [passage] = split("guide", text)
    assert passage.heading == "Setup"
    assert passage.text == "How do I start it?\n```sh\n# first\n\nmake run\n```"


@pytest.mark.parametrize("kind", KINDS)
def test_a_turn_after_a_pause_computes_only_its_own_text(make_inn, quick_idle, kind):
    inn = make_inn(backend(kind), prefetch=True)
    inn.put_bot(system="You are Mira. " * 30, memory={"documents": 200})
    inn.put_document(FAQ)
    inn.put_room()
    for query in ("Is there a ghost?", "When is supper?", "Do you take silver?"):
        own = inn.prompt(query).rpartition("USER:")[2]
        settle(inn.service.models.default.chat.engine)
        reply = inn.say(query)
        assert reply.sources and reply.prompt_tokens - reply.finished.cached_tokens <= len(own) + 48


@pytest.mark.parametrize("removal", ["document", "persona"])
def test_removed_text_is_in_no_cache_file(make_inn, quick_idle, on_disk, removal):
    inn = make_inn(backend())
    inn.put_bot(system="The old persona. " * 20)
    inn.put_document(FAQ)
    inn.put_room()
    assert inn.say("Is there a ghost?").sources
    eventually(lambda: on_disk("The old persona"))
    assert not on_disk("rattles chains")
    if removal == "document":
        inn.service.bots.delete_document("Mira", "faq", Caller())
        assert not inn.say("Is there a ghost?").sources
    else:
        inn.put_bot(system="The new persona.")
        inn.service.sweeper.work()
        eventually(lambda: not on_disk("The old persona"), 20)


@pytest.mark.slow
def test_an_embedding_model_finds_what_the_words_miss(make_inn, cache_dir):
    questions = {
        "Where can I leave my pony?": "Stables",
        "Is this place haunted?": "The attic",
        "Mira, anything without meat?": "Meals",
    }
    inn = make_inn(backend())
    inn.put_bot()
    inn.put_document(FAQ)
    inn.put_room()
    assert not any(inn.say(question).sources for question in questions)

    inn = make_inn(backend(), embedding_model=MINILM, cache_dir=cache_dir)
    bots = inn.service.bots
    eventually(lambda: bots.meanings.embedded(bots.store.bots.require("default", "Mira")) == 5)
    for question, heading in questions.items():
        assert inn.say(question).sources[0].heading.endswith(heading)
    assert not inn.say("thanks, see you later").sources
