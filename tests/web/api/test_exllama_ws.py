"""ExLlamaV2's websocket protocol, through the `websockets` client."""

import json
import signal
import socket
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from sessions.config.settings import Settings
from sessions.engine.base import ModelInfo
from sessions.params.sampling import SamplingParams
from sessions.reply.params import ParamResolver
from sessions.web.api.exllama_ws.messages import DEFAULTS, InferMessage
from sessions.web.server.capacity import MAX_WEBSOCKETS
from tests.support import MODEL
from tests.support.scripted import ByteTokenizer
from tests.support.server import SCRIPTED, Server, eventually, free_port

pytestmark = pytest.mark.slow

KEYS = {"ann": "the-key-of-ann-0123", "bob": "the-key-of-bob-0123"}
CONTEXT = 16384
INFER = {"action": "infer", "text": "Hi", "max_new_tokens": 20, "stream": False}
FOREVER = INFER | {"text": "FOREVER", "max_new_tokens": 16000, "stream": True}


def serving(folder, *flags, **options):
    return Server(folder, "--ws-port", 0, *flags, command=SCRIPTED, **options)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--allow-origin", "https://app.example", "--max-waiting-per-conversation", 2]
    flags += ["--max-body-bytes", 3_000_000, "--max-waiting", 1]
    with serving(tmp_path_factory.mktemp("websocket"), *flags) as server:
        yield server
        assert "Traceback" not in server.log.replace("Generation failed.\nTraceback", "")
        assert "A request failed" not in server.log


@pytest.fixture
def ws(server):
    with dial(server) as connection:
        yield connection
    eventually(lambda: is_idle(server))


def dial(server, key=None, **options):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return connect(server.ws_url, additional_headers=headers, proxy=None, max_size=None, **options)


def send(ws, message=None, **fields):
    ws.send(json.dumps((message or {}) | fields))


def receive(ws):
    message = ws.recv(60)
    assert isinstance(message, str)
    return json.loads(message)


def ask(ws, message=None, **fields):
    send(ws, message, **fields)
    return receive(ws)


def past_chunks(ws):
    while (message := receive(ws)).get("response_type") == "chunk":
        pass
    return message


def is_idle(server):
    metrics = server.http.get("/metrics").text
    return "sessions_generating 0.0" in metrics and "sessions_waiting 0.0" in metrics


def refusal(opening):
    with pytest.raises(InvalidStatus) as caught, opening():
        pass
    return caught.value.response.status_code, json.loads(caught.value.response.body)["error"]


@pytest.mark.parametrize("action", ["echo", "stop"])
@pytest.mark.parametrize("ids", [{}, {"request_id": 123, "response_id": "é"}, {"request_id": None}])
def test_ids_come_back_as_they_were_sent(ws, action, ids):
    assert ask(ws, action=action, unknown=1, **ids) == {"action": action, **ids}


def test_tokens_are_counted_without_a_bos_and_with_special_ones(ws):
    assert ask(ws, action="estimate_token", text="é<|im_end|>a")["num_tokens"] == 4
    assert ask(ws, action="estimate_token", text="")["num_tokens"] == 0


@pytest.mark.parametrize(
    "length, kept",
    [(0, "aé</s>c"), (1, "c"), ("2", "</s>c"), (3.9, "</s>c"), (4, "é</s>c"), (10**30, "aé</s>c")],
)
def test_a_text_is_trimmed_to_whole_characters(ws, length, kept):
    reply = ask(ws, action="lefttrim_token", text="aé</s>c", trimmed_length=length)
    assert reply == {"action": "lefttrim_token", "trimmed_text": kept}


def test_only_the_end_of_a_huge_text_is_read(ws):
    text = "ab" * 1_000_000 + "end"
    assert ask(ws, action="estimate_token", text=text)["error"] == "too_large"
    trim = {"action": "lefttrim_token", "text": text}
    assert ask(ws, trim, trimmed_length=4)["trimmed_text"] == "bend"
    assert ask(ws, trim, trimmed_length=1_500_000)["error"] == "too_large"
    assert ask(ws, INFER, text=text, max_new_tokens=CONTEXT - 5)["util_text"] == "abend"


def test_an_infer_is_one_message_or_chunks_before_it(ws):
    head = {"action": "infer", "request_id": 1, "tag": [2], "util_text": "<s>Hi"}
    last = head | {"response_type": "full", "chunk": "", "response": "ok", "stop_reason": "eos"}
    asked = INFER | {"request_id": 1, "tag": [2], "customBos": "<s>"}
    assert ask(ws, asked) == last
    for stream_full in (False, True):
        send(ws, asked, stream=True, stream_full=stream_full)
        for chunk, so_far in (("o", "o"), ("k", "ok")):
            extra = {"response": so_far} if stream_full else {}
            assert receive(ws) == head | {"response_type": "chunk", "chunk": chunk} | extra
        assert receive(ws) == last


