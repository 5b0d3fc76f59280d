import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sessions.client import Client, Delta, Diverged, InvalidRequest, SessionsError, Unavailable
from tests.support.server import SCRIPTED, Server


@pytest.mark.slow
def test_a_stream_and_a_change_happen_once_through_kill_9(tmp_path, monkeypatch):
    monkeypatch.setattr("sessions.client._transport._MAX_PAUSE", 0.05)
    with Server(tmp_path, command=SCRIPTED) as first, ThreadPoolExecutor() as pool:
        client = Client(str(first.http.base_url))
        other = client.open("other")
        pieces = iter(client.open("a").stream("FOREVER", max_length=150))
        begun = next(pieces)
        for pid in (first.worker_pid, first.process.pid):
            os.kill(pid, signal.SIGKILL)
        first.process.wait(60)
        rest, appended = pool.submit("".join, pieces), pool.submit(other.append, "Hi")
        with Server(tmp_path, command=SCRIPTED, SESSIONS_PORT=first.port) as second, client:
            assert begun + rest.result() == "x" * 150
            assert second.said("a") == ["FOREVER", "x" * 150]
            assert [each.content for each in appended.result()] == second.said("other") == ["Hi"]


class Playback(BaseHTTPRequestHandler):
    """Gives the server's `answers` in turn, for failures that are hard to cause for real."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.path, self.headers, body))
        status, answer = self.server.answers.pop(0)
        if status is None:
            return
        self.send_response(status)
        if isinstance(answer, list):
            self.send_header("Content-Type", "text/event-stream")
            lines = (e if isinstance(e, str) else f"data: {json.dumps(e)}\n\n" for e in answer)
            answer = "".join(lines)
        self.end_headers()
        self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def playback(monkeypatch):
    monkeypatch.setattr("sessions.client._transport._MAX_PAUSE", 0.01)
    with ThreadingHTTPServer(("127.0.0.1", 0), Playback) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


BUSY = {"error": "busy", "message": "Try again shortly."}
OUTAGES = [(None, ""), (503, BUSY), (429, BUSY), (502, "<h1>Bad Gateway</h1>")]


def deltas(*texts):
    return [{"delta": text} for text in texts]


def whole(*texts):
    return 200, [*deltas(*texts), {"text": "".join(texts), "done": True}]


def test_all_tries_of_one_call_share_a_key(connect, playback):
    playback.answers = [*OUTAGES, (200, {"removed": [1]}), (200, {"removed": []})]
    chat = connect(playback.url).conversation("a")
    assert (chat.undo(), chat.undo()) == ([1], [])
    *tries, next_call = [headers["Idempotency-Key"] for _, headers, _ in playback.seen]
    assert tries == [tries[0]] * 5 and next_call != tries[0]


def test_a_retried_stream_gives_only_new_text(connect, playback):
    playback.answers = [
        (200, [*deltas("On", "e t"), 'data: {"del']),
        *OUTAGES,
        (200, [*deltas("O"), BUSY | {"done": True}]),
        whole("One", " two", " three"),
    ]
    stream = connect(playback.url).conversation("a").stream("Count")
    assert list(stream) == ["On", "e t", "wo", " three"]
    assert len({(headers["Idempotency-Key"], body) for _, headers, body in playback.seen}) == 1


@pytest.mark.parametrize("retried", [("One", " for all"), ("One",), ()])
def test_other_text_is_an_error_for_a_stream_only(connect, playback, retried):
    playback.answers = [(200, deltas("One two")), whole(*retried)] * 2
    chat, given = connect(playback.url).conversation("a"), []
    with pytest.raises(Diverged) as raised:
        for text in chat.stream("Count"):
            given.append(text)
    assert given == ["One two"]
    assert raised.value.reply.text == chat.say("Count").text == "".join(retried)


def thoughts(*texts):
    return [{"delta": "", "reasoning": text} for text in texts]


def test_a_retried_stream_gives_only_new_reasoning(connect, playback):
    playback.answers = [
        (200, thoughts("Le", "t m")),
        (200, [*thoughts("Let", " me see."), *deltas("Ye")]),
        (200, [*thoughts("Let me see."), *whole("Yes.")[1]]),
    ]
    assert list(connect(playback.url).conversation("a").stream("Well?").deltas()) == [
        *(Delta(reasoning=text) for text in ("Le", "t m", "e see.")),
        *(Delta(text=text) for text in ("Ye", "s.")),
    ]


def test_other_reasoning_is_an_error_only_if_it_was_yielded(connect, playback):
    playback.answers = [(200, thoughts("Hm")), (200, [*thoughts("Oh"), *whole("Yes.")[1]])] * 2
    chat, given = connect(playback.url).conversation("a"), []
    with pytest.raises(Diverged) as raised:
        for delta in chat.stream("Well?").deltas():
            given.append(delta)
    assert given == [Delta(reasoning="Hm")] and raised.value.reply.text == "Yes."
    assert list(chat.stream("Well?")) == ["Yes."]


def test_unknown_fields_pass_both_ways(connect, playback):
    reply = {"text": "a", "completions": [{"text": "a"}, {"text": "b"}], "reasoning": "Hm"}
    pieces = [{"delta": "b", "index": 1}, {"delta": "a", "index": 0}, {"delta": None}]
    playback.answers = [(200, [": ping\n\n", {"reasoning": "Hm"}, *pieces, reply | {"done": True}])]
    stream = connect(playback.url).stream_complete("Hi", n=2)
    assert list(stream) == ["a"] and stream.reply.raw == reply
    assert json.loads(playback.seen[0][2]) == {"query": "Hi", "n": 2, "stream": True}


def test_retries_end(connect, playback):
    playback.answers = [(503, BUSY)] * 100
    with pytest.raises(Unavailable, match="Try again shortly"):
        connect(playback.url, retry_for=0.1).conversation("a").say("Hi")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(Unavailable, match=f"No answer from http://{address} "):
            connect(f"http://me:secret@{address}", retry_for=0.1).health()
        held.listen()
        with pytest.raises(Unavailable, match="No answer"):
            connect(address, retry_for=0, timeout=0.05).health()


@pytest.mark.parametrize("answer", [(200, "<p>Hello"), (404, {"detail": "no"}), (301, "")])
def test_another_service_is_not_retried(playback, answer):
    playback.answers = [answer] * 2
    with Client(playback.url) as client:
        for call in (client.model, client.conversation("a").say):
            with pytest.raises(SessionsError, match="not as this service does"):
                call()


def test_the_environment_gives_url_and_key(playback, monkeypatch):
    playback.answers = [(200, {})]
    monkeypatch.setenv("SESSIONS_URL", f"{playback.url}/under/")
    monkeypatch.setenv("SESSIONS_KEY", "secret\r\n")
    with Client() as client:
        client.model()
    ((path, headers, _),) = playback.seen
    assert (path, headers["Authorization"]) == ("/under/model", "Bearer secret")
    with pytest.raises(InvalidRequest, match="one line of ASCII"):
        Client(key="a\nb")


def test_no_proxy_catches_loopback(connect, playback, scripted, monkeypatch):
    playback.answers = [(200, {"status": "proxied"})] * 2
    for name in ("http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, playback.url)
    for host in ("127.0.0.1", "LocalHost"):
        assert connect(f"{host}:{scripted.port}").health()["status"] == "ok"
    assert playback.seen == []
