import pytest

from tests.support.server import SCRIPTED, Server, eventually

pytestmark = pytest.mark.slow

KEYS = {
    "ann": "secret-of-ann==",
    "ann's next": "secret-rotated",
    "bob": "secret-of-bob",
    "-": "secret,plain",
}
SECRET = "A secret persona, long enough for its state to be worth keeping. " * 3


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    entries = [f"ann={KEYS['ann']}", "ann=secret-rotated", f"bob={KEYS['bob']}", KEYS["-"]]
    flags = [flag for entry in entries for flag in ("--api-key", entry)]
    with Server(tmp_path_factory.mktemp("keys"), *flags, command=SCRIPTED) as server:
        yield server
    assert "secret" not in server.log.lower()


def holding(server, name):
    server.http.headers["Authorization"] = f"bearer  {KEYS[name]}"
    return server


@pytest.mark.parametrize(
    "header", [None, "Bearer", "Bearer secret", "Bearer ann", "Basic secret-of-bob", b"Bearer \xff"]
)
def test_every_route_but_health_needs_a_key(server, header):
    paths = holding(server, "bob").get("/openapi.json")["paths"] | {"/nothing": ["get"]}
    del server.http.headers["Authorization"]
    for path, methods in paths.items():
        for method in methods:
            headers = {"Authorization": header} if header else {}
            response = server.http.request(
                method, path.replace("{uuid}", "a").replace("{id}", "1"), headers=headers
            )
            assert response.status_code == (200 if path == "/health" else 401), path
    assert (response.json()["error"], response.headers["www-authenticate"]) == (
        "unauthorized",
        "Bearer",
    )


def test_each_name_sees_only_its_own_conversations(server):
    holding(server, "ann").put(uuid="room")
    server.chat("room", "Ann's secret")
    for name in ("bob", "-"):
        assert holding(server, name).get("/sessions")["sessions"] == []
        for method, path in [("GET", ""), ("GET", "/messages"), ("GET", "/prompt"), ("DELETE", "")]:
            assert server.http.request(method, f"/sessions/room{path}").status_code == 404
        assert server.http.post("/chat", json={"uuid": "room", "query": "a"}).status_code == 404
        assert server.put(uuid="room")["created"]
    assert holding(server, "ann's next").said("room") == ["Ann's secret", "ok"]


def test_cached_tokens_and_idempotency_keys_tell_nothing_of_another_name(server):
    def cached(name):
        holding(server, name).put(uuid="c", messages=[{"role": "system", "content": SECRET}])
        body, idempotency_key = {"uuid": "c", "query": name}, {"Idempotency-Key": "same"}
        chat = server.http.post("/chat", json=body, headers=idempotency_key).json()
        return chat["cached_tokens"], server.complete(SECRET)["cached_tokens"]

    assert cached("ann") == cached("bob") == (0, len(SECRET) - 1)
    assert holding(server, "-").complete(SECRET)["cached_tokens"] == 0


@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses"])
def test_openais_routes_share_no_kv_cache_between_names(server, route):
    def is_cached(name):
        text = route + SECRET
        field = {"completions": "prompt", "responses": "input"}.get(route, "messages")
        body = {field: [{"role": "user", "content": text}] if field == "messages" else text}
        usage = holding(server, name).http.post(f"/v1/{route}", json=body).json()["usage"]
        details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
        return details["cached_tokens"] >= len(SECRET)

    assert [is_cached(name) for name in ("ann", "ann's next", "bob")] == [False, True, False]


def test_with_a_key_any_host_name_is_answered(server):
    assert holding(server, "bob").http.get("/sessions", headers={"Host": "a.example"}).is_success


def test_the_log_has_one_line_for_each_request_and_no_text(server):
    holding(server, "bob").put(uuid="secret room")
    eventually(lambda: "PUT /prompt 200" in server.log.splitlines()[-1])
    before = len(server.log.splitlines())
    server.get("/sessions/secret room/prompt", query="secret")
    server.chat("secret room", "secret", secret_field=1)
    server.http.post("/chat", content='{"secret')
    server.http.get("/sessions/secret/absent?secret")
    with server.send("/sessions/a/prompt?query=a secret", {}, "GET") as malformed:
        malformed.recv(1)
    eventually(lambda: len(server.log.splitlines()) >= before + 5)
    lines = sorted(server.log.splitlines()[before:])
    assert [" ".join(line.split()[:3]) for line in lines] == [
        "- - 400",
        "GET /sessions/{id}/absent 404",
        "GET /sessions/{uuid}/prompt 200",
        "POST /chat 200",
        "POST /chat 400",
    ]
    assert "key=bob finish_reason=eos tokens=3" in lines[3] and "invalid_request" in lines[4]


@pytest.mark.parametrize("flags, warns", [([], True), (["--api-key", KEYS["bob"]], False)])
def test_listening_beyond_loopback_without_a_key_warns(tmp_path, flags, warns):
    with Server(tmp_path, "--ip", "0.0.0.0", *flags, command=SCRIPTED) as server:
        assert ("NO API KEY" in server.log) == warns