@pytest.mark.parametrize(
    "fields, response, reason",
    [
        ({"stop_conditions": "k"}, "o", "eos"),
        ({"stop_conditions": ord("k")}, "o", "eos"),
        ({"stop_conditions": ["zz", ord("o")]}, "", "eos"),
        ({"stop_conditions": "ox", "max_new_tokens": "1"}, "o", "num_tokens"),
        ({"bann_bann": ord("k"), "temperature": "0", "max_new_tokens": 2}, "o\0", "num_tokens"),
        ({"seed": "unknown", "regex": "a+", "top_k": 40.5, "min_p": None}, "ok", "eos"),
    ],
)
def test_how_an_infer_ends(ws, fields, response, reason):
    send(ws, INFER | fields, stream=True)
    chunks = ""
    while (reply := receive(ws))["response_type"] != "full":
        chunks += reply["chunk"]
    assert (chunks, reply["response"], reply["stop_reason"]) == (response, response, reason)


@pytest.mark.parametrize(
    "bos, room, used",
    [
        ("", 6, "ABCDEF"),
        ("", 5, "BCDEF"),
        ("<s>", 7, "<s>ABCDEF"),
        ("<s>", 3, "<s>EF"),
        ("12", 3, "12F"),
        ("<s>", 1, "<s>ABCDEF"),
        ("", -100, "ABCDEF"),
    ],
)
def test_a_prompt_loses_tokens_from_the_left(ws, bos, room, used):
    reply = ask(ws, INFER, text="ABCDEF", customBos=bos, max_new_tokens=CONTEXT - room)
    assert (reply["util_text"], reply["response"]) == (used, "ok")


def test_the_samplers_are_the_originals():
    model = ModelInfo(kind="", tokenizer=ByteTokenizer(), context=64, adapters=frozenset())
    resolver, settings = ParamResolver(model, "m", SamplingParams(top_k=1, stop=["no"])), Settings()

    def resolved(**fields):
        given = InferMessage.parse(INFER | fields, settings).sampling_params()
        g = resolver.resolve(given, defaults=DEFAULTS)
        assert g.penalize_prompt and not g.stop
        filters = g.temperature, g.top_k, g.top_p, g.top_a, g.min_p, g.typical, g.skew
        return *filters, g.repetition_penalty, g.frequency_penalty, g.presence_penalty

    assert resolved() == (0.9, 100, 0.8, 0, 0, 0, 0, 1.05, 0, 0)
    assert resolved(temperature=0.009, min_p=1) == (0, 100, 0.8, 0, 0, 0, 0, 1.05, 0, 0)
    given = {"temperature": 2, "top_k": 3, "top_p": 0.1, "top_a": 0.2, "min_p": 0.3}
    given |= {"typical": 0.4, "skew": 0.5, "rep_pen": 1.5, "freq_pen": 0.6, "pres_pen": 0.7}
    assert resolved(**{k: str(v) for k, v in given.items()}) == tuple(given.values())


