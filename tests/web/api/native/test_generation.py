"""Constraints, logprobs and several completions on the native routes."""

import pytest

from sessions.engine.base import ModelInfo
from sessions.params.sampling import SamplingParams
from sessions.reply.params import ParamResolver
from tests.support.scripted import ByteTokenizer
from tests.support.server import events


def test_a_formats_stop_cannot_cut_a_constrained_reply_but_the_requests_can(scripted, uuid):
    scripted.put(uuid=uuid, settings={"choices": "a USER: b"})
    assert scripted.chat(uuid, "Hi")["text"] == "a USER: b"
    assert scripted.chat(uuid, "Hi", stop="b")["text"] == "a USER: "
    assert scripted.chat(uuid, "Hi", regex="x")["text"] == "x"
    assert scripted.chat(uuid, "Hi", choices="")["text"] == "ok"


def test_logprobs_survive_a_retry(scripted, uuid):
    scripted.put(uuid=uuid)
    body, key = {"uuid": uuid, "query": "Hi", "logprobs": "1"}, {"Idempotency-Key": uuid}
    first, again = (scripted.http.post("/chat", json=body, headers=key).json() for _ in range(2))
    assert first == again and [each["token"] for each in first["logprobs"]] == ["o", "k", "</s>"]


def test_each_streamed_completion_echoes_the_prompt(scripted):
    body = {"query": "Hi ", "n": 3, "echo": True, "stream": True, "stop_regex": "[k-m]"}
    with scripted.http.stream("POST", "/complete", json=body) as response:
        *deltas, last = events(response)
    for index, completion in enumerate(last["completions"]):
        assert "".join(d["delta"] for d in deltas if d["index"] == index) == completion["text"]
    assert [(c["text"], c["stop_text"]) for c in last["completions"]] == [("Hi o", "k")] * 3


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": {"pattern": "^(a$"}},
        {"json_schema": "{"},
        {"json_schema": [1]},
        {"regex": "a" * 70_000},
        {"regex": "a", "choices": ["b"]},
        {"stop_regex": "("},
        {"samplers": ["top_k", "nothing"]},
        {"logprobs": 129},
        {"mirostat": 3},
        {"n": 17},
    ],
    ids=lambda fields: str(fields)[:30],
)
def test_a_bad_field_is_named_before_any_event(scripted, fields):
    field = list(fields)[-1]
    refused = scripted.http.post("/complete", json={"query": "Hi", "stream": True, **fields})
    assert (refused.status_code, refused.json()["field"]) == (400, field)
    if field != "n":
        assert scripted.http.put("/prompt", json={"settings": fields}).status_code == 400


def test_the_penalty_is_off_under_a_constraint_unless_it_is_given():
    model = ModelInfo(kind="", tokenizer=ByteTokenizer(), context=99, adapters=frozenset())
    for server, expected in (({}, 1), ({"repetition_penalty": 1.1}, 1.1)):
        resolver = ParamResolver(model, "m", SamplingParams(**server))
        assert resolver.resolve(SamplingParams(regex="a")).repetition_penalty == expected
