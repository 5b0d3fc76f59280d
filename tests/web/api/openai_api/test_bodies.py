"""What is refused, and what is taken however it is typed."""

import pytest

from tests.support.openai_client import ADD, user

TEXT, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
BODIES = {TEXT: {"prompt": "a"}, CHAT: {"messages": user("a")}, RESPONSES: {"input": "a"}}
SCHEMA = {"type": "json_schema", "strict": True, "schema": {"type": "string", "pattern": "^(a$"}}


@pytest.mark.parametrize(
    "path, fields, param, words",
    [
        (TEXT, {"suffix": "b"}, "suffix", "not supported"),
        (TEXT, {"best_of": 2}, "best_of", "not supported"),
        (TEXT, {"prompt": ["a"] * 9, "n": 2}, "prompt", "limit is 16"),
        (TEXT, {"prompt": ["a", 1]}, "prompt", "token ids"),
        (TEXT, {"prompt": []}, "prompt", "empty"),
        (TEXT, {"prompt": [9999]}, None, "token ids"),
        (TEXT, {"prompt": ["a", "a" * 3000], "stream": True}, None, "holds 2048"),
        (CHAT, {"messages": user([{"type": "input_audio"}])}, "content", "only text"),
        (CHAT, {"messages": []}, "messages", "at least 1"),
        (CHAT, {"messages": user("a" * 3000), "stream": True}, None, "holds 2048"),
        (CHAT, {"messages": user("") * 10_001}, "messages", "limit is 10000"),
        (CHAT, {"max_tokens": 0}, "max_tokens", "at least 1"),
        (CHAT, {"n": 17}, "n", "at most 16"),
        (CHAT, {"top_p": 1.5}, "top_p", "1"),
        (CHAT, {"logprobs": "many"}, "logprobs", "integer"),
        (CHAT, {"functions": [ADD["function"]]}, "functions", "Use tools"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities", "text only"),
        (CHAT, {"web_search_options": {}}, "web_search_options", "not supported"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "not declared"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format", '"schema"'),
        (CHAT, {"response_format": SCHEMA}, "json_schema", "unclosed"),
        (CHAT, {"response_format": "json_object", "regex": "a"}, "regex", "exclude"),
        (RESPONSES, {"input": None}, "input", "required"),
        (RESPONSES, {"input": user([{"type": "input_file"}])}, "content", "only text"),
        (RESPONSES, {"input": [{"type": "web_search_call"}]}, "input", "function_call"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0].id", "required"),
        (RESPONSES, {"input": [{"type": "function_call"}]}, "input[0].call_id", "required"),
        (RESPONSES, {"input": ["a"]}, "input[0]", "an object"),
        (RESPONSES, {"input": user("") * 10_001}, "input", "limit is 10000"),
        (RESPONSES, {"input": "a" * 3000, "truncation": "auto"}, None, "holds 2048"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        (RESPONSES, {"tools": [{"name": "a b"}]}, "tools[0].name", "letters, digits"),
        (RESPONSES, {"background": True}, "background", "not supported"),
        (RESPONSES, {"conversation": "c", "previous_response_id": "r"}, "conversation", "exclude"),
        (RESPONSES, {"conversation": {}}, "conversation", "non-empty"),
        (RESPONSES, {"metadata": {"a": []}}, "metadata.a", "string"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_done_is_refused_by_name(server, path, fields, param, words):
    response = server.http.post(path, json=BODIES[path] | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == param and words in error["message"]


@pytest.mark.parametrize(
    "path, fields",
    [
        (TEXT, {"Echo": "false", "best_of": "1", "suffix": None, "logprobs": None, "user": "u"}),
        (CHAT, {"logprobs": "False", "modalities": ["text"], "tools": [], "stream_options": None}),
        (CHAT, {"Response_Format": {"Type": "TEXT"}, "max_tokens": -1, "service_tier": "auto"}),
        (RESPONSES, {"background": "false", "reasoning": {"effort": "low"}, "include": []}),
        (RESPONSES, {"input": [{"Type": "Message", "Role": "User", "Content": "a"}], "text": {}}),
    ],
)
def test_harmless_fields_are_taken(server, path, fields):
    assert '"ok"' in server.http.post(path, json=BODIES[path] | fields).text


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("header", ["Origin", "Host"])
def test_foreign_origins_and_hosts_are_refused(server, path, header):
    foreign = "https://other.example" if header == "Origin" else "other.example"
    response = server.http.post(path, json=BODIES[path], headers={header: foreign})
    assert (response.status_code, response.json()["error"]["type"]) == (403, "permission_error")