@pytest.mark.parametrize(
    "message, cause",
    [
        ("{", "not valid JSON"),
        (b"\xff{}", "not UTF-8"),
        ("[]", "JSON object"),
        ('{"a":' + "[" * 99 + "]" * 99 + "}", "nested"),
        ({}, "action is required"),
        ({"action": "dance"}, "'lefttrim_token'"),
        ({"action": ["echo"]}, "action should be"),
        ({"action": "estimate_token"}, "text is required"),
        ({"action": "lefttrim_token", "text": "a", "trimmed_length": -1}, "trimmed_length"),
        (INFER | {"stream": None}, "stream is required"),
        (INFER | {"text": ""}, "text is empty"),
        (INFER | {"text": "FAIL"}, "Generation failed"),
        (INFER | {"max_new_tokens": 0}, "max_new_tokens"),
        (INFER | {"temperature": "hot"}, "temperature"),
        (INFER | {"bann_bann": [999]}, "bann_bann has a token id beyond"),
        (INFER | {"stop_conditions": 999}, "stop_conditions has a token id beyond"),
        (INFER | {"stop_conditions": ["a"] * 65}, "stop_conditions has 65 entries"),
        (INFER | {"customBos": "a" * CONTEXT}, "Shorten customBos"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_message_is_answered_and_the_connection_lasts(ws, message, cause):
    is_object = isinstance(message, dict)
    ws.send(json.dumps(message | {"request_id": 7}) if is_object else message)
    reply = receive(ws)
    assert (reply["response_type"], reply["stop_reason"]) == ("full", "error")
    assert cause in reply["message"] and reply.get("request_id") == (7 if is_object else None)
    assert ask(ws, INFER)["response"] == "ok"


def test_what_is_too_large_is_refused(ws):
    assert ask(ws, INFER, tag="a" * 20_000)["error"] == "too_large"
    with pytest.raises(ConnectionClosed) as closed:
        ask(ws, action="echo", text="a" * 3_000_000)
    assert closed.value.rcvd.code == 1009


def test_infers_wait_in_order_while_other_actions_are_answered(ws):
    send(ws, FOREVER, request_id=0)
    assert receive(ws)["chunk"] == "x"
    for number in (1, 2, 3):
        send(ws, INFER, request_id=number)
    refused = past_chunks(ws)
    assert refused["request_id"] == 3 and "wait for this connection" in refused["message"]
    send(ws, action="estimate_token", text="abc")
    assert past_chunks(ws)["num_tokens"] == 3
    send(ws, action="stop")
    assert past_chunks(ws) == {"action": "stop"}
    ends = [(m["request_id"], m["stop_reason"]) for m in (past_chunks(ws) for _ in range(3))]
    assert ends == [(0, "interrupted"), (1, "eos"), (2, "eos")]


def test_the_queue_is_that_of_http_and_leaving_frees_it(server, ws):
    with dial(server) as first, dial(server) as second:
        for connection in (first, first, first, second, second):
            send(connection, FOREVER, stream=False)
            assert ask(connection, action="echo") == {"action": "echo"}
        assert ask(ws, INFER)["error"] == "busy"
        assert server.http.post("/complete", json={"query": "Hi"}).status_code == 503
        first.socket.shutdown(socket.SHUT_RDWR)  # Without a closing handshake.
    eventually(lambda: is_idle(server), 30)
    assert ask(ws, INFER)["response"] == "ok"


def test_stop_takes_its_own_infer_or_its_keys_oldest(tmp_path):
    flags = [flag for name, key in KEYS.items() for flag in ("--api-key", f"{name}={key}")]
    with serving(tmp_path, *flags) as server, ExitStack() as stack:
        assert refusal(lambda: dial(server)) == (401, "unauthorized")
        assert refusal(lambda: dial(server, "wrong")) == (401, "unauthorized")
        names = ("bob", "ann", "ann", "ann", "ann")
        *running, idle = (stack.enter_context(dial(server, KEYS[name])) for name in names)
        for ws in running:
            assert ask(ws, FOREVER)["chunk"] == "x"
        bobs, oldest, middle, newest = running
        for stopper, stopped in ((newest, newest), (idle, oldest), (idle, middle), (idle, None)):
            send(stopper, action="stop")
            assert past_chunks(stopper) == {"action": "stop"}
            assert not stopped or past_chunks(stopped)["stop_reason"] == "interrupted"
        steps = server.steps
        eventually(lambda: server.steps > steps + 5, 30)
        send(bobs, action="echo")
        assert past_chunks(bobs) == {"action": "echo"}
        eventually(lambda: server.log.count("key=ann finish_reason=cancelled") == 3)


def test_foreign_pages_and_hosts_are_refused(server):
    assert refusal(lambda: dial(server, origin="https://other.example")) == (403, "forbidden")
    with dial(server, origin="https://app.example") as ws:
        assert ask(ws, action="echo") == {"action": "echo"}
    with socket.create_connection(("127.0.0.1", urlsplit(server.ws_url).port)) as own:
        assert refusal(lambda: connect("ws://rebound.example/a", sock=own)) == (403, "forbidden")


def test_connections_are_bounded(server):
    def opens(stack):
        with suppress(InvalidStatus):
            return stack.enter_context(dial(server))

    with ExitStack() as stack:
        for _ in range(MAX_WEBSOCKETS):
            last = eventually(lambda: opens(stack))
        assert refusal(lambda: dial(server)) == (503, "busy")
        assert server.complete("Hi")["text"] == "ok"
        last.close()
        assert ask(eventually(lambda: opens(stack)), INFER)["response"] == "ok"


def test_the_websockets_of_one_key_leave_room_for_another_key(tmp_path):
    flags = [part for name, key in KEYS.items() for part in ("--api-key", f"{name}={key}")]
    with serving(tmp_path, *flags) as server, ExitStack() as stack:
        for _ in range(MAX_WEBSOCKETS):
            stack.enter_context(dial(server, KEYS["ann"]))
        assert refusal(lambda: dial(server, KEYS["ann"])) == (503, "busy")
        assert ask(stack.enter_context(dial(server, KEYS["bob"])), INFER)["response"] == "ok"


def test_requests_are_logged_and_counted_without_their_text(server, ws):
    def counted():
        lines = server.http.get("/metrics").text.splitlines()
        infers = 'sessions_requests_total{method="WS",route="infer",status="200"}'
        return [
            sum(float(line.split()[1]) for line in lines if line.startswith(name))
            for name in (infers, "sessions_generated_tokens_total")
        ]

    assert ask(ws, action="SECRET")["error"] == "invalid_request"
    eventually(lambda: "WS - 400" in server.log)
    requests, tokens = counted()
    assert ask(ws, INFER, text="SECRET", request_id="SECRET")["response"] == "ok"
    eventually(lambda: counted() == [requests + 1, tokens + 3], 30)
    eventually(lambda: "WS infer 200" in server.log)
    assert "SECRET" not in server.log


def test_a_taken_port_is_one_clear_line(server, tmp_path):
    port, taken = free_port(), urlsplit(server.ws_url).port
    for flags, status in ((["--ws-port", taken], 3), (["--ws-port", port, "--port", port], 4)):
        with Server(tmp_path, *flags, command=SCRIPTED, wait=False) as second:
            assert second.process.wait(60) == status
        [line] = second.log.splitlines()
        assert line.startswith("Error: ") and "--ws-port" in line


def test_it_is_busy_while_loading_and_lets_replies_end_before_it_stops(tmp_path):
    (tmp_path / "keep-loading").touch()
    port = free_port()

    def answer():
        with suppress(ConnectionRefusedError):
            return refusal(lambda: connect(f"ws://127.0.0.1:{port}", proxy=None))

    with Server(tmp_path, "--ws-port", port, command=SCRIPTED, wait=False) as server:
        assert eventually(answer) == (503, "busy")
        (tmp_path / "keep-loading").unlink()
        server.wait_until_ready()
        silent = socket.create_connection(("127.0.0.1", port))
        with silent, dial(server) as idle, dial(server) as ws:
            assert ask(ws, FOREVER, max_new_tokens=400)["chunk"] == "x"
            server.process.terminate()
            assert past_chunks(ws)["response"] == "x" * 400
            with pytest.raises(ConnectionClosed) as closed:
                receive(idle)
            assert closed.value.rcvd.code == 1001
            assert server.process.wait(60) == 0
    socket.create_server(("127.0.0.1", port)).close()


def test_a_client_that_does_not_read_holds_up_no_stop(tmp_path):
    with serving(tmp_path) as server, dial(server, close_timeout=0) as stalled, dial(server) as ws:
        steps = server.steps
        send(stalled, FOREVER, tag="a" * 16_000, text="a" * 8000 + "FOREVER", max_new_tokens=8000)
        eventually(lambda: server.steps > steps + 600)
        assert ask(ws, FOREVER)["chunk"] == "x"
        server.process.send_signal(signal.SIGINT)
        assert "stopping" in past_chunks(ws)["message"]
        assert server.process.wait(60) == 0 and "SIGKILL" not in server.log
        stalled.socket.shutdown(socket.SHUT_RD)


def test_an_existing_client_on_the_real_model(tmp_path, cache_dir, reference_tokenizer):
    text = "<|im_start|>user\nName three colours.<|im_end|>\n<|im_start|>assistant\n"
    asked = {"action": "infer", "request_id": 123, "text": text, "max_new_tokens": 16}
    asked |= {"top_p": 0.8, "top_k": 1, "typical": 0, "temperature": 0.7, "rep_pen": 1.0}
    asked |= {"token_healing": False, "stop_conditions": "</s>"}
    with Server(tmp_path, "-m", MODEL, "-c", 512, "--cache-dir", cache_dir, "--ws-port", 0) as real:
        greedy = {"max_length": 16, "temperature": 0, "repetition_penalty": 1}
        expected = real.complete(text, add_bos=False, encode_special=True, **greedy)["text"]
        with dial(real) as ws:
            reply = ask(ws, asked, stream=False)
        assert expected and (reply["response"], reply["request_id"]) == (expected, 123)
        with dial(real, ping_interval=None) as ws:
            send(ws, asked, stream=True)
            chunks = ""
            while (reply := receive(ws))["response_type"] != "full":
                chunks += reply["chunk"]
            assert chunks == expected

            long = (text + "Grüße, 1234 times.\n") * 200
            ids = reference_tokenizer.encode(long, add_special_tokens=False)
            assert ask(ws, action="estimate_token", text=long)["num_tokens"] == len(ids)
            trimmed = ask(ws, action="lefttrim_token", text=long, trimmed_length=100)
            assert trimmed["trimmed_text"] == reference_tokenizer.decode(ids[-100:])
