"""GET /live, as a page polls it beside a bot."""

import json
import threading

import pytest
from click.testing import CliRunner

from sessions.cli import main
from tests.support.openai_client import RECITING
from tests.support.server import eventually, response_on
from tests.support.two_keys import BOB, ENDLESS, TwoKeyServer, answer_on

LINE = {"role": "user", "content": "a"}
CALL_START = '<tool_call>\n{"name": "f", "arguments": {"s": "'


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/chat", {"uuid": "{uuid}", "query": "Hi"}),
        ("PUT", "/prompt", {"uuid": "{uuid}"}),
        ("PUT", "/prompt", {"uuid": "{uuid}", "resume": True, "settings": {"top_k": 1}}),
        ("PATCH", "/sessions/{uuid}", {"system": "New"}),
        ("DELETE", "/sessions/{uuid}", {}),
        ("POST", "/sessions/{uuid}/messages", {"messages": [LINE]}),
        ("PATCH", "/sessions/{uuid}/messages/{id}", {"pinned": True}),
        ("DELETE", "/sessions/{uuid}/messages/{id}", {}),
        ("POST", "/sessions/{uuid}/undo", {}),
        ("POST", "/sessions/{uuid}/regenerate", {}),
        ("POST", "/sessions/{uuid}/continue", {}),
        ("PUT", "/sessions/{uuid}/summary", {"text": "So far."}),
        ("DELETE", "/messages?name={uuid}", {}),
        ("POST", "/v1/conversations/{uuid}/items", {"items": [LINE]}),
        ("POST", "/v1/responses", {"conversation": "{uuid}", "input": "Hi"}),
    ],
)
def test_every_change_shows_to_its_own_key_only(keyed, uuid, method, path, body):
    keyed.put(uuid=uuid, memory={"summary": 64})
    keyed.http.put("/prompt", json={"uuid": uuid}, headers=BOB)
    reply_id = keyed.chat(uuid, "Hi", name=uuid)["reply_id"]
    before, of_bob = keyed.live(uuid), keyed.live(uuid, BOB)
    assert before["version"] == keyed.get(f"/sessions/{uuid}")["version"] != of_bob["version"]
    assert (before["owner"], of_bob["owner"]) == ("ann", "bob") and keyed.live(uuid) == before
    content = json.dumps(body).replace("{uuid}", uuid)
    changed = keyed.http.request(method, path.format(uuid=uuid, id=reply_id), content=content)
    assert changed.status_code == 200, changed.text
    after = keyed.live(uuid)
    assert after["version"] != before["version"] and after["list"] != before["list"]
    assert (after["version"] is None) == (path == "/sessions/{uuid}" and method == "DELETE")
    assert keyed.live(uuid, BOB) == of_bob


def test_the_list_covers_its_limit_and_whether_more_follow(keyed):
    for name in "abcd":
        keyed.put(uuid=name)
    for name, is_seen in [("a", False), ("b", True), ("d", True)]:
        before = keyed.live(limit=2)["list"]
        keyed.http.delete(f"/sessions/{name}")
        assert (keyed.live(limit=2)["list"] != before) == is_seen


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_in_progress_grows_into_the_stored_one(keyed, uuid, stream):
    keyed.put(uuid=uuid)
    with (
        keyed.start(uuid, **ENDLESS, name="bot", stream=stream),
        keyed.start(uuid, uuid, query="Next") as waiting,
        keyed.send("/chat", {"uuid": uuid, "query": "Next"}, headers={"Idempotency-Key": uuid}),
    ):
        keyed.wait_for_queue(2)
        state = keyed.live(uuid)
        running, queued = state["turns"]
        assert state["replying"] == [uuid]
        assert (running["state"], queued["state"], queued["id"]) == ("running", "waiting", uuid)
        assert running["messages"] == [{"role": "user", "content": "FOREVER", "name": "bot"}]
        assert running["since"] == keyed.get(f"/sessions/{uuid}")["updated"]
        later = keyed.turn(uuid, lambda turn: turn["text"] > running["text"])
        of_bob = keyed.live(uuid, BOB)
        assert (of_bob["turns"], of_bob["replying"], of_bob["version"]) == ([], [], None)
        keyed.post(uuid, "cancel", turn=running["id"])
        assert answer_on(waiting)["text"] == "ok"
    assert keyed.said(uuid)[1].startswith(later["text"]) and keyed.live(uuid)["turns"] == []


