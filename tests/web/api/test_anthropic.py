"""Anthropic's Messages API. tests/slow/test_programs.py has its real client, and an oracle."""

import httpx
import pytest

from tests.support.openai_client import RECITING, THOUGHT, TWO_CALLS, Sum, user
from tests.support.pictures import drawn, encoded
from tests.support.server import events
from tests.support.two_keys import TwoKeyServer

ADD = {"name": "add", "input_schema": Sum.model_json_schema()}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("anthropic")
    with TwoKeyServer(folder, "-m", "seeing", command=RECITING) as server:
        yield server
        assert "A request failed" not in server.log


def send(server, messages, route="", **body):
    body = {"model": "claude", "max_tokens": 999, "messages": messages} | body
    return server.http.post(f"/v1/messages{route}?beta=true", json=body)


def create(server, messages, **body):
    return server._ok(send(server, messages, **body))


def test_the_key_comes_in_its_own_header(server):
    with httpx.Client(base_url=server.http.base_url, trust_env=False) as http:
        body = {"messages": user("Hi")}
        good, bad = (
            http.post("/v1/messages", json=body, headers={"x-api-key": key})
            for key in ("secret-of-bob", "wrong")
        )
    assert good.json()["content"] == [{"type": "text", "text": "ok"}]
    assert (bad.json()["type"], bad.json()["error"]["type"]) == ("error", "authentication_error")


def test_a_thought_is_a_block_only_if_it_was_asked_for(server):
    blocks = create(server, user(THOUGHT), thinking=THINKING)["content"]
    assert [each.get("thinking") or each["text"] for each in blocks] == ["Hm.", "Yes."]
    assert [each["type"] for each in create(server, user(THOUGHT))["content"]] == ["text"]


def test_a_stream_opens_and_closes_each_block(server):
    response = send(server, user(TWO_CALLS), tools=[ADD, SEARCH], stream=True)
    start, *middle, end, stop = events(response)
    kinds = [(each["type"], each["index"]) for each in middle if "delta" not in each]
    assert kinds == [(f"content_block_{edge}", n) for n in range(3) for edge in ("start", "stop")]
    assert middle[-2]["delta"] == {"type": "input_json_delta", "partial_json": '{"a": 3, "b": 4}'}
    assert (end["delta"]["stop_reason"], stop["type"]) == ("tool_use", "message_stop")
    total = end["usage"]["input_tokens"] + end["usage"]["cache_read_input_tokens"]
    counted = create(server, user(TWO_CALLS), tools=[ADD], route="/count_tokens")
    assert total == start["message"]["usage"]["input_tokens"] == counted["input_tokens"]


def test_a_tool_loop_with_a_picture_and_a_billing_line_keeps_the_cache(server):
    def system(stamp):
        line = f"x-anthropic-billing-header: cc_version=2.1.101.e51; cch={stamp};"
        return [{"type": "text", "text": line}, {"type": "text", "text": "You add."}]

    first = create(server, user(TWO_CALLS), tools=[ADD], system=system("a5145"))
    picture = {"type": "image", "source": {"type": "base64", "data": encoded(drawn())}}
    results = [
        {"type": "tool_result", "tool_use_id": use["id"], "content": content, "is_error": True}
        for use, content in zip(first["content"][1:], ("7", [picture]), strict=True)
    ]
    messages = [
        *user(TWO_CALLS),
        {"role": "assistant", "content": first["content"]},
        *user(results),
    ]
    second = create(server, messages, tools=[ADD], system=system("0f3b2"))
    assert second["content"] == [{"type": "text", "text": "Error: 7"}]
    before = first["usage"]["input_tokens"] + first["usage"]["cache_read_input_tokens"]
    assert second["usage"]["cache_read_input_tokens"] > before
    assert second["usage"]["input_tokens"] > 84


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"max_tokens": 2}, "He", "max_tokens"),
        ({"stop_sequences": ["ll"]}, "He", "stop_sequence"),
        ({"tools": [ADD], "tool_choice": {"type": "none"}}, "Hello", "end_turn"),
        (
            {"messages": [*user("«Hello»"), {"role": "assistant", "content": "He"}]},
            "llo",
            "end_turn",
        ),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"const": 7}}}},
            "7",
            "end_turn",
        ),
    ],
)
def test_how_a_reply_ends(server, fields, text, reason):
    reply = create(server, **{"messages": user("«Hello»")} | fields)
    assert (reply["content"][0]["text"], reply["stop_reason"]) == (text, reason)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"messages": user("." * 20_000)}, "prompt is too long: 20017 tokens > 16384 maximum"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "web_search"),
        ({"tools": [ADD], "tool_choice": {"type": "tool", "name": "sub"}}, "(sub)"),
        ({"tools": [ADD | {"input_schema": 7}]}, "in the tool 'add'"),
        ({"messages": user([{"type": "audio"}])}, "messages[0].content[0].type"),
    ],
)
def test_errors(server, fields, problem):
    response = send(server, **{"messages": user("Hi")} | fields)
    assert response.status_code == 400 and problem in response.json()["error"]["message"]
