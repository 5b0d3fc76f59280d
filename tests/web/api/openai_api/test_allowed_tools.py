"""`tool_choice` of the type `allowed_tools`, on each route that takes tools."""

import openai
import pytest

from tests.support.openai_client import ADD, TWO_CALLS, user

TOOLS = [ADD, {"type": "function", "function": ADD["function"] | {"name": "mul"}}]


def allowed(*names, mode="auto"):
    tools = [{"type": "function", "name": name} for name in names]
    return {"type": "allowed_tools", "mode": mode, "tools": tools}


def respond(client, input, choice):
    return client.responses.create(model="any", input=input, tools=TOOLS, tool_choice=choice)


def called(response):
    return [item.name for item in response.output if item.type == "function_call"]


def test_only_allowed_tools_are_called_and_the_prompt_stays_cached(client):
    free = respond(client, TWO_CALLS, "auto")
    limited = respond(client, TWO_CALLS, allowed("mul"))
    assert (called(free), called(limited)) == (["add", "add"], ["mul", "mul"])
    assert limited.tool_choice.model_dump() == allowed("mul")
    assert limited.usage.input_tokens_details.cached_tokens == free.usage.input_tokens - 1
    assert respond(client, "«Hi»", allowed("mul")).output_text == "Hi"
    assert respond(client, "«Hi»", allowed()).output_text == "Hi"


def test_chat_completions_and_the_native_api_take_it_too(client, server):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    script = TWO_CALLS.replace("Sure.\n", "")
    completion = client.chat.completions.create(
        model="any", messages=user(script), tools=TOOLS, tool_choice=choice
    )
    assert [call.function.name for call in completion.choices[0].message.tool_calls] == ["mul"] * 2
    server.put(uuid="allowed", tools=TOOLS)
    reply = server.chat("allowed", script, tool_choice=choice, temperature=0)
    assert [call["function"]["name"] for call in reply["tool_calls"]] == ["mul"] * 2


@pytest.mark.parametrize(
    "choice", [allowed("add", "absent"), allowed(mode="required"), allowed("add", mode="none")]
)
def test_a_choice_that_cannot_hold_is_refused(client, choice):
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        respond(client, "Hi", choice)


@pytest.mark.parametrize("choice", ["none", allowed()])
def test_forbidding_calls_keeps_the_prompt_cached_and_their_markup_out(client, choice):
    free = respond(client, TWO_CALLS, "auto")
    limited = respond(client, TWO_CALLS, choice)
    assert (limited.output_text, called(limited)) == ("Sure.", [])
    assert limited.usage.input_tokens_details.cached_tokens == free.usage.input_tokens - 1
