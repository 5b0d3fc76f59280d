"""The guidance API on the real model, with transformers as the oracle; and adapters as models."""

import re

import pytest
import torch

from tests.support import MODEL
from tests.support.server import Server
from tests.support.tiny import build_adapter

NEAR_TIE = 1.0  # Q8_0 moves this model's logits by about half of that.
COUNTING = "1, 2, 3, 4, 5, 6,"
NULLS = dict.fromkeys(
    [
        "stop",
        "stop_regex",
        "temperature",
        "n",
        "max_tokens",
        "logprobs",
        "top_p",
        "echo",
        "logit_bias",
        "token_healing",
        "pattern",
        "stream",
        "cache_seed",
    ]
)


@pytest.fixture(scope="module")
def server(tmp_path_factory, checkpoint, cache_dir):
    adapter = build_adapter(checkpoint, tmp_path_factory.mktemp("adapter"), 0)
    flags = ["-m", MODEL, "-c", 256, "--cache-dir", cache_dir, "-l", f"poet={adapter}"]
    with Server(tmp_path_factory.mktemp("guidance"), *flags) as server:
        yield server


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def call(server, prompt, **fields):
    [outer] = post(server, "/api/v1/call", prompt=prompt, **NULLS | fields)["choices"]
    return outer["text"]["choices"]


def test_the_model_and_its_tokens(server, reference_tokenizer):
    results, tokenizer = server.get("/api/v1/model")["results"], reference_tokenizer
    special = ("bos_token", "eos_token", "bos_token_id", "eos_token_id", "vocab_size")
    assert results == {name: getattr(tokenizer, name) for name in special} | {
        "model_name": server.get("/model")["model"],
        "add_bos_token": False,
        "instruction_following": False,
        "instruction_template": None,
    }
    text = " Hi 12 猫<|im_end|>"
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert post(server, "/api/v1/encode", text=text, kwargs={}) == {"results": [{"tokens": tokens}]}
    for given, options in [(tokens, {}), (tokens[0], {}), (tokens, {"skip_special_tokens": True})]:
        decoded = post(server, "/api/v1/decode", tokens=given, kwargs=options)
        assert decoded == {"results": [{"ids": tokenizer.decode(given, **options)}]}


@pytest.mark.parametrize(
    "fields, text, reason, stop_text",
    [
        ({"max_tokens": 3, "stream": True, "cache_seed": 0}, " 7,", "length", None),
        ({"stop": "8"}, " 7, ", "stop", "8"),
        ({"stop_regex": ["x+", r",\s[89]"]}, " 7", "stop", ", 8"),
        ({"logit_bias": {"2": 100}}, "", "endoftext", None),
        ({"echo": True, "max_tokens": 2}, COUNTING + " 7", "length", None),
    ],
)
def test_a_call_is_greedy_and_says_why_it_ended(server, fields, text, reason, stop_text):
    choice = {"text": text, "finish_reason": reason, "stop_text": stop_text}
    assert (
        call(server, COUNTING, n=2, **fields) == [choice | {"logprobs": {"top_logprobs": []}}] * 2
    )


def test_a_pattern_holds_for_sampled_text(server):
    choices = call(server, "My PIN is ", pattern=r"[0-9]{4}", temperature=1.5, n=4)
    assert all(re.fullmatch(r"[0-9]{4}", choice["text"]) for choice in choices)
    assert len({choice["text"] for choice in choices}) > 1


def test_token_healing_finishes_a_word(server):
    [choice] = call(server, "The capital of France is Par", token_healing=True, max_tokens=1)
    assert choice["text"] == "is"


def test_select_gets_the_chances_of_its_options(server, reference_model, reference_tokenizer):
    prompt, options = "The capital of Italy is", [" Berlin", " Rome", " cheese"]
    ids = [reference_tokenizer.encode(option)[0] for option in options]
    with torch.no_grad():
        logits = reference_model(torch.tensor([reference_tokenizer.encode(prompt)])).logits[0, -1]
    expected = dict(zip(options, logits[ids].log_softmax(-1).tolist(), strict=True))
    [choice] = call(server, prompt, max_tokens=1, logit_bias=dict.fromkeys(ids, 100), logprobs=3)
    assert choice["text"] == " Rome"
    assert choice["logprobs"]["top_logprobs"] == [pytest.approx(expected, abs=NEAR_TIE)]


def test_logprobs_leave_a_call_greedy(server):
    for choice in call(server, "My favourite", max_tokens=4, logprobs=5, n=3):
        tops = choice["logprobs"]["top_logprobs"]
        assert [len(top) for top in tops] == [5] * 4
        assert choice["text"] == "".join(max(top, key=top.get) for top in tops)


def test_an_adapter_is_a_further_model(server):
    base, adapter = (model["id"] for model in server.get("/v1/models")["data"])
    assert adapter == server.get("/v1/models/poet")["id"] == "poet"

    def chance(**choice):
        reply = post(server, "/completion", prompt=[504], n_predict=1, n_probs=1, **choice)
        return reply["completion_probabilities"][0]["top_logprobs"][0]["logprob"]

    assert chance(model="poet") == chance(lora="poet") != chance(model=base) == chance(lora=[])
