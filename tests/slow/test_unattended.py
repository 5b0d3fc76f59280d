"""Stalled clients, full queues, a full disk, stopping, and what a monitor sees."""

import json
import socket
from contextlib import ExitStack

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import (
    SCRIPTED,
    Server,
    eventually,
    forever,
    response_on,
)

pytestmark = pytest.mark.slow


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {
        " ".join([s.name.removeprefix("sessions_"), *s.labels.values()]): s.value for s in samples
    }


def test_a_reader_that_stalls_holds_neither_the_engine_nor_health(tmp_path):
    flags = ["--slots", 1, "--time-slice", 0]
    with Server(tmp_path, *flags, command=SCRIPTED) as server, socket.socket() as stalled:
        body = {"query": "a", "stream": True, "max_length": 16000, "logit_bias": {"1": 500}}
        data = json.dumps(body | {"repetition_penalty": 1}).encode()
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        stalled.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 128)
        stalled.connect(("127.0.0.1", server.port))
        head = f"POST /complete HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        stalled.sendall(head.encode() + data)
        eventually(lambda: server.steps > 10)
        assert server.complete("b")["text"] == "ok" and server.steps > 16000
        assert server.get("/health") and server.log.count("POST /complete") <= 1


def test_the_default_queue_limits_hold_exactly_in_little_memory(tmp_path):
    with Server(tmp_path, command=SCRIPTED) as server, ExitStack() as open_requests:
        server.put(uuid="a")
        (tmp_path / "hang").touch()
        body, sent = {"uuid": "a", "query": "Hi"}, []
        for path, total, status in (("/chat", 1 + 16, 429), ("/complete", 4 + 256, 503)):
            while len(sent) < total:
                sent.append(open_requests.enter_context(server.send(path, body)))
            eventually(
                lambda: sum(map(metrics(server).get, ("waiting", "generating"))) == len(sent)
            )
            assert server.http.post(path, json=body).status_code == status
        assert server.get("/health")
        assert psutil.Process(server.worker_pid).memory_info().rss < 250 * 10**6
        (tmp_path / "hang").unlink()
        assert {response_on(connection).status for connection in sent} == {200}


def test_a_full_disk_is_a_507_and_service_resumes_with_room(tmp_path):
    with Server(tmp_path, command=SCRIPTED) as server:
        server.put(uuid="a")
        server.chat("a", "before")
        worker, unlimited = psutil.Process(server.worker_pid), psutil.RLIM_INFINITY
        worker.rlimit(psutil.RLIMIT_FSIZE, (4096, unlimited))  # Too small for one page of the WAL.
        with forever(server, "a", max_length=100) as running:
            assert server.http.delete("/sessions/a").status_code == 507
            assert response_on(running).status == 507
        for method, path in (("POST", "/chat"), ("PUT", "/prompt"), ("DELETE", "/sessions/a")):
            response = server.http.request(method, path, json={"uuid": "a", "query": "lost"})
            assert (response.status_code, response.json()["error"]) == (507, "disk_full")
        assert server.said("a") == ["before", "ok"] and server.complete("a")["text"] == "ok"
        worker.rlimit(psutil.RLIMIT_FSIZE, (unlimited, unlimited))
        server.chat("a", "after")
        assert server.said("a") == ["before", "ok", "after", "ok"]


def test_a_turn_that_outlasts_sigterm_gets_a_retryable_error_and_other_kv_caches_are_saved(
    tmp_path,
):
    with Server(tmp_path, command=SCRIPTED) as server:
        server.put(uuid="a", messages=[{"role": "system", "content": "s" * 100}])
        server.chat("a", "before")
        server.put(uuid="b")
        with forever(server, "b") as running:
            assert server.stop() == 0
            response = response_on(running)
            assert (response.status, response.getheader("Retry-After")) == (503, "1")
    # Prefetch would move the KV cache from the disk into a slot before the request.
    with Server(tmp_path, "--no-prefetch", command=SCRIPTED) as again:
        assert again.said("b") == [] and again.chat("a", "Hi")["cached_tokens"] >= 100
        assert metrics(again)["prompt_tokens_total disk"] >= 100


def test_metrics_add_up_to_the_replies(tmp_path):
    with Server(tmp_path, "--slots", 1, command=SCRIPTED) as server:
        replies = [server.complete(letter * 100) for letter in "aaba"]
        server.http.get("/sessions/absent")
        eventually(lambda: "/sessions/{uuid} 404" in server.log)
        found = metrics(server)
    assert [reply["cached_tokens"] for reply in replies] == [0, 99, 0, 99]
    assert (
        found.items()
        >= {
            "requests_total POST /complete 200": 4,
            "requests_total GET /sessions/{uuid} 404": 1,
            "prompt_tokens_total slot": 99,
            "prompt_tokens_total ram": 99,
            "prompt_tokens_total computed": 202,
            "generated_tokens_total": 12,
            "drafted_tokens_total": 0,
            "first_text_seconds_count": 4,
            "tokens_per_second_count": 4,
            "waiting": 0,
        }.items()
    )
