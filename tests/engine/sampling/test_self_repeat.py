"""Which tokens the penalty on the bot's own wording lowers, and which it spares."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sessions.engine.base import Transcript
from sessions.engine.sampling.sampler import Sampler
from sessions.engine.sampling.self_repeat import SelfRepeat
from sessions.params.sampling import DEFAULT_PARAMS
from tests.support.scripted import ByteTokenizer

WORDS = "Glad glad to be of service the ferry leaves at nine Pickle is not soup we have"
TOKENIZER = ByteTokenizer([f" {word}" for word in WORDS.split()] + ["Glad"])


def penalties(start, replies, others=()):
    penalty = SelfRepeat(1.0, TOKENIZER, Transcript(replies, others))
    for token in TOKENIZER.encode(start):
        penalty.add(token)
    logits = np.zeros(len(TOKENIZER), np.float32)
    penalty.apply(logits)
    return {TOKENIZER.text_of(token): -logits[token] for token in logits.nonzero()[0]}


SERVICE = "Glad to be of service today"


@pytest.mark.parametrize(
    "start, replies, others, expected",
    [
        pytest.param("Glad", [SERVICE], [], {" to": 1}, id="a-repeat-begins"),
        pytest.param("Glad to be of", [SERVICE], [], {" service": 4}, id="it-grows"),
        pytest.param("Happy to be", [SERVICE], [], {" of": 1}, id="from-the-middle"),
        pytest.param("Cook: Glad", [SERVICE], [], {" to": 1}, id="after-a-label"),
        pytest.param("Glad", [SERVICE] * 3, [], {" to": 3}, id="a-habit"),
        pytest.param("Glad", [SERVICE] * 3 + ["Hm"] * 10, [], {" to": 1}, id="an-old-habit"),
        pytest.param("", [SERVICE] * 4, [], {}, id="a-usual-opening"),
        pytest.param("", [SERVICE] * 6, [], {"Glad": 2, " Glad": 2}, id="a-habitual-opening"),
        pytest.param("Yes we have soup, we have", [], [], {" soup": 1}, id="a-loop"),
        pytest.param("Glad to be of", [SERVICE], ["Room service!"], {}, id="anothers-word"),
        pytest.param("Glad to", [SERVICE], ["Nice to be here"], {}, id="anothers-pair"),
        pytest.param("Glad to", [SERVICE], ["Be off"], {" be": 2}, id="a-common-word-alone"),
        pytest.param("It leaves at", ["It leaves at 11:11"], [], {}, id="digits"),
        pytest.param("It leaves at", ["It leaves at nine"], [], {}, id="a-number"),
        pytest.param("The cat is", ["The cat is Pickle"], [], {}, id="a-name"),
        pytest.param("The cat is", ["The cat is not"], [], {}, id="a-negation"),
        pytest.param("Sure:\nGlad to", [f"Sure:\n{SERVICE}"], [], {}, id="a-later-line"),
    ],
)
def test_what_is_penalised(start, replies, others, expected):
    assert penalties(start, replies, others) == expected


@given(st.lists(st.sampled_from([*WORDS.split(), "10.0.0.100", "é"]), min_size=1), st.data())
def test_what_another_has_said_can_be_copied_however_often_the_bot_has(words, data):
    line = " ".join(words)
    start = " ".join(words[: data.draw(st.integers(0, len(words)))])
    assert penalties(start, [line] * 20, [line]) == {}


def lowered(params, prompt="", reply="", transcript=None):
    sampler = Sampler(
        params.replace(temperature=1, top_k=0, top_p=1),
        TOKENIZER,
        TOKENIZER.encode(prompt),
        transcript=transcript,
    )
    for token in TOKENIZER.encode(reply):
        sampler.accept(token, None)
    row = sampler.candidates(np.ones(len(TOKENIZER), np.float32)).row
    return {TOKENIZER.text_of(token) for token in (row < 1).nonzero()[0]}


@pytest.mark.parametrize(
    "fields, expected",
    [({}, {" to"}), ({"regex": ".*"}, set()), ({"samplers": ["top_k"]}, set())],
)
def test_it_is_a_penalty_on_free_text(fields, expected):
    params = DEFAULT_PARAMS.replace(**fields)
    assert lowered(params, reply="Glad", transcript=Transcript([SERVICE], [])) == expected


def test_a_models_own_penalty_spares_the_prompt_and_digits_but_a_callers_does_not():
    params = DEFAULT_PARAMS.replace(repetition_penalty=1.1)
    assert lowered(params, " ferry", " soup1:") == {" ferry", " soup", "1", ":"}
    assert lowered(params.replace(spares_facts=True), " ferry", " soup1:") == {" soup"}
