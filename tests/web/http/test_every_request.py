import json
import socket

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sessions.params.sampling import SamplingFields
from sessions.web.api.native.bodies import ChatBody, CompleteBody, PromptBody
from tests.support.server import SCRIPTED, Server, events, eventually

BODY = '{"query": "é", "max_length": 1}'


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """A server that may take 500 MB more than it has at its start."""
    with Server(tmp_path_factory.mktemp("capped"), command=SCRIPTED) as server:
        worker = psutil.Process(server.worker_pid)
        worker.rlimit(psutil.RLIMIT_DATA, (worker.memory_info().data + 500 * 10**6,) * 2)
        yield server


def refusal(response, status, code):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    assert response.json()["error"] == code
    return response.json()


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(BODY.encode("utf-8-sig"), id="bom"),
        pytest.param(BODY.replace(",", ",\r\n"), id="crlf"),
        pytest.param([BODY[:9].encode(), BODY[9:].encode()], id="chunked"),
        pytest.param(BODY.replace("1", '"1"'), id="number-as-text"),
        pytest.param(BODY.replace("1", "1.0"), id="integer-as-float"),
        pytest.param(BODY.replace("max_length", "max_new_tokens"), id="other-name"),
        pytest.param(BODY.replace("max_length", "Max_Tokens"), id="letter-case"),
        pytest.param(BODY.replace("{", '{"max_length": null, "seed": null,'), id="null"),
        pytest.param(BODY.replace("{", '{"stream": "false", "top_p": "0.7",'), id="text-values"),
        pytest.param(BODY.replace("é", "\r\n"), id="line-break-in-a-string"),
    ],
)
@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "text/plain"])
def test_a_body_is_read_as_people_send_it(scripted, content, content_type):
    content = iter(content) if isinstance(content, list) else content
    reply = scripted.http.post("/complete", content=content, headers={"Content-Type": content_type})
    assert (reply.json()["text"], reply.json()["prompt_tokens"]) == ("o", 2)
    assert "ignored" not in reply.json()


@pytest.mark.parametrize(
    "content, cause",
    [
        ("", "query is required"),
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        (b'{"query": "\xff"}', "not UTF-8"),
        pytest.param('{"seed": %s}' % ("9" * 5000), "too many digits", id="digits"),
        pytest.param(nested(100_000), "nested deeper", id="deep"),
        ('{"query": ""}', "prompt is empty"),
    ],
)
def test_a_bad_body_is_a_400_that_names_the_cause(scripted, content, cause):
    reply = refusal(scripted.http.post("/complete", content=content), 400, "invalid_request")
    assert cause in reply["message"]


@pytest.mark.parametrize(
    "field, value",
    [
        ("top_p", "1.5"),
        ("temperature", "true"),
        ("temperature", "NaN"),
        ("temperature", '"nan"'),
        ("temperature", "1e999"),
        ("temperature", "-1"),
        ("temperature", '"warm"'),
        ("max_tokens", "1.5"),
        ("max_length", "-2"),
        ("seed", "1e30"),
        ("repetition_penalty", "0"),
        ("stream", '"maybe"'),
        ("stop", "[true]"),
        ("stop", "[-1]"),
        ("stop", "[99999]"),
        ("stop", '{"a": 1}'),
        ("logit_bias", '{"word": 1}'),
        ("logit_bias", '{"99999": 1}'),
        ("logit_bias", "[[1, true]]"),
        ("logit_bias", '["12"]'),
        ("lora", '"/some/path"'),
        ("uuid", "true"),
        ("uuid", '""'),
        ("uuid", "1.5"),
        ("query", '{"a": 1}'),
        ("metadata", "[NaN]"),
    ],
)
def test_a_bad_value_is_a_400_that_names_the_field(scripted, field, value):
    scripted.put(uuid="values")
    content = f'{{"uuid": "values", "query": "Hi", "stream": true, "{field}": {value}}}'
    reply = refusal(scripted.http.post("/chat", content=content), 400, "invalid_request")
    assert reply["field"] == field and reply["message"].startswith(field)
    assert scripted.said("values") == []


def test_unknown_fields_are_listed(scripted, uuid):
    message = {"role": "USER", "content": "a", "mood": 1}
    put = scripted.put(uuid=uuid, prefx="", messages=[message] * 2, settings={"temprature": 1})
    assert put["ignored"] == ["prefx", "messages.mood", "settings.temprature"]
    assert scripted.chat(uuid, topk=1)["ignored"] == ["topk"]
    assert len(scripted.put(uuid=uuid, **{f"x{n}": 1 for n in range(200)})["ignored"]) == 100
    with scripted.http.stream("POST", "/complete", json={"query": "a", "stream": 1, "x": 1}) as r:
        assert list(events(r))[-1]["ignored"] == ["x"]


