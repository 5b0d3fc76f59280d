"""What a type checker sees. This file is for mypy, and nothing executes it."""

from typing import assert_type

from sessions.client import (
    AsyncClient,
    AsyncConversation,
    AsyncStream,
    Client,
    Conversation,
    Delta,
    Message,
    Reply,
    Stream,
)


def blocking(client: Client) -> None:
    chat = assert_type(client.open("a"), Conversation)
    assert_type(chat.say("Hi", temperature=0), Reply)
    assert_type(chat.fork(), Conversation)
    assert_type(chat.messages(), list[Message])
    for text in assert_type(chat.stream("Hi"), Stream):
        assert_type(text, str)
    for delta in chat.stream_continue().deltas():
        assert_type(delta, Delta)
    chat.say(1)  # type: ignore[arg-type]


async def awaited(client: AsyncClient) -> None:
    chat = assert_type(await client.open("a"), AsyncConversation)
    assert_type(await chat.say("Hi", temperature=0), Reply)
    assert_type(await chat.fork(), AsyncConversation)
    async for text in assert_type(chat.stream("Hi"), AsyncStream):
        assert_type(text, str)
    async for delta in chat.stream_continue().deltas():
        assert_type(delta, Delta)
    chat.undo()  # type: ignore[unused-coroutine]
