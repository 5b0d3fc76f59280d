"""LiteLLM on its defaults. The environment has the base URL."""

from common import TEXTS, TWO_CALLS, has_our_vectors, run_recipe  # isort: skip

import litellm

litellm.telemetry = False
MODEL = "openai/local"
PARAMETERS = {"type": "object", "properties": {name: {"type": "integer"} for name in "ab"}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}}
    for name in ("add", "mul")
]
TOO_LONG = "long " * 2000


def complete(text, **fields):
    return litellm.completion(MODEL, [{"role": "user", "content": text}], **fields)


def overflows(call):
    try:
        call()
    except litellm.ContextWindowExceededError:
        return True
    return False


assert complete("«Hi»").choices[0].message.content == "Hi"
assert run_recipe()[1] == ["ok"]
calls = complete(TWO_CALLS, tools=TOOLS).choices[0].message.tool_calls
assert [call.function.name for call in calls] == ["add", "add"]

choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "mul"}]}
flat_tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
response = litellm.responses(TWO_CALLS, MODEL, tools=flat_tools, tool_choice=choice)
assert [item.name for item in response.output[1:]] == ["mul", "mul"]

embedded = litellm.embedding("text-embedding-3-small", TEXTS)
assert has_our_vectors([each["embedding"] for each in embedded.data])

assert overflows(lambda: litellm.embedding(MODEL, [TOO_LONG]))
assert overflows(lambda: complete(TOO_LONG))
assert overflows(lambda: list(complete(TOO_LONG, stream=True)))
assert overflows(lambda: litellm.text_completion(TOO_LONG, "text-completion-openai/local"))
assert overflows(lambda: litellm.responses(TOO_LONG, MODEL))