def test_a_retry_that_still_waits_does_not_list_its_stored_turn(keyed, uuid):
    keyed.put(uuid=uuid)
    with (
        keyed.start(uuid, uuid, **ENDLESS) as first,
        keyed.start(uuid, f"{uuid}-bot", **ENDLESS),
        keyed.send("/chat", {"uuid": uuid, **ENDLESS}, headers={"Idempotency-Key": uuid}) as retry,
    ):
        keyed.wait_for_queue(2)
        keyed.post(uuid, "cancel")
        keyed.turn(uuid, lambda turn: turn["text"])
        listed = [turn["id"] for turn in keyed.live(uuid)["turns"]]
        keyed.post(uuid, "cancel")
        assert answer_on(retry) == answer_on(first)
    assert listed == [f"{uuid}-bot"]


def test_a_thought_and_the_reply_that_is_extended_or_replaced_are_shown(keyed, uuid):
    keyed.put(uuid=uuid, settings={"reasoning": "separate", "max_length": 0})
    with keyed.start(uuid, query="FOREVER", reply_prefix="<think>Hm ") as running:
        turn = keyed.turn(uuid, lambda turn: "x" in turn["reasoning"])
        assert turn["reasoning"].startswith("Hm x") and turn["text"] == ""
        keyed.post(uuid, "cancel")
        reply_id = answer_on(running)["reply_id"]
    for action in ("continue", "regenerate"):
        with keyed.start(uuid, path=f"/sessions/{uuid}/{action}"):
            turn = keyed.turn(uuid, bool)
            assert (turn["action"], turn["message_id"], turn["messages"]) == (action, reply_id, [])
            keyed.post(uuid, "cancel")


def test_a_tool_call_shows_once_it_is_complete(keyed, uuid):
    parameters = {"type": "object", "properties": {"s": {"type": "string"}}, "required": ["s"]}
    keyed.put(uuid=uuid, tools=[{"function": {"name": "f", "parameters": parameters}}])
    query = f'«{CALL_START}a"}}}}\n</tool_call>\n{CALL_START}» FOREVER'  # The second never ends.
    with keyed.send("/chat", {"uuid": uuid, "query": query, "max_length": 0}):
        (call,) = keyed.turn(uuid, lambda turn: turn["tool_calls"])["tool_calls"]
        keyed.post(uuid, "cancel")
    assert call["function"] == {"name": "f", "arguments": '{"s": "a"}'}
    assert keyed.get(f"/sessions/{uuid}")["messages"][-1]["tool_calls"] == [call]


def test_a_response_that_continues_a_chain_is_a_turn_of_it(keyed):
    chain = keyed.http.post("/v1/responses", json={"input": "Hi"}).json()["id"]
    with keyed.start(chain, path="/v1/responses", input="FOREVER", previous_response_id=chain):
        assert keyed.turn(chain, bool)["messages"][0]["content"] == "FOREVER"
    eventually(lambda: not keyed.live(chain)["turns"])


def test_a_turn_is_never_both_listed_and_stored_nor_neither(keyed, uuid):
    keyed.put(uuid=uuid)
    for _ in range(5):
        before = keyed.live(uuid)["version"]
        with keyed.start(uuid, **ENDLESS):
            stopping = threading.Thread(target=keyed.post, args=(uuid, "cancel"))
            stopping.start()
            while (state := keyed.live(uuid))["turns"]:
                assert state["version"] == before
            assert state["version"] != before
            stopping.join()


def test_a_poll_keeps_no_connection_and_leaves_no_trace(keyed):
    with keyed.send("/live", {}, "GET") as connection:
        assert response_on(connection).read() and connection.recv(1) == b""
    assert "/live 200" not in keyed.log
    assert 'route="/live",status="200"' not in keyed.http.get("/metrics").text
    assert keyed.http.get("/live", headers={"Authorization": "Bearer no"}).status_code == 401
    assert keyed.http.get("/live?limit=0").json()["field"] == "limit"
    eventually(lambda: "GET /live 401" in keyed.log)


def test_a_restart_changes_no_version_and_an_import_does(tmp_path):
    with TwoKeyServer(tmp_path, command=RECITING) as server:
        server.put(uuid="room")
        before = server.live("room")
    with TwoKeyServer(tmp_path, "--unload-after", "1s", command=RECITING) as server:

        def is_unloaded():
            assert server.live("room") == before
            return "sessions_loaded_models 0" in server.http.get("/metrics").text

        eventually(is_unloaded, 20)
        folder = ["--data-dir", str(tmp_path)]
        (tmp_path / "all.jsonl").write_text(CliRunner().invoke(main, ["export", *folder]).stdout)
        arguments = ["import", str(tmp_path / "all.jsonl"), "--if-taken", "replace", *folder]
        assert is_unloaded() and CliRunner().invoke(main, arguments).exit_code == 0
        after = server.live("room")
        assert after["version"] not in (None, before["version"]) and after["list"] != before["list"]
