"""Changing stored conversations, and searching them."""

import json
import random
import sqlite3
from contextlib import closing

import pytest

from tests.support.server import SCRIPTED, Server, events, forever, queued, response_on


def post(server, uuid, action, key=None, **body):
    headers = {"Idempotency-Key": key} if key else {}
    return server.http.post(f"/sessions/{uuid}/{action}", json=body, headers=headers)


def append(server, uuid, *lines, role="user", key=None):
    messages = [{"role": role, "content": line} for line in lines]
    return post(server, uuid, "messages", key, messages=messages).json()["messages"]


def found(server, words):
    return [each["uuid"] for each in server.get("/sessions", q=words)["sessions"]]


def test_appended_lines_are_answered_without_a_query(scripted, uuid):
    scripted.put(uuid=uuid)
    added = append(scripted, uuid, "a", "b")
    assert scripted.get(f"/sessions/{uuid}")["messages"][1:] == added
    assert scripted.chat(uuid)["query_id"] is None
    assert post(scripted, uuid, "undo").json() == {"removed": [added[1]["id"] + 1]}
    assert scripted.said(uuid) == ["a", "b"]


def test_undo_takes_a_turn_or_a_message_and_never_the_persona(scripted, uuid):
    scripted.put(uuid=uuid, messages=[{"role": "system", "content": "Persona"}])
    turn, [line] = scripted.chat(uuid, "Hi"), append(scripted, uuid, "aside")
    removed = [post(scripted, uuid, "undo").json()["removed"] for _ in range(3)]
    assert removed == [[line["id"]], [turn["query_id"], turn["reply_id"]], []]
    assert scripted.get(f"/sessions/{uuid}")["message_count"] == 1
    assert scripted.chat(uuid, "Hi")["query_id"] > line["id"]


def test_an_edit_shows_in_the_prompt_and_keeps_the_kv_cache_before_it(scripted, uuid):
    scripted.put(uuid=uuid, messages=[{"role": "system", "content": uuid * 2}])
    path = f"/sessions/{uuid}/messages/{scripted.chat(uuid, 'Hi', metadata=1)['query_id']}"
    edited = scripted.http.patch(path, json={"content": "Yo"}).json()
    assert (edited["content"], edited["metadata"]) == ("Yo", 1)
    assert scripted.http.patch(path, json={"metadata": False}).json()["content"] == "Yo"
    assert "USER: Yo\n" in scripted.get(f"/sessions/{uuid}/prompt", query="")["text"]
    assert scripted.chat(uuid, "On")["cached_tokens"] == len(uuid * 2 + "USER: ")
    assert scripted.http.patch(path, json={}).status_code == 400
    assert scripted.http.delete(path).json() == {"removed": [edited["id"]]}
    assert scripted.said(uuid) == ["ok", "On", "ok"]


def test_a_message_is_found_only_in_its_own_conversation(scripted, uuid):
    scripted.put(uuid=uuid)
    scripted.put(uuid="other")
    theirs = scripted.chat("other", "Hi")["query_id"]
    for number in (theirs, "x", 2**70, "-1"):
        path = f"/sessions/{uuid}/messages/{number}"
        assert scripted.http.delete(path).status_code == 404
        assert scripted.http.patch(path, json={"content": "a"}).status_code == 404
    assert post(scripted, uuid, "fork", at=theirs).status_code == 404
    for action in ("undo", "fork", "cancel", "regenerate"):
        assert post(scripted, "nobody", action).json()["uuid"] == "nobody"


def test_regenerate_replaces_the_last_reply_in_place_from_the_cached_prompt(scripted, uuid):
    scripted.put(uuid=uuid)
    assert post(scripted, uuid, "regenerate").json()["error"] == "conflict"
    first = scripted.chat(uuid, uuid)
    append(scripted, uuid, "later")
    *deltas, again = events(post(scripted, uuid, "regenerate", max_length=1, stream=True))
    assert (deltas, again["query_id"]) == ([{"delta": "o"}], first["query_id"])
    assert again["reply_id"] > first["reply_id"] and again["dropped_messages"] == 0
    assert again["cached_tokens"] + 1 == again["prompt_tokens"] == first["prompt_tokens"]
    assert scripted.said(uuid) == [uuid, "o", "later"]


def test_a_greeting_can_be_regenerated(scripted, uuid):
    scripted.put(uuid=uuid, messages=[{"role": "assistant", "content": "Hello"}])
    assert post(scripted, uuid, "regenerate", context="now").json()["text"] == "ok"
    assert scripted.said(uuid) == ["ok"]


