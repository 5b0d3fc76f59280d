"""Thinking, tool calls and steering on SmolLM3-3B. It downloads 6 GB: run `make test-smollm3`."""

import json

import pytest

from tests.support.docs import run_readme_requests
from tests.support.openai_client import connect, user
from tests.support.server import Server

pytestmark = pytest.mark.timeout(3600)

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "The weather in a city", "parameters": CITY},
}
GREEDY = {"temperature": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory, pytestconfig):
    converted = pytestconfig.cache.mkdir("smollm3")  # Kept, as converting takes minutes.
    flags = ["-m", "HuggingFaceTB/SmolLM3-3B", "-c", 2048, "--slots", 2, "--cache-dir", converted]
    # These two skip the timing runs of a first start.
    flags += ["--prefill-chunk", 64, "--flash-attention", "off"]
    server = Server(tmp_path_factory.mktemp("smollm3"), *flags, wait=False)
    with server:
        server.wait_until_ready(1800)
        server.http.timeout = 1200
        assert server.get("/model")["type"] == "gguf"
        yield server


def test_the_readmes_turn_has_an_answer_and_its_thought_is_not_replayed(server):
    _, reply = run_readme_requests(server)
    print(reply)
    thought, _, answer = reply["text"].removeprefix("<think>").partition("</think>")
    assert reply["text"].startswith("<think>") and thought.strip() and answer.strip()
    prompt = server.get("/sessions/demo/prompt", query="Thanks.")["text"]
    assert answer.strip() in prompt and thought.strip() not in prompt


def test_without_thinking_it_answers_at_once_and_can_be_steered(server):
    server.put(uuid="plain", settings={"think": False, **GREEDY})
    reply = server.chat("plain", "What is the capital of France? One word.", max_length=12)
    assert "Paris" in reply["text"] and "<think>" not in reply["text"]
    reply = server.chat("plain", "Count to ten in words.", reply_prefix="One, two,", max_length=2)
    assert reply["text"] == "One, two, three,"
    more = server.http.post("/sessions/plain/continue", json={"max_length": 2}).json()
    assert more["content"] == "One, two, three, four,"
    assert more["prompt_tokens"] - more["cached_tokens"] <= 1


def test_a_budget_and_a_stop_string_leave_a_thought_and_an_answer(server):
    server.put(uuid="budget", settings={"reasoning": "separate", **GREEDY})
    query = "What is the capital of France? Answer in one short sentence."
    reply = server.chat("budget", query, think_budget=24, max_length=60, stop=[",", "\n", "."])
    print(reply)
    assert "," in reply["reasoning"] and "Paris" in reply["text"]


@pytest.mark.parametrize("think", [False, True])
def test_a_tool_loop_through_the_openai_client(server, think):
    messages = user("What is the weather in Oslo?")
    options = {"chat_template_kwargs": {"enable_thinking": think}, "think_budget": 40}
    asked = {"model": "", "tools": [WEATHER], "max_tokens": 120, "extra_body": options, **GREEDY}
    with connect(server) as client:
        first = client.chat.completions.create(messages=messages, **asked).choices[0].message
        print(first)
        (call,) = first.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "weather",
            {"city": "Oslo"},
        )
        result = {"role": "tool", "tool_call_id": call.id, "content": "Snow, 17 degrees below zero"}
        messages += [first.model_dump(exclude_none=True), result]
        second = client.chat.completions.create(messages=messages, **asked).choices[0].message
        print(second)
        # After a thought, this model calls the tool again, also on a raw prompt with no constraint.
        assert "17" in (second.reasoning_content if think else second.content)


def test_a_final_message_is_continued(server):
    messages = [*user("Count to ten."), {"role": "assistant", "content": "One, two, three,"}]
    with connect(server) as client:
        reply = client.chat.completions.create(
            model="",
            messages=messages,
            max_tokens=1,
            extra_body={"continue_final_message": True},
            **GREEDY,
        )
    assert reply.choices[0].message.content == " four"