@pytest.mark.parametrize("half", [rb"\ude00", rb"\uD83D", b"\xed\xb8\x80"])
def test_half_a_surrogate_pair_becomes_a_replacement_character(scripted, half):
    scripted.put(uuid="halves")
    content = b'{"uuid": "halves", "query": "x %s \\ud83d\\ude42", "%s": 1}' % (half, half)
    assert scripted.http.post("/chat", content=content).json()["ignored"] == ["\ufffd"]
    scripted.chat("halves", "next")
    assert scripted.said("halves") == ["x \ufffd 🙂", "ok", "next", "ok"]


def test_content_may_be_text_parts_or_null_but_no_sound(scripted, uuid):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
    scripted.put(uuid=uuid, messages=[{"role": "user", "content": parts}, call])
    text = scripted.get(f"/sessions/{uuid}/prompt", query="c")["text"]
    assert text.startswith('USER: ab\nASSISTANT:<tool_call>\n{"name": "f"') and "None" not in text
    sound = {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "x"}}]}
    reply = refusal(scripted.http.put("/prompt", json={"messages": [sound]}), 400, "unsupported")
    assert "takes only text" in reply["message"]


def test_a_bad_message_is_named_by_its_place(scripted):
    body = {"messages": [{"role": "user"}, {"role": "robot"}]}
    reply = refusal(scripted.http.put("/prompt", json=body), 400, "invalid_request")
    assert reply["field"] == "messages[1].role"


@pytest.mark.slow
@pytest.mark.parametrize(
    "body, limit, status",
    [
        (lambda n: '{"x": "%s"}' % ("a" * (n - 9)), 10 * 2**20, 413),
        (lambda n: f'{{"x": {nested(n - 1)}}}', 64, 400),
        (lambda n: json.dumps({"messages": [{"role": "user"}] * n}), 10_000, 400),
        (lambda n: json.dumps({"settings": {"stop": ["a"] * n}}), 64, 400),
        (lambda n: json.dumps({"settings": {"stop": "é" * n}}), 1024, 400),
        (lambda n: json.dumps({"uuid": "🙂" * n}), 256, 400),
        (
            lambda n: json.dumps({"messages": [{"role": "user", "metadata": "a" * (n - 2)}]}),
            2**14,
            400,
        ),
        (lambda n: '{"x": [%s"]\\\\", "[,\\"{"]}' % ("[]," * (n - 5)), 655_360, 413),
        (lambda n: '{"x": [%s","]}' % ("0," * n), 2**21, 413),
        (lambda n: json.dumps(dict.fromkeys(range(n), 1)), 1000, 400),
        (lambda n: json.dumps({"settings": {"logit_bias": [[1, 1]] * n}}), 300_000, 400),
        (lambda n: json.dumps({"settings": {"samplers": ["top_k"] * n}}), 256, 400),
        (lambda n: json.dumps({"settings": {"dry_sequence_breakers": "é" * n}}), 1024, 400),
        (
            lambda n: json.dumps(
                {"messages": [{"role": "user", "Tool_Calls": [{"name": "f"}] * n}]}
            ),
            10_000,
            400,
        ),
        (
            lambda n: json.dumps({"tools": [{"name": "f", "description": "a" * (n - 68)}]}),
            2**20,
            400,
        ),
    ],
    ids=[
        *("body", "nesting", "messages", "stops", "stop-length", "uuid", "metadata", "items"),
        *("entries", "fields", "logit-bias", "samplers", "breaker-length", "calls", "tools"),
    ],
)
def test_each_limit_holds_just_above_and_not_at_it(capped, body, limit, status):
    assert capped.http.put("/prompt", content=body(limit)).status_code == 200
    over = capped.http.put("/prompt", content=body(limit + 1))
    assert over.status_code == status and str(limit) in over.json()["message"]


@pytest.mark.slow
def test_brackets_and_commas_in_a_text_are_not_counted(capped):
    assert capped.http.put("/prompt", json={"x": '[{"\\,' * 700_000}).status_code == 200


@pytest.mark.slow
def test_a_long_affix_for_each_of_many_messages_fits_the_memory_cap(capped):
    capped.put(uuid="affix", prefix="a" * 10**6, messages=[{"role": "user"}] * 10_000)
    refusal(capped.http.post("/chat", json={"uuid": "affix"}), 400, "context_exceeded")