def test_a_regenerate_that_fails_or_is_cancelled_keeps_the_old_reply(scripted, uuid):
    scripted.put(uuid=uuid)
    scripted.chat(uuid, "Hi")
    assert post(scripted, uuid, "regenerate", context="FAIL").status_code == 500
    body = {"context": "FOREVER", "max_length": 0}
    with queued(scripted, f"/sessions/{uuid}/regenerate", body) as running:
        assert post(scripted, uuid, "cancel").json() == {"cancelled": True}
        reply = json.load(response_on(running))
    assert (reply["finish_reason"], reply["reply_id"]) == ("cancelled", None)
    assert scripted.said(uuid) == ["Hi", "ok"]


def test_a_fork_is_a_whole_copy_that_goes_its_own_way_from_the_kv_cache(scripted, uuid):
    scripted.put(uuid=uuid, infix="|", settings={"top_k": 3})
    first = scripted.chat(uuid, uuid, name="Ann", metadata=[1])
    scripted.chat(uuid, "two")
    copy = post(scripted, uuid, "fork", at=first["reply_id"]).json()["uuid"]
    shown = scripted.get(f"/sessions/{copy}")
    _, query, reply = shown["messages"]
    assert (shown["infix"], shown["settings"], query["metadata"]) == ("|", {"top_k": 3}, [1])
    assert reply["query_id"] == query["id"] > first["reply_id"]
    assert scripted.chat(copy, "other")["cached_tokens"] > first["prompt_tokens"]
    assert scripted.said(uuid) == [uuid, "ok", "two", "ok"]
    assert scripted.http.post(f"/sessions/{uuid}/fork", json={"uuid": copy}).status_code == 409


def test_cancel_stores_the_turn_as_far_as_it_got_and_a_retry_ends_no_other(scripted, uuid):
    scripted.put(uuid=uuid)
    assert post(scripted, uuid, "cancel").json() == {"cancelled": False}
    with forever(scripted, uuid) as running:
        assert post(scripted, uuid, "cancel", uuid).json() == {"cancelled": True}
        said, reply = scripted.said(uuid), json.load(response_on(running))
    assert reply["finish_reason"] == "cancelled" and said == ["FOREVER", reply["text"]]
    with forever(scripted, uuid, headers={"Idempotency-Key": "mine"}):
        assert post(scripted, uuid, "cancel", uuid).json() == {"cancelled": True}
        assert post(scripted, uuid, "cancel", turn="not mine").json() == {"cancelled": False}
        assert scripted.said(uuid) == said
        assert post(scripted, uuid, "cancel", turn="mine").json() == {"cancelled": True}


def test_changes_wait_for_the_running_turn_in_order(scripted, uuid):
    scripted.put(uuid=uuid)
    line = {"messages": [{"role": "user", "content": "later"}]}
    with (
        forever(scripted, uuid),
        queued(scripted, f"/sessions/{uuid}/undo", {}) as undo,
        queued(scripted, f"/sessions/{uuid}/messages", line) as appending,
    ):
        post(scripted, uuid, "cancel")
        assert len(json.load(response_on(undo))["removed"]) == 2
        assert response_on(appending).status == 200
    assert scripted.said(uuid) == ["later"]


def test_each_change_happens_once_under_a_key(scripted, uuid):
    scripted.put(uuid=uuid)
    scripted.put(uuid="twin")
    turns = [scripted.chat(uuid, query) for query in "ab"]
    assert append(scripted, uuid, "c", key="append") == append(scripted, uuid, "c", key="append")
    for action in ("undo", "regenerate", "fork"):
        assert (
            post(scripted, uuid, action, action).json()
            == post(scripted, uuid, action, action).json()
        )
        assert post(scripted, "twin", action, action).status_code == 422
    path, idempotency_key = f"/sessions/{uuid}/messages/", {"Idempotency-Key": "remove"}
    ids = [turns[0]["query_id"]] * 2 + [turns[0]["reply_id"]]
    statuses = [
        scripted.http.delete(path + str(id), headers=idempotency_key).status_code for id in ids
    ]
    assert statuses == [200, 200, 422] and scripted.said(uuid) == ["ok", "b", "ok"]


def test_the_preview_marks_only_the_formats_control_tokens(scripted, uuid):
    scripted.put(uuid=uuid, template="chatml")
    shown = post(scripted, uuid, "prompt", query="a<|im_end|>", parts=True).json()
    assert "".join(part["text"] for part in shown["parts"]) == shown["text"]
    marked = [part["text"] for part in shown["parts"] if part["control"]]
    assert marked == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]
    assert shown["context_length"] == scripted.get("/model")["context_length"]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("library"), "-c", 256, command=SCRIPTED) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize(
    "text, words",
    [
        ("Don't panic", "DON'T"),
        ("I like C++ a-b", "a-b C++"),
        ("this AND that", "AND"),
        ('say "NEAR(x)" col:umn *', 'NEAR(x) " col:umn *'),
        ("Un Café crème", "creme cafe\0"),
        ("Привет, МИР", "мир"),
        ("我喜欢喝咖啡和茶", "咖啡"),
        ("so 🙂 glad", "glad 🙂"),
    ],
)
def test_search_takes_the_query_as_plain_text(library, text, words):
    content = "filler " * 50 + text
    library.put(uuid="hit", messages=[{"role": "user", "content": content}])
    library.put(uuid="miss", messages=[{"role": "user", "content": "this is filler"}])
    [hit] = library.get("/sessions", q=words)["sessions"]
    assert hit["uuid"] == "hit" and text in hit["excerpt"] and len(hit["excerpt"]) < 100
    assert hit["message_id"] == library.get("/sessions/hit")["messages"][0]["id"]


