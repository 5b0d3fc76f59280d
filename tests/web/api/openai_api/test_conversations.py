"""/v1/conversations and its turns, through the official client."""

import json
from uuid import uuid4

import openai
import pytest

from tests.support.conversations import ITEMS, KEYS, THINKS_AND_CALLS, TOOL, listed, respond, start
from tests.support.openai_client import ADD, THOUGHT, TWO_CALLS, connect, user


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It also has a second model, and a default and a cap for the length of a reply."""
    folder = tmp_path_factory.mktemp("conversations")
    flags = ["--v1-max-tokens", 200, "--v1-max-tokens-cap", 220]
    with start(folder, *flags, "--models", json.dumps({"other": str(folder)})) as server:
        yield server
        assert "A request failed" not in server.log and "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(server):
    with connect(server, KEYS["ann"]) as client:
        yield client


@pytest.fixture
def id(client):
    return client.conversations.create().id


def without_ids(items):
    return [{name: value for name, value in item.items() if name != "id"} for item in items]


def references(items):
    return [{"type": "item_reference", "id": item.id} for item in items]


def test_a_conversation_is_created_updated_and_deleted(client, server):
    created = client.conversations.create(items=user("Hi"), metadata={"topic": "sums"})
    assert client.conversations.retrieve(created.id) == created
    assert (created.metadata, server.said(created.id)) == ({"topic": "sums"}, ["Hi"])
    assert client.conversations.update(created.id, metadata={"a": "b"}).metadata == {"a": "b"}
    server.put(uuid=created.id, resume=True)
    assert server.get(f"/sessions/{created.id}")["metadata"] == {"a": "b"}
    response = respond(client, created.id, [])
    assert client.conversations.delete(created.id).deleted
    with pytest.raises(openai.NotFoundError, match="no conversation with that id"):
        respond(client, created.id, "Hi")
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)


def test_items_come_back_as_input_however_they_were_batched(client, server, id):
    added = [client.conversations.items.create(id, items=[item]).data for item in ITEMS]
    items = listed(server, id)
    assert [item.id for [item] in added] == [item["id"] for item in items]
    copy = client.conversations.create(items=items).id
    assert without_ids(listed(server, copy)) == without_ids(items)
    prompts = {server.get(f"/sessions/{each}/prompt")["text"] for each in (id, copy)}
    assert len(prompts) == 1 and server.said(id) == ["Add them.", "Sure.", "1", "2"]
    assert client.conversations.items.retrieve(items[4]["id"], conversation_id=id).call_id == "two"
    with pytest.raises(openai.NotFoundError):
        client.conversations.items.retrieve(items[0]["id"], conversation_id=copy)


@pytest.mark.parametrize("limit", [1, 3])
def test_pages_can_end_within_a_reply(client, server, limit):
    id = client.conversations.create(items=[*ITEMS[:5], *ITEMS[4:]]).id  # A call id repeats.
    ids = [item["id"] for item in listed(server, id)]
    assert len(set(ids)) == len(ITEMS) + 1
    items = client.conversations.items
    assert [each.id for each in items.list(id, order="asc", limit=limit)] == ids
    assert [each.id for each in items.list(id, limit=limit)] == ids[::-1]


@pytest.mark.parametrize("order", [[6, 5, 4, 3, 2, 1, 0], [3, 1, 2, 0, 4, 5, 6]])
def test_deleting_an_item_leaves_the_others_and_their_ids(client, server, order):
    id = client.conversations.create(items=ITEMS).id
    left = dict(enumerate(listed(server, id)))
    for index in order:
        deleted = client.conversations.items.delete(left.pop(index)["id"], conversation_id=id)
        assert deleted.id == id and listed(server, id) == list(left.values())
    assert server.said(id) == []


def test_a_streamed_turn_with_a_thought_and_tools_is_a_native_turn(client, server, id):
    fields = {"tools": [TOOL], "instructions": "Be brief."}
    *_, last = respond(client, {"id": id}, THINKS_AND_CALLS, stream=True, **fields)
    first = last.response
    assert [item.type for item in first.output] == ["reasoning", "message", *["function_call"] * 2]
    assert [item["id"] for item in listed(server, id)[1:]] == [item.id for item in first.output]
    assert client.responses.retrieve(first.id) == first and first.conversation.id == id
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
        for call in first.output[2:]
    ]
    assert respond(client, id, results, **fields).output_text == "3"
    assert server.chat(id, "«Bye»")["text"] == "Bye"
    _, query, reply, *_ = server.get(f"/sessions/{id}")["messages"]
    assert (reply["query_id"], reply["reasoning"]) == (query["id"], "Hm.")
    assert reply["provenance"]["params"]["temperature"] == 0.5
    assert server.said(id)[1:] == ["Sure.", "3", "3", "3", "«Bye»", "Bye"]
    assert "Be brief" not in server.get(f"/sessions/{id}/prompt", query="a")["text"]


def test_a_native_conversation_keeps_its_settings_and_tools(client, server):
    settings = {"lora": "loud", "max_length": 2, "stream": True}
    server.put(uuid="room/1", messages=[{"role": "system", "content": "Sir."}], settings=settings)
    response = respond(client, "room/1", "«hello»")
    assert (response.output_text, response.model, response.max_output_tokens) == ("HE", "loud", 2)
    roles = [item.role for item in client.conversations.items.list("room/1")]
    assert roles == ["assistant", "user", "system"]
    server.put(uuid=7, tools=[ADD])
    assert respond(client, "7", TWO_CALLS).output[-1].name == "add"


def test_without_a_model_the_conversations_answers(client, server):
    server.put(uuid="moved", settings={"model": "other"})
    names = [respond(client, "moved", "Hi", model=name).model for name in ("", "scripted")]
    replies = server.get("/sessions/moved")["messages"][2::2]
    assert names == [reply["provenance"]["model"] for reply in replies] == ["other", "scripted"]
    with pytest.raises(openai.NotFoundError, match=r"'scripted'.*'other'"):
        respond(client, "moved", "Hi", model="othr")


def test_the_window_pins_and_recall_apply(client, server):
    server.put(uuid="long", memory={"recall": 200})
    lines = ["My cat is Tibbles.", *(f"Line {n} " + "of talk " * 9 for n in range(40))]
    pin = {"role": "user", "content": "Pinned.", "pinned": True}
    respond(client, "long", [pin, *(item for line in lines for item in user(line))])
    response = respond(client, "long", "Which cat?")
    _, pinned, cat, *_, reply = server.get("/sessions/long")["messages"]
    assert response.usage.input_tokens < 2048 and pinned["pinned"]
    assert cat["id"] in reply["provenance"]["recalled"]
    assert reply["provenance"]["window_start"] > cat["id"]


def test_nothing_is_stored_without_store_or_after_a_failure(client, server, id):
    assert respond(client, id, "Hi", store=False).output_text == "ok"
    with pytest.raises(openai.BadRequestError, match="input is required"):
        respond(client, id, [])
    with pytest.raises(openai.BadRequestError, match="model's maximum context length is 2048"):
        respond(client, id, [*user("Hi"), *user("long " * 500)])
    assert listed(server, id) == []


def test_a_response_of_a_conversation_can_be_branched_from_and_deleted(client, server, id):
    response = respond(client, id, THOUGHT)
    items = listed(server, id)
    branch = client.responses.create(input="And?", previous_response_id=response.id)
    assert server.said(branch.id) == [THOUGHT, "Yes.", "And?", "ok"]
    client.responses.delete(response.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)
    assert listed(server, id) == items


def test_a_retry_with_an_idempotency_key_changes_nothing(client, server):
    def twice(call, *arguments, **fields):
        headers = {"Idempotency-Key": str(uuid4())}
        first, second = (call(*arguments, extra_headers=headers, **fields) for _ in range(2))
        if isinstance(first, openai.Stream):
            first, second = (list(each)[-1] for each in (first, second))
            assert first.response == second.response
        else:
            assert first == second
        return first

    id = twice(client.conversations.create).id
    [item] = twice(client.conversations.items.create, id, items=user("One")).data
    twice(respond, client, id, "Two")
    twice(respond, client, id, TWO_CALLS, tools=[TOOL], stream=True)
    twice(client.conversations.items.delete, item.id, conversation_id=id)
    assert server.said(id) == ["Two", "ok", TWO_CALLS, "Sure."]


def test_deleting_the_conversation_ends_its_running_turn(client, server, id):
    stream = respond(client, id, "FOREVER", stream=True)
    next(stream)
    client.conversations.delete(id)
    with pytest.raises(openai.APIError, match="not found"):
        list(stream)


def test_a_reference_stands_for_its_item_until_that_is_deleted(client, server):
    def create(input):
        return client.responses.create(input=input, tools=[TOOL])

    first = create(THINKS_AND_CALLS)
    by_value = [item.model_dump(exclude_none=True) for item in first.output]
    copies = [create([*items, *user("?")]).id for items in (by_value, references(first.output))]
    assert without_ids(listed(server, copies[0])) == without_ids(listed(server, copies[1]))
    assert create([{"id": first.output[1].id}, *user("?")]).output_text == "ok"
    client.conversations.items.delete(first.output[1].id, conversation_id=first.id)
    with pytest.raises(openai.NotFoundError, match=first.output[1].id):
        create(references(first.output))
    client.responses.delete(first.id)
    for reference in [*references(first.output), {"id": "msg_" + "9" * 30}, {"id": "other"}]:
        with pytest.raises(openai.NotFoundError, match="no stored item"):
            create([reference])


def test_a_reply_that_ended_in_its_thought_can_be_referenced(client):
    cut = client.responses.create(input=THOUGHT, max_output_tokens=10)
    assert [item.type for item in cut.output] == ["reasoning", "message"] and not cut.output_text
    input = [*references(cut.output), *user("?")]
    assert client.responses.create(input=input).output_text == "ok"


def test_references_cannot_expand_without_bound(client, id):
    added = client.conversations.items.create(id, items=user("a" * 20_000)).data
    with pytest.raises(openai.APIStatusError, match="referenced items") as raised:
        client.conversations.items.create(id, items=references(added) * 600)
    assert raised.value.status_code == 413


def test_another_key_reaches_nothing(client, server, id):
    response = respond(client, id, "Hi")
    items = client.conversations.items.list(id).data
    with connect(server, KEYS["bob"]) as bob:
        own = bob.conversations.create().id
        for call in (
            lambda: bob.conversations.items.list(id),
            lambda: bob.conversations.update(id, metadata={}),
            lambda: bob.conversations.delete(id),
            lambda: bob.responses.retrieve(response.id),
            lambda: respond(bob, id, "Hi"),
            lambda: respond(bob, own, references(items[:1])),
            lambda: respond(bob, own, references(items[1:])),
            lambda: bob.conversations.items.delete(items[1].id, conversation_id=own),
        ):
            with pytest.raises(openai.NotFoundError):
                call()
    assert server.said(id) == ["Hi", "ok"]


@pytest.mark.parametrize("asked, tokens", [(None, 200), (3, 3), (210, 210), (999, 220), (-1, 220)])
def test_a_reply_has_the_default_length_or_at_most_the_cap(server, id, asked, tokens):
    for route, body in (
        ("completions", {"prompt": "DICE"}),
        ("chat/completions", {"messages": user("DICE")}),
        ("responses", {"input": "DICE", "conversation": id}),
    ):
        reply = server.http.post(f"/v1/{route}", json=body | {"max_tokens": asked}).json()
        usage = reply["usage"]
        assert usage.get("output_tokens", usage.get("completion_tokens")) == tokens
    assert (reply["max_output_tokens"], reply["status"]) == (tokens, "incomplete")
