import os

import anthropic
import recipe  # noqa: F401

client = anthropic.Anthropic()
fields = {"model": "claude-sonnet-4-5", "max_tokens": 2048}


def user(content):
    return [{"role": "user", "content": content}]


@anthropic.beta_tool
def add(a: int, b: int) -> str:
    """Add two numbers."""
    return str(a + b)


thinking = {"type": "enabled", "budget_tokens": 1024}
with client.messages.stream(**fields, messages=user(os.environ["THOUGHT"]), thinking=thinking) as s:
    assert "".join(s.text_stream) == "Yes."
    assert s.get_final_message().content[0].thinking == "Hm."

for stream in (False, True):
    query = user(os.environ["TWO_CALLS"])
    runner = client.beta.messages.tool_runner(**fields, messages=query, tools=[add], stream=stream)
    assert runner.until_done().content[0].text == "3"

assert client.models.list().data[0].id == "scripted"
try:
    client.messages.create(**fields, messages=user("." * 200_000))
except anthropic.BadRequestError as error:
    assert "prompt is too long" in error.message
else:
    raise AssertionError

history = user("A long first line. " * 9)
count = client.messages.count_tokens(model=fields["model"], messages=history).input_tokens
history.append(
    {"role": "assistant", "content": client.messages.create(**fields, messages=history).content}
)
with client.messages.stream(**fields, messages=[*history, *user("And?")]) as s:
    usage = s.get_final_message().usage
assert usage.cache_read_input_tokens > count and usage.input_tokens < 30
