import json
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support.server import SCRIPTED, Server, events, eventually, forever, response_on


def idempotency_key(server, key, method="POST", path="/chat", **body):
    return server.http.request(method, path, json=body or None, headers={"Idempotency-Key": key})


@pytest.mark.slow
def test_a_retry_gets_the_first_reply_even_after_a_crash(tmp_path):
    with Server(tmp_path, "-a", "first", command=SCRIPTED) as server:
        server.put(uuid="a")
        first = idempotency_key(server, "k", uuid="a", query="Hi").json()
        server.stop(signal.SIGKILL)
    with Server(tmp_path, "-a", "second", command=SCRIPTED) as server:
        steps = server.steps
        assert idempotency_key(server, "k", query="Hi", uuid="a").json() == first
        assert server.steps == steps and server.said("a") == ["Hi", "ok"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_turn_outlives_its_client_and_a_retry_meanwhile_joins_it(scripted, uuid, stream):
    scripted.put(uuid=uuid)
    fields = {"max_length": 100, "stream": stream}
    forever(scripted, uuid, {"Idempotency-Key": uuid}, **fields).close()
    retry = idempotency_key(scripted, uuid, uuid=uuid, query="FOREVER", **fields)
    *deltas, reply = events(retry) if stream else [retry.json()]
    assert reply["text"] == "x" * 100 and deltas == [{"delta": reply["text"]}] * stream
    assert scripted.said(uuid) == ["FOREVER", reply["text"]]


def test_with_no_retry_at_all_it_is_still_stored(scripted, uuid):
    scripted.put(uuid=uuid)
    forever(scripted, uuid, {"Idempotency-Key": uuid}, max_length=50, stream=True).close()
    assert eventually(lambda: scripted.said(uuid)) == ["FOREVER", "x" * 50]


@pytest.mark.slow
def test_retries_that_give_up_do_not_fill_the_queue(scripted, uuid):
    scripted.put(uuid=uuid)
    body, key = {"uuid": uuid, "query": "FOREVER", "max_length": 300}, {"Idempotency-Key": uuid}
    forever(scripted, uuid, key, max_length=300).close()
    for _ in range(20):
        scripted.send("/chat", body, headers=key).close()
    assert idempotency_key(scripted, uuid, **body).json()["tokens"] == 300
    assert len(scripted.said(uuid)) == 2


def test_the_same_key_with_another_request_is_422(scripted, uuid):
    scripted.put(uuid=uuid)
    idempotency_key(scripted, uuid, uuid=uuid, query="Hi")
    for other in (
        idempotency_key(scripted, uuid, uuid=uuid, query="Bye"),
        idempotency_key(scripted, uuid, "PUT", "/prompt", uuid=uuid, query="Hi"),
        idempotency_key(scripted, uuid, "DELETE", f"/sessions/{uuid}"),
    ):
        assert (other.status_code, other.json()["error"]) == (422, "key_reused")
    assert scripted.said(uuid) == ["Hi", "ok"]


def test_a_failure_leaves_the_key_free(scripted, uuid):
    assert idempotency_key(scripted, uuid, uuid=uuid, query="Hi").status_code == 404
    scripted.put(uuid=uuid)
    assert idempotency_key(scripted, uuid, uuid=uuid, query="FAIL").status_code == 500
    assert idempotency_key(scripted, uuid, uuid=uuid, query="Hi").status_code == 200
    assert idempotency_key(scripted, "k" * 257, uuid=uuid, query="Hi").status_code == 400


def test_a_put_happens_once_however_many_arrive_together(scripted, uuid):
    with ThreadPoolExecutor(8) as pool:
        replies = list(
            pool.map(lambda _: idempotency_key(scripted, uuid, "PUT", "/prompt").json(), range(8))
        )
    assert replies == [replies[0]] * 8 and replies[0]["created"]
    scripted.chat(replies[0]["uuid"], "Hi")
    assert idempotency_key(scripted, uuid, "PUT", "/prompt").json() == replies[0]
    assert scripted.said(replies[0]["uuid"]) == ["Hi", "ok"]


def test_a_repeated_delete_spares_the_next_conversation_of_that_name(scripted, uuid):
    scripted.put(uuid=uuid)
    idempotency_key(scripted, f"{uuid} turn", uuid=uuid, query="Hi")
    first = idempotency_key(scripted, uuid, "DELETE", f"/sessions/{uuid}").json()
    assert idempotency_key(scripted, f"{uuid} turn", uuid=uuid, query="Hi").status_code == 404
    scripted.put(uuid=uuid)
    with forever(scripted, uuid, max_length=60) as running:
        assert idempotency_key(scripted, uuid, "DELETE", f"/sessions/{uuid}").json() == first
        assert json.load(response_on(running))["tokens"] == 60


def test_a_key_is_kept_for_a_day(scripted, uuid):
    scripted.put(uuid=uuid)
    for hours, stored in ((0, 2), (23, 2), (25, 4)):
        with sqlite3.connect(scripted.folder / "sessions.db") as db:
            then = "strftime('%Y-%m-%dT%H:%M:%fZ', 'now', ?)"
            db.execute(
                f"UPDATE receipts SET created = {then} WHERE key = ?", (f"-{hours} hours", uuid)
            )
        assert idempotency_key(scripted, uuid, uuid=uuid, query="Hi").is_success
        assert len(scripted.said(uuid)) == stored


def test_a_late_retry_spares_the_next_conversation_of_that_name(scripted, uuid):
    put = partial(idempotency_key, scripted, f"{uuid} put", "PUT", "/prompt", uuid=uuid)
    turn = partial(idempotency_key, scripted, f"{uuid} turn", uuid=uuid)
    first = put().json()
    turn(query="Deleted")
    scripted.http.delete(f"/sessions/{uuid}")
    scripted.put(uuid=uuid)
    scripted.chat(uuid, "New")
    assert put().json() == first
    assert (turn(query="Deleted").status_code, turn(query="Other").status_code) == (409, 422)
    assert scripted.said(uuid) == ["New", "ok"]


def test_a_redelivered_message_gets_the_first_reply_whatever_its_context(scripted, uuid):
    scripted.put(uuid=uuid)
    turn = partial(idempotency_key, scripted, uuid, uuid=uuid, query="Hi")
    assert turn(context="It is 9:00.").json() == turn(Context="It is 9:05.").json() == turn().json()
    assert scripted.said(uuid) == ["Hi", "ok"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_outside_a_conversation_is_stored_once(scripted, uuid, stream):
    def respond(key, **fields):
        body = {"input": uuid + key, "stream": stream, **fields}
        return idempotency_key(scripted, uuid + key, path="/v1/responses", **body)

    def final(answer):
        return list(events(answer))[-1]["response"] if stream else answer.json()

    with ThreadPoolExecutor(4) as pool:
        first, *retries = pool.map(lambda n: final(respond("1", instructions=f"9:0{n}")), range(4))
    assert retries == [first] * 3
    for key in ("continued", "branched"):
        again = [final(respond(key, previous_response_id=first["id"])) for _ in range(2)]
        assert again[0] == again[1] == scripted.get(f"/v1/responses/{again[0]['id']}")
    assert len(scripted.get(f"/sessions?q={uuid}1")["sessions"]) == 2
    assert scripted.get(f"/sessions/{first['id']}")["message_count"] == 4
    scripted.http.delete(f"/v1/responses/{first['id']}")
    assert respond("1").status_code == 409
    scripted.http.delete(f"/sessions/{first['id']}")
    assert respond("1").status_code == 404
