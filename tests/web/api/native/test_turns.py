"""Streams, clients that leave, and requests that meet."""

import select
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from sessions.engine.speculative.drafts import MAX_DRAFT
from tests.support.server import SCRIPTED, Server, events, forever, queued, response_on


def test_a_stream_is_deltas_and_then_the_reply(scripted, uuid):
    scripted.put(uuid=uuid, settings={"stream": True})
    with scripted.http.stream("POST", "/chat", json={"uuid": uuid, "query": "Hi"}) as response:
        *deltas, last = events(response)
    assert deltas == [{"delta": "o"}, {"delta": "k"}]
    plain = scripted.chat(uuid, "Hi", stream=False)
    assert last["done"] is True and last["text"] == "ok" and set(last) == {*plain, "done"}


def test_a_bare_stop_string_is_no_list_of_letters(scripted):
    assert scripted.complete("a", stop="ko")["text"] == "ok"
    assert scripted.complete("a", stop_conditions="k")["text"] == "o"


def test_an_error_before_generation_has_its_status_even_for_a_stream(scripted, uuid):
    scripted.put(uuid=uuid)
    response = scripted.http.post(
        "/chat", json={"uuid": uuid, "query": "x" * 20000, "stream": True}
    )
    assert (response.status_code, response.json()["error"]) == (400, "context_exceeded")
    assert "20017" in response.json()["message"] and "16384" in response.json()["message"]
    assert scripted.said(uuid) == []


def test_a_later_error_is_the_last_event_and_stores_nothing(scripted, uuid):
    scripted.put(uuid=uuid)
    body = {"uuid": uuid, "query": "FAIL"}
    with scripted.http.stream("POST", "/chat", json=body | {"stream": True}) as response:
        *deltas, last = events(response)
    assert len(deltas) == 3 and (last["error"], last["done"]) == ("internal", True)
    assert scripted.http.post("/chat", json=body).status_code == 500
    scripted.chat(uuid, "Hi")
    assert scripted.said(uuid) == ["Hi", "ok"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_generation_and_stores_nothing(scripted, uuid, stream):
    scripted.put(uuid=uuid)
    forever(scripted, uuid, stream=stream, max_length=5000).close()
    steps = scripted.steps
    scripted.put(uuid=uuid, resume=True)  # Waits for the turn to end.
    time.sleep(0.1)
    assert scripted.steps - steps <= 2 * (1 + MAX_DRAFT)
    assert scripted.said(uuid) == []


def test_leaving_again_and_again_holds_no_lock_or_slot(scripted, uuid):
    scripted.put(uuid=uuid)
    body = {"uuid": uuid, "query": "FOREVER", "max_length": 0, "stream": True}
    for _ in range(20):
        with scripted.send("/chat", body) as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
    for n in range(50):
        with scripted.send("/chat", body | {"stream": n % 2}):
            time.sleep(n % 10 / 1000)
    scripted.chat(uuid, "Hi")
    assert scripted.said(uuid) == ["Hi", "ok"]
    with ExitStack() as streams:
        for _ in range(4):
            connection = streams.enter_context(scripted.send("/complete", body))
            assert response_on(connection).readline().startswith(b"data: ")


def test_changes_to_one_conversation_run_in_arrival_order(scripted, uuid):
    scripted.put(uuid=uuid)
    with forever(scripted, uuid):
        waiting = [
            queued(scripted, "/chat", {"uuid": uuid, "query": "replaced"}),
            queued(scripted, "/prompt", {"uuid": uuid}, "PUT"),
            *(queued(scripted, "/chat", {"uuid": uuid, "query": n}) for n in range(3)),
        ]
        assert select.select(waiting, [], [], 0)[0] == []
    assert [response_on(connection).status for connection in waiting] == [200] * 5
    assert scripted.said(uuid) == ["0", "ok", "1", "ok", "2", "ok"]


@pytest.mark.slow
def test_a_waiting_stream_is_kept_alive(scripted, uuid):
    scripted.put(uuid=uuid)
    with forever(scripted, uuid):
        response = response_on(scripted.send("/chat", {"uuid": uuid, "query": "a", "stream": True}))
        assert response.readline().startswith(b":")
    assert b'"done": true' in response.read()


def test_delete_ends_the_running_turn(scripted, uuid):
    scripted.put(uuid=uuid)
    with forever(scripted, uuid) as running:
        waiting = queued(scripted, "/chat", {"uuid": uuid, "query": "Hi"})
        assert scripted.http.delete(f"/sessions/{uuid}").status_code == 200
        assert [response_on(running).status, response_on(waiting).status] == [404, 404]
    assert scripted.put(uuid=uuid)["created"] and scripted.said(uuid) == []


def test_twenty_clients_write_and_read_while_one_streams(scripted, uuid):
    def client(n):
        for round in range(5):
            scripted.put(uuid=f"{uuid}{n}", messages=[{"role": "user", "content": round}])
            assert scripted.said(f"{uuid}{n}") == [str(round)]
        return scripted.said(uuid), scripted.get("/health")["status"]

    scripted.put(uuid=uuid)
    with forever(scripted, uuid, stream=True), ThreadPoolExecutor(20) as pool:
        assert list(pool.map(client, range(20))) == [([], "ok")] * 20


@pytest.mark.slow
def test_full_queues_refuse_at_once_and_health_still_answers(tmp_path):
    limits = ["--slots", 1, "--max-waiting", 3, "--max-waiting-per-conversation", 2]
    with Server(tmp_path, *limits, "--time-slice", 0, command=SCRIPTED) as server:
        server.put(uuid="a")
        body = {"uuid": "a", "query": "Hi"}
        with forever(server, "a"):
            waiting = [queued(server, "/chat", body) for _ in range(2)]
            one_full = server.http.post("/chat", json=body)
            # The second exceeds the limit, but completions have a right to half of the places.
            waiting += [queued(server, "/complete", body) for _ in range(2)]
            all_full = server.http.post("/complete", json=body)
            assert server.get("/health") and server.put(uuid="b")
        for response, status in ((one_full, 429), (all_full, 503)):
            assert (response.status_code, response.json()["error"]) == (status, "busy")
            assert response.headers["retry-after"] == "1"
        assert [response_on(connection).status for connection in waiting] == [200] * 4


@pytest.mark.slow
def test_sigterm_mid_stream_finishes_the_turn_and_frees_the_port(tmp_path):
    with Server(tmp_path, command=SCRIPTED) as server:
        server.put(uuid="a")  # Its connection stays open and idle.
        worker = Path(f"/proc/{server.worker_pid}")
        with forever(server, "a", stream=True, max_length=100) as connection:
            assert server.stop() == 0
            assert b'"finish_reason": "length"' in response_on(connection).read()
        assert not worker.exists()
    with Server(tmp_path, "--port", server.port, command=SCRIPTED) as again:
        assert again.said("a") == ["FOREVER", "x" * 100]


@pytest.mark.slow
def test_ctrl_c_ends_a_stream_with_an_error_and_stores_nothing(tmp_path):
    with Server(tmp_path, command=SCRIPTED) as server:
        server.put(uuid="a")
        with forever(server, "a", stream=True) as connection:
            assert server.stop(signal.SIGINT) == 0
            assert b'"error": "busy"' in response_on(connection).read()
    with Server(tmp_path, command=SCRIPTED) as again:
        assert again.said("a") == []
