from datetime import UTC, datetime

from sessions.records import Message
from tests.support.engine import settle
from tests.support.erasure import backend

LATE = datetime(2027, 3, 9, 23, 30, tzinfo=UTC)


def test_each_turn_is_told_the_local_time_at_no_cost_to_the_cache(make_inn, set_clock, quick_idle):
    inn = make_inn(prefetch=True)
    inn.put_bot(timezone="Europe/Oslo")
    inn.put_room()
    inn.put_room("west", timezone="America/Lima")
    inn.put_room("timeless", bot=None)
    set_clock(LATE)
    assert "It is now 00:30 on Wednesday, 10 March 2027." in inn.prompt("Hi")
    assert "It is now 18:30 on Tuesday, 9 March 2027." in inn.prompt("Hi", "west")
    assert "It is now" not in inn.prompt("Hi", "timeless")

    inn.say("Hello. " * 20)
    set_clock(LATE.replace(month=7))
    expected = len("It is now 01:30 on Saturday, 10 July 2027.\n\nAnn: Hi\nASSISTANT:")
    assert inn.prompt("Hi").count("It is now") == 1
    settle(inn.service.models.default.chat.engine)
    reply = inn.say("Hi")
    assert reply.prompt_tokens - reply.finished.cached_tokens <= expected + 16


def test_yesterday_and_recalled_dates_are_those_of_the_zone(make_inn, set_clock):
    inn = make_inn(backend())
    inn.put_bot(timezone="Asia/Tokyo", memory={"across_rooms": True, "recall": 70})
    lines = {"plums": "2027-03-08T14:00:00Z", "pears": "2027-03-08T16:00:00Z"}
    told = [Message("user", text, "Ann", speaker="u1", created=at) for text, at in lines.items()]
    inn.put_room("orchard", shared=True, messages=told)
    inn.put_room()
    set_clock(LATE)
    prompt = inn.prompt("What did I say yesterday?", speaker="u1")
    assert "9 Mar 2027\nAnn: pears" in prompt and "plums" not in prompt
