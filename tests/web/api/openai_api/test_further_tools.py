"""What Codex sends, and what else the SDK's types allow."""

import json

import openai
import pytest

from tests.support.openai_client import RECITING, TWO_CALLS, connect, user
from tests.support.server import Server

SPAWN = {
    "type": "function",
    "name": "spawn",
    "parameters": {"properties": {"n": {"type": "integer"}}},
}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "patch"'}
TOOLS = [
    {"type": "namespace", "name": "agents", "description": "", "tools": [SPAWN]},
    {"type": "custom", "name": "apply_patch", "format": GRAMMAR},
    {"type": "web_search"},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("codex"), command=RECITING) as server:
        yield server
        assert "A request failed" not in server.log


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


@pytest.mark.parametrize(
    ("name", "arguments", "item"),
    [
        (
            "agents__spawn",
            {"n": 2},
            {"type": "function_call", "namespace": "agents", "name": "spawn"},
        ),
        ("apply_patch", {"input": "a\n«"}, {"type": "custom_tool_call", "input": "a\n«"}),
    ],
)
def test_each_kind_of_tool_is_called_in_its_own_form(client, name, arguments, item):
    written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    query = user(f"«<tool_call>\n{written}\n</tool_call>»")
    fields = {"model": "m", "tools": TOOLS, "store": False}
    with client.responses.stream(input=query, **fields) as stream:
        first = stream.get_final_response()
    [call] = first.output
    assert call.model_dump().items() >= item.items()
    result = {"type": f"{call.type}_output", "call_id": call.call_id, "output": "Done."}
    given = {name: value for name, value in call.to_dict().items() if name != "parsed_arguments"}
    second = client.responses.create(input=[*query, given, result], **fields)
    assert second.output_text == "Done."
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens + 40


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "custom", "name": "other"}}, "other"),
        ({"tools": [SPAWN, SPAWN]}, "spawn"),
        ({"tools": [SPAWN | {"strict": "maybe"}]}, "spawn"),
    ],
)
def test_an_error_names_its_tool(client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.responses.create(model="m", input="Hi", **fields)


def test_a_refusal_a_result_without_an_id_and_null_metadata(client):
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    items = [*user("Hi"), refusal, {"type": "function_call_output", "output": "7"}]
    id = client.conversations.create(items=items, metadata={"a": "b"}).id
    assert client.conversations.update(id, metadata=None).metadata == {"a": "b"}
    _, said, result = client.conversations.items.list(id, order="asc")
    assert (said.content[0].text, result.output) == ("No.", "7")


@pytest.mark.parametrize("stream", [False, True])
def test_a_prewarm_only_fills_the_cache(client, server, stream):
    id, query = client.conversations.create().id, f"Hi {stream}" * 30
    fields = {"model": "m", "input": query, "conversation": id}
    warm = client.responses.create(**fields, prompt_cache_options={"prewarm": True}, stream=stream)
    warm = list(warm)[-1].response if stream else warm
    assert (warm.output, warm.status, server.said(id)) == ([], "completed", [])
    assert client.responses.create(**fields).usage.input_tokens_details.cached_tokens > len(query)


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_items_can_be_deleted_while_paging_through_them(client, order):
    id = client.conversations.create(items=user("Hi")).id
    tools = [{"type": "function", "name": "add", "parameters": {"additionalProperties": True}}]
    client.responses.create(model="m", conversation=id, input=TWO_CALLS, tools=tools)
    before = [item.id for item in client.conversations.items.list(id, order=order)]
    deleted = []
    for item in client.conversations.items.list(id, order=order, limit=1):
        client.conversations.items.delete(item.id, conversation_id=id)
        deleted.append(item.id)
    assert deleted == before and len(before) == 5


def test_a_large_cookie(server):
    assert server.http.get("/v1/models", headers={"Cookie": "a=" + "b" * 60_000}).is_success
