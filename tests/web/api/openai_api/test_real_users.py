"""A framework on top of the official client, and the real model beneath it."""

import json
from typing import Literal

import openai
import pytest
from llm.default_plugins import openai_models
from pydantic import BaseModel

from tests.support import MODEL
from tests.support.openai_client import TWO_CALLS, connect, user
from tests.support.server import Server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", [openai_models.Chat, openai_models.Responses])
def test_llm_runs_tools_and_goes_on(server, monkeypatch, tmp_path, kind, stream):
    def add(a: int, b: int) -> int:
        sums.append(a + b)
        return a + b

    sums = []
    monkeypatch.setenv("LLM_USER_PATH", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    url = f"http://127.0.0.1:{server.port}/v1"
    model = kind("any", api_base=url, key="unused", supports_tools=True)
    conversation = model.conversation(tools=[add])
    text = conversation.chain(TWO_CALLS, system="Be brief.", stream=stream).text()
    assert (sums, text.replace(" ", "")) == ([3, 7], "Sure.3")
    last = conversation.prompt("«Bye»", stream=stream)
    assert (last.text(), last.usage().output) == ("Bye", 4)


class Weather(BaseModel):
    city: Literal["Paris", "Rome"]
    in_celsius: bool


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_small_model_makes_valid_calls_and_json(tmp_path, cache_dir):
    server = Server(tmp_path, "-m", MODEL, "-c", 512, "--cache-dir", cache_dir)
    with server, connect(server) as client:
        asked = {"model": "any", "temperature": 0}
        reply = client.chat.completions.parse(
            messages=user("How warm is it in Rome?"),
            tools=[openai.pydantic_function_tool(Weather)],
            tool_choice="required",
            parallel_tool_calls=False,
            **asked,
        )
        (call,) = reply.choices[0].message.tool_calls
        assert isinstance(call.function.parsed_arguments, Weather)
        response = client.responses.parse(input="Rome, as JSON.", text_format=Weather, **asked)
        assert json.loads(response.output_text).keys() == {"city", "in_celsius"}
        prompt = "The capital of France is"
        (choice,) = client.completions.create(
            prompt=prompt, max_tokens=3, logprobs=0, **asked
        ).choices
        for token, at in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
            assert (prompt + choice.text).startswith(token, at)
        assert "Paris" in choice.text
