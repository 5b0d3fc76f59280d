from urllib.parse import quote
from uuid import UUID

import pytest

from tests.support.server import SCRIPTED, Server


def pages(server, path, key, limit):
    cursor = ""
    while cursor is not None:
        page = server.get(path, limit=limit, cursor=cursor)
        yield page[key]
        cursor = page["next"]


def test_an_empty_put_makes_a_conversation_with_a_new_uuid(scripted):
    reply = scripted.http.put("/prompt").json()
    assert reply == {"message": "Prompt set", "uuid": reply["uuid"], "created": True}
    assert UUID(reply["uuid"]).version == 4


def test_a_number_and_its_text_are_one_conversation_and_replies_echo_each(scripted):
    assert scripted.put(uuid=-100123)["uuid"] == -100123
    assert scripted.chat("-100123", "a")["uuid"] == "-100123"
    assert scripted.chat(-100123.0, "b")["uuid"] == -100123
    assert scripted.said("-100123") == ["a", "ok", "b", "ok"]


@pytest.mark.parametrize(
    "name", ["#ops/general", "a/prompt", "100%", "a%2Fb", "a b+?\n\0", "🙂" * 256]
)
def test_any_uuid_can_be_addressed(scripted, name):
    path = "/sessions/" + quote(name, safe="")
    scripted.put(uuid=name)
    assert scripted.get(path)["uuid"] == name
    assert scripted.get(f"{path}/prompt", query="é+&")["text"] == "USER: é+&\nASSISTANT:"
    assert scripted.http.delete(path).json() == {"uuid": name, "deleted": True}
    assert scripted.http.get(path).status_code == 404


def test_a_conversation_shows_all_that_was_stored(scripted, uuid):
    scripted.put(uuid=uuid, postfix="|", settings={"max_tokens": "9", "logit_bias": [[5, False]]})
    reply = scripted.chat(uuid, "Hi", name="Ann", metadata={"at": [1, None], "big": 2**70})
    found = scripted.get(f"/sessions/{uuid}")
    assert found["settings"] == {"max_length": 9, "logit_bias": {"5": False}}
    assert (found["template"], found["prefix"], found["infix"]) == ("default", "USER: ", "|")
    assert found["message_count"] == 3 and found["created"] < found["updated"]
    _, query, answer = found["messages"]
    assert query == {
        "id": reply["query_id"],
        "role": "user",
        "content": "Hi",
        "name": "Ann",
        "metadata": {"at": [1, None], "big": 2**70},
        "created": query["created"],
        "version": query["version"],
    }
    assert (answer["id"], answer["role"]) == (reply["reply_id"], "assistant")


def test_a_long_conversation_shows_its_persona_and_newest_thousand_and_pages_the_rest(
    scripted, uuid
):
    lines = [{"role": "user", "content": n} for n in range(1500)]
    scripted.put(uuid=uuid, messages=lines)
    scripted.put(uuid=uuid, resume=True, messages=[{"role": "system", "content": "s"}] * 2)
    found = scripted.get(f"/sessions/{uuid}")
    assert found["message_count"] == 1502
    assert [m["content"] for m in found["messages"]] == ["s", "s", *map(str, range(500, 1500))]
    paged = list(pages(scripted, f"/sessions/{uuid}/messages", "messages", 751))
    assert [len(page) for page in paged] == [751, 751]
    assert [m["content"] for page in paged for m in page] == ["s", "s", *map(str, range(1500))]


@pytest.mark.slow
def test_conversations_are_listed_last_used_first(tmp_path):
    with Server(tmp_path, command=SCRIPTED) as server:
        assert server.get("/sessions", limit="", cursor="") == {"sessions": [], "next": None}
        for name in "abcde":
            server.put(uuid=name)
        server.chat("b", "Hi")
        server.get("/sessions/a/prompt", query="changes nothing")
        paged = pages(server, "/sessions", "sessions", 2)
        assert ["".join(each["uuid"] for each in page) for page in paged] == ["be", "dc", "a"]


def test_the_preview_takes_the_body_of_chat_and_changes_nothing(scripted, uuid):
    scripted.put(uuid=uuid)
    before = scripted.get(f"/sessions/{uuid}")
    body = {"uuid": uuid, "query": "Hi", "name": "Ann", "context": "Noon. ", "stream": False}
    preview = scripted.http.post(f"/sessions/{uuid}/prompt", json=body).json()
    text = "USER: Noon. Ann: Hi\nASSISTANT:"
    room = {"dropped_messages": 0, "window_start": None, "context_length": 16384}
    room |= {"reserved": 256, "free": 16384 - 256 - len(text)}
    room |= {"summary": "", "memory": {"recall": 0, "summary": 0}}
    assert preview == {"text": text, "tokens": list(text.encode()), "recalled": [], **room}
    assert scripted.get(f"/sessions/{uuid}") == before
    assert scripted.chat(**body)["prompt_tokens"] == len(text)


def test_the_templates_are_listed(scripted):
    named = {each["name"]: each for each in scripted.get("/templates")["templates"]}
    assert " ".join(named) == "alpaca chatml default gemma llama3 mistral phi3 vicuna zephyr"
    assert named["default"]["prefix"] == "USER: "


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("flags, status", [([], 404), (["--legacy"], 200)])
def test_an_unknown_uuid(tmp_path, flags, status, stream):
    with Server(tmp_path, *flags, command=SCRIPTED) as server:
        response = server.http.post("/chat", json={"uuid": 7, "query": "Hi", "stream": stream})
    assert response.status_code == status
    assert response.json() == {"uuid": 7, "error": "not_found", "message": "not found"}
