"""Searching names, speakers and tool calls, and the excerpts of lists."""

import json

import pytest

from tests.support.two_keys import BOB

ARGUMENTS = json.dumps({"city": "Tromsø", "note": "one\nsleet 東京都"})
CALL = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": ARGUMENTS}}
SHOWN = 'get_weather({"city": "Tromsø", "note": "one\nsleet 東京都"})'
ROOM = "#Zürich-ops/横浜市"


@pytest.fixture(scope="module")
def ids(keyed):
    line = {"role": "user", "name": "Zoë 🦊", "content": "Zoetrope pizza"}
    keyed.put(
        uuid=ROOM, messages=[line, {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    )
    return [each["id"] for each in keyed.get("/sessions/%23Zürich-ops%2F横浜市")["messages"]]


def found(server, q, **params):
    listed = server.get("/sessions", q=q, **params)["sessions"]
    return [(each["excerpt"], each.get("message_id")) for each in listed if each["uuid"] == ROOM]


@pytest.mark.parametrize(
    ("q", "excerpt", "index"),
    [
        ("zoe", "Zoë 🦊: Zoetrope pizza", 0),
        ("🦊", "Zoë 🦊: Zoetrope pizza", 0),
        ("pizza ZOE", "Zoetrope pizza", 0),
        ("get_weather", SHOWN, 1),
        ("tromsø sleet", SHOWN, 1),
        ("weather 京都", SHOWN, 1),
        ("zur OPS", SHOWN, None),
        ("#zürich-ops", SHOWN, None),
        ("浜", SHOWN, None),
    ],
)
def test_only_a_search_everywhere_finds_these(keyed, ids, q, excerpt, index):
    assert found(keyed, q, everywhere=True) == [(excerpt, None if index is None else ids[index])]
    assert found(keyed, q) == []
    of_bob = keyed.http.get("/sessions", params={"q": q, "everywhere": True}, headers=BOB)
    assert of_bob.json()["sessions"] == []


@pytest.mark.parametrize("q", ["zo", "rich", "zoe weather", "function", "nsleet", "{"])
def test_parts_of_words_and_markup_do_not_match(keyed, ids, q):
    assert found(keyed, q, everywhere=True) == []


def test_a_tool_call_is_the_excerpt_of_a_reply_without_text(keyed, ids):
    assert found(keyed, "", limit=1000) == [(SHOWN, None)]


@pytest.mark.parametrize(
    "role, excerpt", [("assistant", "Yes."), ("user", "<think>Hm.</think> Yes.")]
)
def test_a_replys_excerpt_starts_after_its_thought(keyed, uuid, role, excerpt):
    keyed.put(uuid=uuid, messages=[{"role": role, "content": "<think>Hm.</think> Yes."}])
    assert keyed.get("/sessions", limit=1)["sessions"][0]["excerpt"] == excerpt


def test_the_index_follows_edits_and_forks(keyed, uuid):
    keyed.put(uuid=uuid)
    said = keyed.chat(uuid, "Hi", name="Quentin")["query_id"]
    keyed.http.patch(f"/sessions/{uuid}/messages/{said}", json={"content": "Bye"})
    keyed.post(uuid, "fork")
    assert len(keyed.get("/sessions", q="quentin bye", everywhere=True)["sessions"]) == 2
    keyed.http.delete("/messages?name=Quentin")
    assert keyed.get("/sessions", q="quentin", everywhere=True)["sessions"] == []


def test_every_match_in_a_conversation_is_listed(scripted, uuid):
    lines = [("The tide", None), ("Tidy", None), ("Hi", "Tide"), ("tide!", None)]
    messages = [{"role": "user", "content": text, "name": name} for text, name in lines]
    scripted.put(uuid=uuid, messages=messages)
    first, _, *rest = (message["id"] for message in scripted.get(f"/sessions/{uuid}")["messages"])
    for q, ids in {"TIDE": [first, *rest], "the tide": [first], "": []}.items():
        assert scripted.get(f"/sessions/{uuid}/matches?q={q}") == {"ids": ids}
