import os
from pathlib import Path

import ollama
import recipe  # noqa: F401


def add(a: int | str, b: int) -> int:
    """Add two numbers."""
    return int(a) + b


def user(content, **more):
    return [{"role": "user", "content": content, **more}]


names = [each.model for each in ollama.list().models]
assert names[0] == "scripted:latest" and ollama.ps().models[0].context_length
assert "vision" in ollama.show("llama3.2").capabilities

chunks = list(ollama.chat("llama3.2", user(os.environ["THOUGHT"]), stream=True, think=True))
assert "".join(each.message.thinking or "" for each in chunks) == "Hm."
assert "".join(each.message.content for each in chunks) == "Yes."

messages = user(os.environ["TWO_CALLS"])
first = ollama.chat("llama3.2", messages, tools=[add])
messages.append(first.message)
for call in first.message.tool_calls:
    result = add(**call.function.arguments)
    messages.append({"role": "tool", "tool_name": call.function.name, "content": str(result)})
assert ollama.chat("llama3.2", messages, tools=[add]).message.content == "3"

assert ollama.chat("llava", user("Look", images=[Path("red.png")])).prompt_eval_count > 84
assert ollama.generate("llama3.2", '«{"a": 1}»', format="json").response == '{"a": 1}'
assert len(ollama.embed("nomic-embed-text", ["a", "b"]).embeddings) == 2
try:
    ollama.pull("llama3.2")
except ollama.ResponseError as error:
    assert "sessions models pull" in error.error
else:
    raise AssertionError

history = user("A long first line. " * 9)
history.append(ollama.chat("llama3.2", history).message)
ollama.chat("llama3.2", [*history, *user("And?")])
