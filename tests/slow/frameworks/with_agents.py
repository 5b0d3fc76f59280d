"""The OpenAI Agents SDK on its defaults. The environment has the base URL."""

from common import THOUGHT, TWO_CALLS, run_recipe, stored  # isort: skip

import asyncio

from agents import Agent, OpenAIConversationsSession, Runner, function_tool
from openai import AsyncOpenAI

THINKS_AND_CALLS = TWO_CALLS.replace("«", "«<think>\nHm.\n</think>\n\n")
HISTORY = [
    *[("user", THINKS_AND_CALLS), ("assistant", "Sure."), ("tool", "3"), ("tool", "7")],
    *[("assistant", "3"), ("user", THOUGHT), ("assistant", "Yes.")],
]


@function_tool
def add(a: int, b: int) -> int:
    return a + b


# For its default model, the SDK would ask for no thinking.
AGENT = Agent(name="Adder", instructions="Be brief.", tools=[add], model="local")


async def run(input, *, stream, agent=AGENT, **history):
    if not stream:
        return await Runner.run(agent, input, **history)
    result = Runner.run_streamed(agent, input, **history)
    assert [event async for event in result.stream_events()]
    return result


async def talk(stream, **history):
    for input, expected in ((THINKS_AND_CALLS, "3"), (THOUGHT, "Yes.")):
        result = await run(input, stream=stream, **history)
        assert result.final_output == expected, result.raw_responses


async def with_a_session(stream):
    session = OpenAIConversationsSession()
    await talk(stream, session=session)
    assert stored(session.session_id) == HISTORY, stored(session.session_id)
    items = await session.get_items()
    assert [item["type"] for item in items] == [
        *["message", "reasoning", "message", "function_call", "function_call"],
        *["function_call_output", "function_call_output", "message"],
        *["message", "reasoning", "message"],
    ]
    assert await session.get_items(limit=2) == items[-2:]
    assert [await session.pop_item() for _ in items] == items[::-1]
    assert await session.pop_item() is None
    await session.add_items(items * 2)  # Two requests, and then two pages.
    assert stored(session.session_id) == HISTORY * 2
    assert (await run("«Again»", stream=stream, session=session)).final_output == "Again"
    await session.clear_session()
    assert await session.get_items() == []


async def with_a_conversation_id(stream):
    id = (await AsyncOpenAI().conversations.create()).id
    await talk(stream, conversation_id=id)
    assert stored(id) == HISTORY, stored(id)
    triage = Agent(name="Triage", instructions="Pass it on.", handoffs=[AGENT])
    call = '«<tool_call>\n{"name": "transfer_to_adder", "arguments": {}}\n</tool_call>»'
    assert (await run(call, stream=stream, agent=triage, conversation_id=id)).last_agent is AGENT
    assert [role for role, _ in stored(id)[7:]] == ["user", "assistant", "tool", "assistant"]


async def main():
    for stream in (False, True):
        await with_a_session(stream)
        await with_a_conversation_id(stream)


recipe, printed = run_recipe()
assert printed == ["ok", "ok"] and len(stored(recipe["conversation"].id)) == 4

# The SDK has one HTTP client, which the recipe has tied to this loop.
asyncio.get_event_loop().run_until_complete(main())
