"""Bots and plain functions, in both clients."""

import json
from typing import Literal

import pytest

from sessions.client import Conflict, InvalidRequest, NotFound
from tests.support.inn import FAQ


class Crash(BaseException):
    pass


def calling(*calls):
    """A query that makes the reciting model call these."""
    blocks = (
        f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls
    )
    return "«{}»".format("\n".join(blocks))


def roll(sides: int, luck: Literal["good", "bad"] = "good") -> dict:
    """Roll a die."""
    return {luck: 12 // sides}


async def weather(city: str) -> str:
    return f"Rain in {city}"


def test_a_bot_with_documents_and_rooms(client, uuid):
    name = uuid[-40:]
    with pytest.raises(NotFound):
        client.bot(name)
    mira = client.bot(name, "You keep the inn.", timezone="Europe/Oslo", memory={"documents": 160})
    mira.documents.put("the/faq?", FAQ)
    reply = mira.room(uuid, shared=True).say("A ghost?", name="Ann", speaker=4711)
    assert [each["document"] for each in reply.sources] == ["the/faq?"]
    assert client.bot(name).documents.get("the/faq?") == FAQ
    assert mira.room(uuid).messages()[-2].speaker == "4711"
    assert client.erase_speaker(speaker=4711) == 2
    with pytest.raises(Conflict):
        mira.delete()
    mira.delete(with_rooms=True)
    assert name not in [each["name"] for each in client.bots()]


@pytest.mark.parametrize(
    ("call", "answer"),
    [
        (("roll", {"sides": 6}), '{"good": 2}'),
        (("weather", {"city": "Oslo"}), "Rain in Oslo"),
        (("roll", {"sides": 0}), "Error: ZeroDivisionError: integer division or modulo by zero"),
    ],
)
def test_a_function_is_called_and_the_model_gets_its_result(client, uuid, call, answer):
    room = client.open(uuid)
    assert room.say(calling(call), functions=[roll, weather]).text == answer
    assert "".join(room.stream(calling(call), functions=[roll, weather])) == answer
    assert [each.role for each in room.messages()[1:]] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ] * 2


def test_the_last_round_has_to_answer(client, uuid):
    def again() -> str:
        calls.append(1)
        return calling(("again", {}))[1:-1].replace("\n</", " </")

    calls = []
    reply = client.open(uuid).say(calling(("again", {})), functions=[again], max_rounds=2)
    assert len(calls) == 2 and not reply.tool_calls


def test_a_redelivery_repeats_no_call_whose_result_was_stored(connect, url, uuid):
    def pay(to: str) -> str:
        paid.append(to)
        if paid == ["ann", "bob"]:
            raise Crash
        return f"paid {to}"

    paid, query = [], calling(("pay", {"to": "ann"}), ("pay", {"to": "bob"}))
    with pytest.raises(Crash):
        connect(url).open(uuid).say(query, functions=[pay], idempotency_key=uuid)
    room = connect(url).open(uuid)
    first, again = (room.say(query, functions=[pay], idempotency_key=uuid) for _ in range(2))
    assert paid == ["ann", "bob", "bob"] and first.reply_id == again.reply_id
    assert [each.role for each in room.messages()].count("tool") == 2


@pytest.mark.parametrize("functions", [[lambda: 1], [roll, roll], ["roll"], [divmod]])
def test_what_cannot_be_a_tool_is_refused_before_the_turn(client, uuid, functions):
    with pytest.raises(InvalidRequest):
        client.open(uuid).say("Hi", functions=functions)
    assert not client.open(uuid).messages()[1:]
