import math

import pytest

from sessions.engine.sampling.logprobs import unscored
from sessions.prompt.context_window import Prompt
from sessions.web.api.openai.logprobs import TextLogprobs
from tests.support.openai_client import connect
from tests.support.reciting_server import DICE
from tests.support.scripted import BOS, ByteTokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # So the package calls the route.


@pytest.fixture(scope="module")
def lenient(server):
    """The package's types lack two nulls of OpenAI's own: an unfinished chunk's `finish_reason`,
    and the logprob of a prompt's first token."""
    with connect(server, strict=False) as client:
        yield client


def complete(client, prompt, **fields):
    return client.completions.create(model="any", prompt=prompt, **fields)


@pytest.mark.parametrize(
    "fields, text, reason, tokens",
    [
        ({}, "one two three four five", "stop", 24),
        ({"stop": "two"}, "one ", "stop", 7),
        ({"max_tokens": 2}, "on", "length", 2),
        ({"max_tokens": 0}, "", "length", 0),
        ({"max_tokens": 2, "echo": True}, "«one two three four five»on", "length", 2),
        (
            {"extra_body": {"max_new_tokens": "3", "threads": 2, "batch_size": 8}},
            "one",
            "length",
            3,
        ),
        ({"extra_body": {"choices": ["no"]}, "best_of": 1, "suffix": ""}, "no", "stop", 2),
    ],
)
def test_a_text_ends_where_it_should_streamed_or_not(client, lenient, fields, text, reason, tokens):
    prompt = "«one two three four five»"
    whole = complete(client, prompt, **fields)
    assert [(c.text, c.finish_reason, c.logprobs) for c in whole.choices] == [(text, reason, None)]
    assert (whole.object, whole.model) == ("text_completion", "scripted")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (27, tokens)
    *chunks, last = (chunk.choices[0] for chunk in complete(lenient, prompt, stream=True, **fields))
    assert "".join(chunk.text for chunk in [*chunks, last]) == text
    assert last.finish_reason == reason and not any(chunk.finish_reason for chunk in chunks)


def test_several_prompts_are_numbered_through(client, lenient):
    prompts, texts = ["«a»", list("«bc»".encode())], ["a", "a", "bc", "bc"]
    whole = complete(client, prompts, n=2)
    assert [(each.index, each.text) for each in whole.choices] == list(enumerate(texts))
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (11, 21)
    streamed = [""] * 4
    for chunk in complete(lenient, prompts, n=2, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts
    assert complete(client, prompts[1]).choices[0].text == "bc"


def test_without_filters_the_text_follows_the_logprobs(client):
    unfiltered = {"temperature": 1, "top_p": 1}
    choice = complete(client, "DICE", max_tokens=500, seed=1, logprobs=2, **unfiltered).choices[0]
    total = sum(map(math.exp, DICE.values()))
    chances = {chr(token): math.exp(logit) / total for token, logit in DICE.items()}
    shares = {letter: choice.text.count(letter) / 500 for letter in chances}
    assert shares == pytest.approx(chances, abs=0.04) and shares["d"]
    table = choice.logprobs
    assert table.tokens == list(choice.text) and table.text_offset == list(range(4, 504))
    assert table.token_logprobs == pytest.approx([math.log(chances[t]) for t in table.tokens], 1e-5)
    assert [set(top) for top in table.top_logprobs] == [{"a", "b", t} for t in table.tokens]


@pytest.mark.parametrize("most, more", [(0, []), (1, ["</s>"])])
def test_a_harness_scores_a_prompt(lenient, most, more):
    fields = {"echo": True, "max_tokens": most, "logprobs": 1, "temperature": 0}
    (choice,) = complete(lenient, [list("«a»a".encode())], **fields).choices
    table = choice.logprobs
    assert choice.text == "«a»a"
    halves = ["bytes:\\xc2", "bytes:\\xab", "a", "bytes:\\xc2", "bytes:\\xbb"]
    assert table.tokens == [*halves, "a", *more]
    assert table.text_offset == [0, 0, 1, 2, 2, 3, 4][: 6 + most]
    assert (table.token_logprobs[0], table.top_logprobs[0]) == (None, None)
    assert table.token_logprobs[4:6] == [-200, 0]
    chunks = [c.choices[0].logprobs for c in complete(lenient, "«a»a", stream=True, **fields)]
    for name, column in table:
        assert [entry for chunk in chunks for entry in getattr(chunk, name)] == column


def test_an_added_bos_takes_no_room_in_the_text():
    tokenizer, tokens = ByteTokenizer(), [BOS, *b"ab"]
    table = TextLogprobs(tokenizer, Prompt("ab", tokens), echo=True)
    scored = [unscored(token, tokenizer) for token in [*tokens, *b"c"]]
    assert table.extend(scored)["text_offset"] == [0, 0, 1, 2]
