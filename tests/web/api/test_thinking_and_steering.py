"""The fields for thinking and steering, on each API that takes them."""

import pytest

from sessions.config.settings import Settings
from sessions.conversation.responses.items import joined
from sessions.web.api.openai.completion_bodies import ChatCompletionBody
from sessions.web.api.openai.response_body import ResponseBody
from tests.support.openai_client import RECITING, THOUGHT, connect, user
from tests.support.server import Server, events


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("thinking"), command=RECITING) as server:
        yield server
        assert "A request failed" not in server.log


@pytest.mark.slow
def test_a_conversation_can_keep_its_reasoning_separate(server, uuid):
    stored = {"reasoning": "separate", "think": "low", "think_budget": 50}
    server.put(uuid=uuid, settings={"Reasoning": "SEPARATE", "think": "Low ", "think_budget": "50"})
    assert server.get(f"/sessions/{uuid}")["settings"] == stored
    reply = server.chat(uuid, THOUGHT)
    assert (reply["reasoning"], reply["text"]) == ("Hm.", "Yes.")
    assert server.chat(uuid, THOUGHT, reasoning="inline")["text"] == THOUGHT.strip("«»")


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"think": "flase"},
        {"think": [True]},
        {"think_budget": -2},
        {"template_vars": "enable_thinking"},
        {"template_vars": {"messages": []}},
        {"reasoning": "hidden"},
    ],
)
def test_a_bad_value_is_refused_by_name(server, fields):
    for path, body in (("/chat", {"uuid": "a", **fields}), ("/prompt", {"settings": fields})):
        refused = server.http.request("POST" if path == "/chat" else "PUT", path, json=body)
        assert refused.status_code == 400 and refused.json()["field"].endswith(*fields)


@pytest.mark.parametrize(
    "fields, think",
    [
        ({}, None),
        ({"reasoning_effort": "low"}, "low"),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "ultra", "reasoning": True}, None),
        ({"reasoning": {"effort": "High", "summary": "auto"}}, "high"),
        ({"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"}, False),
        ({"think": True, "reasoning_effort": "low"}, "low"),
    ],
)
def test_openais_fields_become_think(fields, think):
    for kind, asked in ((ChatCompletionBody, "messages"), (ResponseBody, "input")):
        body = kind.parse({asked: user("Hi"), **fields}, Settings())
        assert body.sampling_params().think == think


def test_a_reasoning_item_goes_with_the_reply_that_follows_it():
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}
    encrypted = {"type": "reasoning", "summary": [], "encrypted_content": "x"}
    call = {"type": "function_call", "call_id": "a", "name": "f"}
    items = [*user("Hi"), thought, call, *user("More"), encrypted, call]
    messages = joined(ResponseBody.parse({"input": items}, Settings()).input)
    assert [message.reasoning for message in messages] == [None, "Hm.", None, None]


@pytest.mark.slow
def test_a_reply_starts_with_its_prefix_also_when_regenerated(server, uuid):
    server.put(uuid=uuid)
    assert server.chat(uuid, "«one two»", reply_prefix="ONE")["text"] == "ONE two"
    assert server.get(f"/sessions/{uuid}/prompt", query="a", reply_prefix="B")["text"][-2:] == ":B"
    body = {"reply_prefix": "1..", "stream": True}
    with server.http.stream("POST", f"/sessions/{uuid}/regenerate", json=body) as response:
        *deltas, last = events(response)
    assert "".join(each["delta"] for each in deltas) == last["text"] == "1.. two"
    assert server.said(uuid) == ["«one two»", "1.. two"]


@pytest.mark.slow
def test_continue_extends_the_reply_in_place_once_for_each_key(server, uuid):
    server.put(uuid=uuid)
    assert server.http.post(f"/sessions/{uuid}/continue").status_code == 409
    first = server.chat(uuid, "«one two three»", max_length=3)
    server.http.patch(f"/sessions/{uuid}/messages/{first['reply_id']}", json={"metadata": 1})
    request = {"json": {"max_length": 4}, "headers": {"Idempotency-Key": uuid}}
    once, again = (server.http.post(f"/sessions/{uuid}/continue", **request) for _ in range(2))
    reply = once.json()
    assert reply == again.json() and reply["cached_tokens"] >= reply["prompt_tokens"] - 1
    assert (reply["text"], reply["content"]) == (" two", "one two")
    stored = server.get(f"/sessions/{uuid}")["messages"][-1]
    assert (stored["id"], stored["content"], stored["metadata"]) == (
        first["reply_id"],
        "one two",
        1,
    )
    assert server.get("/sessions", q="two one")["sessions"][0]["uuid"] == uuid


@pytest.mark.slow
def test_openai_continues_a_final_message_only_when_asked(server):
    messages = [
        *user("«One, two, three, four»"),
        {"role": "assistant", "content": "One, two, three,"},
    ]
    with connect(server) as client:
        create = client.chat.completions.create
        flag = {"continue_final_message": True}
        assert (
            create(model="", messages=messages, extra_body=flag).choices[0].message.content
            == " four"
        )
        chunks = create(model="", messages=messages, extra_body=flag, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == " four"
        assert create(model="", messages=messages).choices[0].message.content.startswith("One")
    refused = server.http.post("/v1/chat/completions", json={"messages": user("Hi"), **flag})
    assert refused.json()["error"]["param"] == "continue_final_message"