def test_a_client_that_sends_everything_before_it_reads_sees_the_413(scripted):
    with scripted.send("/complete", {"query": "a" * 2**24}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.slow
def test_limits_are_settings_and_hold_for_chunked_bodies(tmp_path):
    with Server(tmp_path, "--max-body-bytes", 50, command=SCRIPTED) as server:
        refusal(server.http.put("/prompt", content=iter([b" " * 51])), 413, "too_large")
        assert server.put()["created"]


@pytest.mark.parametrize(
    "method, path, status, code",
    [
        ("GET", "/nothing", 404, "not_found"),
        ("GET", "/chat", 405, "method_not_allowed"),
        ("POST", "/prompt", 405, "method_not_allowed"),
        ("GET", "/sessions/nobody/messages", 404, "not_found"),
        ("DELETE", "/sessions/nobody", 404, "not_found"),
        ("GET", "/sessions/a%FFb", 400, "invalid_request"),
        ("GET", "/sessions/a/prompt?query=%FF", 400, "invalid_request"),
        ("GET", "/sessions?limit=0", 400, "invalid_request"),
        ("GET", "/sessions?cursor=x", 400, "invalid_request"),
        pytest.param("GET", "/sessions?x=" + "a" * 9000, 414, "too_large", id="long-line"),
    ],
)
def test_every_error_is_json(scripted, method, path, status, code):
    assert refusal(scripted.http.request(method, path), status, code)["message"]


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"nonsense\r\n\r\n",
        b"POST /chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: x\r\n\r\n",
        b"POST /chat HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"PUT /prompt HTTP/1.1\r\nHost: localhost\r\nContent-Length: 50\r\n\r\n",
    ],
)
def test_broken_http_gets_a_json_400(scripted, request_bytes):
    with socket.create_connection(("127.0.0.1", scripted.port), timeout=60) as connection:
        connection.sendall(request_bytes)
        connection.shutdown(socket.SHUT_WR)
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 400") and json.loads(body)["error"] == "invalid_request"


@pytest.mark.parametrize(
    "headers, allowed",
    [
        *(
            ({"Host": host}, True)
            for host in ["localhost", "LOCALHOST:1", "127.0.0.1:8013", "[::1]", "[::1]:8013"]
        ),
        *(
            ({"Host": host}, True)
            for host in ["a.localhost", "a.local", "a.internal", "bots.example"]
        ),
        ({"Host": socket.gethostname()}, True),
        *(({"Host": host}, False) for host in ["other.example", "localhost.example", "[", ""]),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, True),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, False),
        ({"Host": "other.example", "Origin": "http://other.example"}, False),
        ({"Origin": "https://app.example"}, True),
        ({"Origin": "http://app.example"}, False),
        ({"Origin": "null"}, False),
    ],
)
def test_a_page_from_elsewhere_gets_nothing(scripted, headers, allowed):
    response = scripted.http.get("/sessions", headers=headers)
    assert response.status_code == (200 if allowed else 403)
    shared = headers.get("Origin") == "https://app.example"
    assert ("access-control-allow-origin" in response.headers) == shared


def test_an_allowed_origin_passes_the_preflight_and_can_read_errors(scripted):
    headers = {"Origin": "https://app.example", "Access-Control-Request-Headers": "content-type"}
    preflight = scripted.http.options("/prompt", headers=headers)
    assert preflight.status_code == 204
    assert "PUT" in preflight.headers["access-control-allow-methods"]
    assert preflight.headers["access-control-allow-headers"] == "content-type"
    for response in (preflight, scripted.http.post("/chat", headers=headers)):
        assert response.headers["access-control-allow-origin"] == "https://app.example"


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
NAMES = st.sampled_from(["role", "content", "type", "text", "1", *SamplingFields.model_fields])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3)
)


@pytest.mark.parametrize(
    "method, path, model",
    [
        ("PUT", "/prompt", PromptBody),
        ("POST", "/chat", ChatBody),
        ("POST", "/complete", CompleteBody),
    ],
)
@given(data=st.data())
def test_no_value_gets_a_500(scripted, method, path, model, data):
    fields = data.draw(
        st.dictionaries(st.sampled_from(list(model.model_fields)), VALUES, max_size=2)
    )
    scripted.put(uuid="any")
    body = {"uuid": "any", "query": "Hi", "max_length": 3} | fields
    if "ignore_eos" in fields or "logit_bias" in fields:
        body["max_length"] = 3
    assert scripted.http.request(method, path, content=json.dumps(body)).status_code < 500


def test_an_unknown_path_is_in_the_log_and_not_in_the_metrics(scripted):
    error = scripted.http.post("/v1/images/edits%0A?key=secret", json={}).json()["error"]
    assert error["code"] == "not_found" and "/openapi.json" in error["message"]
    assert "ends in /v1" in scripted.http.get("/v2/models").json()["message"]
    assert scripted.http.get("/v1/chat/completions").status_code == 405
    lines = ["POST /v1/images/edits%0A 404", "GET /v2/models 404", "GET /v1/chat/completions 405"]
    eventually(lambda: all(line in scripted.log for line in lines))
    metrics = scripted.http.get("/metrics").text
    assert 'method="-",route="-",status="404"' in metrics
    assert "images" not in metrics and "key=secret" not in scripted.log