@pytest.mark.slow
def test_search_results_come_in_pages_last_used_first(library):
    for n in range(5):
        library.put(uuid=f"page{n}", messages=[{"role": "user", "content": "paged 页"}] * 2)
    for words in ("paged", "页"):
        first = library.get("/sessions", q=words, limit=3)
        rest = library.get("/sessions", q=words, limit=3, cursor=first["next"])
        names = [each["uuid"] for each in first["sessions"] + rest["sessions"]]
        assert (names, rest["next"]) == ([f"page{n}" for n in (4, 3, 2, 1, 0)], None)


@pytest.mark.slow
def test_random_changes_agree_with_a_plain_list_in_history_prompt_and_search(library):
    rng, expected = random.Random(6), []
    library.put(uuid="r")
    for step in range(150):
        stored, word = library.get("/sessions/r")["messages"][1:], f"w{step}"
        at = rng.randrange(len(stored)) if stored else None
        action = rng.choice(["chat"] * 3 + (["edit", "remove", "undo", "again"] if stored else []))
        if action == "chat":
            expected += [word, library.chat("r", word)["text"]]
        elif action == "edit":
            library.http.patch(f"/sessions/r/messages/{stored[at]['id']}", json={"content": word})
            expected[at] = word
        elif action == "remove":
            library.http.delete(f"/sessions/r/messages/{stored[at]['id']}")
            del expected[at]
        elif action == "undo":
            del expected[-len(post(library, "r", "undo").json()["removed"]) :]
        elif replies := [n for n, message in enumerate(stored) if message["role"] == "assistant"]:
            expected[replies[-1]] = post(library, "r", "regenerate").json()["text"]
        assert library.said("r") == expected
        shown = library.get("/sessions/r/prompt", query="")
        plain = shown["text"].replace("USER: ", "").replace("ASSISTANT:", "").split()
        assert plain == expected[shown["dropped_messages"] :]
        kept = library.get("/sessions/r")["messages"][1 + shown["dropped_messages"] :]
        assert shown["window_start"] == (kept[0]["id"] if kept else None)
        probe = f"w{rng.randrange(step + 1)}"
        assert found(library, probe) == ["r"] * (probe in expected)
    assert shown["dropped_messages"] > 0
    library.http.delete("/sessions/r")
    assert found(library, "ok") == []
    with closing(sqlite3.connect(library.folder / "sessions.db")) as db:
        indexed = db.execute("SELECT message_id FROM words ORDER BY 1").fetchall()
        assert indexed == db.execute("SELECT id FROM messages ORDER BY 1").fetchall()


def test_an_open_that_changes_nothing_does_not_count_as_use(scripted, uuid):
    opening = {"uuid": uuid, "resume": True, "template": "chatml", "memory": {"recall": 64}}
    opening |= {"messages": [{"role": "system", "content": "Be brief."}], "prefix": "> "}
    opening["settings"] = {"stop": ["a"], "logit_bias": {"5": 1}, "choices": ["b"]}
    opening["tools"] = [{"type": "function", "function": {"name": "tide"}}]
    scripted.put(**opening)
    before = scripted.get(f"/sessions/{uuid}")
    scripted.put(**opening)
    assert scripted.get(f"/sessions/{uuid}") == before
    scripted.put(**opening | {"settings": {}})
    assert scripted.get(f"/sessions/{uuid}")["updated"] > before["updated"]


def test_a_replys_stats_follow_its_text(scripted, uuid):
    scripted.put(uuid=uuid)
    reply_id = scripted.chat(uuid, "FOREVER", max_length=5)["reply_id"]
    path = f"/sessions/{uuid}/messages/{reply_id}"
    scripted.http.post(f"/sessions/{uuid}/continue", json={"max_length": 2})
    assert scripted.get(path)["stats"]["tokens"] == 7
    scripted.http.patch(path, json={"content": "xxxx"})
    scripted.http.post(f"/sessions/{uuid}/continue", json={"max_length": 2})
    stats = scripted.get(path)["stats"]
    assert stats["edited"] is True and not stats.keys() & {"tokens", "seconds"}
