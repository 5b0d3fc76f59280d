"""The official client on a server of ours, and what its tests say."""

import sys

import openai
from pydantic import BaseModel

RECITING = [sys.executable, "-m", "tests.support.reciting_server"]
TWO_CALLS = (
    '«Sure.\n<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>\n'
    '<tool_call>\n{"name": "add", "arguments": {"a": 3, "b": 4}}\n</tool_call>»'
)
THOUGHT = "«<think>\nHm.\n</think>\n\nYes.»"


class Sum(BaseModel):
    a: int
    b: int


ADD = openai.pydantic_function_tool(Sum, name="add")


def connect(server, key="unused", *, strict=True):
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{server.port}/v1",
        api_key=key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=strict,
    )


def user(content):
    return [{"role": "user", "content": content}]
