"""Records what a release offers and stores. Run it in a checkout of the release:

    python -m tests.released.record tests/data/releases/COMMIT

A recording is never changed afterwards. That of an unreleased format has only the stored data.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.released.surface import documented_surface
from tests.support.openai_client import RECITING, THOUGHT, TWO_CALLS, user
from tests.support.server import BIN, Server

KEYS = {"ann": "ann-0123456789abcdef", "bob": "bob-0123456789abcdef"}

_SUM = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
    "required": ["a", "b"],
}
_ADD = {"type": "function", "function": {"name": "add", "parameters": _SUM, "strict": True}}
_SETTINGS = {
    "max_tokens": 400,
    "temperature": 0,
    "typical_p": 0.9,
    "tfs": 0.9,
    "stop_conditions": ["END", 7],
    "logit_bias": [[5, False], [6, -1.5]],
    "samplers": "temp;top_k",
    "dry_sequence_breakers": "\n",
    "stop_regex": "Z{3}",
    "seed": 3,
}


def start_server(folder):
    keys = [word for name, key in KEYS.items() for word in ("--api-key", f"{name}={key}")]
    server = Server(folder, "-c", 2048, *keys, command=RECITING, CAPITAL_TAGS=1)
    server.http.headers["Authorization"] = f"Bearer {KEYS['ann']}"
    return server


def send(server, request):
    """The status, and the reply's JSON or the list of its events."""
    headers = {"Authorization": f"Bearer {KEYS[request['owner']]}"}
    if request["key"]:
        headers["Idempotency-Key"] = request["key"]
    response = server.http.request(
        request["method"], request["path"], json=request["body"], headers=headers
    )
    if not response.headers["content-type"].startswith("text/event-stream"):
        return {"status": response.status_code, "body": response.json()}
    lines = [line for line in response.iter_lines() if line.startswith("data: {")]
    return {"status": response.status_code, "body": [json.loads(line[6:]) for line in lines]}


def export(folder):
    return subprocess.check_output([BIN / "sessions", "export", "--data-dir", folder])


class _Recorder:
    def __init__(self, server):
        self._server = server
        self.exchanges = []

    def __call__(self, route, body=None, *, key=None, owner="ann"):
        method, path = route.split()
        request = {"method": method, "path": path, "body": body, "key": key, "owner": owner}
        reply = send(self._server, request)
        self.exchanges.append({"request": request, "reply": reply})
        return reply["body"]


def _store(call):
    """Every kind of stored thing. Returns the paths that read it back."""
    persona = [{"role": "system", "content": "Be brief."}]
    call("PUT /prompt", {"uuid": "room", "messages": persona, "settings": _SETTINGS}, key="put")
    said = {"uuid": "room", "query": "«Hé 🙂»", "name": "Ann", "metadata": {"at": [1]}}
    first = call("POST /chat", said, key="chat")
    call("POST /chat", {"uuid": "room", "query": "Hi", "stream": True, "logprobs": 2}, key="stream")
    call("POST /chat", {"uuid": "room", "query": THOUGHT, "reasoning": "separate"}, key="think")
    call("POST /sessions/room/regenerate", {"reasoning": "separate"}, key="again")
    call("POST /sessions/room/messages", {"messages": user("one") + user("two")}, key="append")
    call("POST /sessions/room/undo", {}, key="undo")
    call(f"PATCH /sessions/room/messages/{first['reply_id']}", {"content": "Edited"}, key="edit")
    call("POST /sessions/room/fork", {"uuid": "copy", "at": first["reply_id"]}, key="fork")
    call("POST /sessions/room/cancel", {}, key="cancel")
    call("PUT /prompt", {"uuid": "gone"})
    call("DELETE /sessions/gone", key="delete")

    call("PUT /prompt", {"uuid": "room", "tools": [_ADD]}, key="put", owner="bob")
    asked = {"uuid": "room", "query": TWO_CALLS, "stream": True}
    calls = call("POST /chat", asked, key="calls", owner="bob")[-1]["tool_calls"]
    results = [{"role": "tool", "tool_call_id": each["id"], "content": "7"} for each in calls]
    call("POST /sessions/room/messages", {"messages": results}, owner="bob")
    call("POST /chat", {"uuid": "room"}, key="result", owner="bob")

    call("PUT /prompt", {"uuid": 7, "template": "chatml", "overflow": "error"})
    call("PUT /prompt", {"uuid": "long", "prefix": "Q: USER: ", "messages": persona})
    for turn in range(12):
        call("POST /chat", {"uuid": "long", "query": f"{turn} " + "word " * 40})

    root = call("POST /v1/responses", {"input": "«One.»", "instructions": "Count."})["id"]
    ids = [root]
    for text in (THOUGHT, "«A branch.»"):
        ids.append(call("POST /v1/responses", {"input": text, "previous_response_id": root})["id"])
    tools = [{"type": "function", **_ADD["function"]}]
    ids.append(call("POST /v1/responses", {"input": TWO_CALLS, "tools": tools})["id"])

    rule = {"role": "user", "content": "No running.", "name": "Ann", "pinned": True}
    memory = {"recall": 64, "summary": 64}
    call("PUT /prompt", {"uuid": "mind", "messages": [*persona, rule], "memory": memory})
    call("POST /chat", {"uuid": "mind", "query": "«आज का दिन»", "name": "Åse"}, key="named")
    call("PUT /sessions/mind/summary", {"text": "Åse came by."}, key="summary")
    call("PATCH /sessions/mind", {"settings": {"top_k": 5}}, key="patch")

    opening = {"items": user("Hello"), "metadata": {"topic": "sums"}}
    conversation = call("POST /v1/conversations", opening, key="open")["id"]
    turn = {
        "input": TWO_CALLS,
        "conversation": conversation,
        "tools": tools,
        "instructions": "Add.",
    }
    ids.append(call("POST /v1/responses", turn, key="turn")["id"])

    paths = ["/sessions", "/sessions?q=edited", "/sessions?q=दिन", "/sessions/mind/summary"]
    paths += [f"/v1/conversations/{conversation}", f"/v1/conversations/{conversation}/items"]
    paths += [f"/v1/responses/{id}" for id in ids]
    for uuid in ("room", "copy", "7", "long", "mind"):
        paths += [f"/sessions/{uuid}", f"/sessions/{uuid}/prompt?query=Next"]
    return paths


def _stateless(call):
    """Each API's defaults, field names and error shape."""
    for path in ("/health", "/model", "/templates", "/props", "/v1/models", "/api/v1/model"):
        call(f"GET {path}")
    text = "USER: «Soup is on.»"
    for stream in (False, True):
        more = {"stream": stream}
        call("POST /complete", {"query": text, "n": 1, "echo": True, "typo": 1} | more)
        call("POST /complete", {"query": "DICE", "seed": 1, "max_new_tokens": 20} | more)
        call("POST /completion", {"prompt": "DICE", "seed": 1, "n_predict": 20} | more)
        call("POST /completion", {"prompt": text, "n_probs": 1, "stop": [" on"]} | more)
        call("POST /v1/completions", {"prompt": "DICE", "seed": 1, "max_tokens": 20} | more)
        call("POST /v1/completions", {"prompt": [text, "Hi"], "echo": True} | more)
        call("POST /v1/completions", {"prompt": text, "max_tokens": 0, "echo": True} | more)
        call("POST /v1/chat/completions", {"messages": user(THOUGHT), "model": "loud"} | more)
        call("POST /v1/chat/completions", {"messages": user(TWO_CALLS), "tools": [_ADD]} | more)
        call("POST /v1/responses", {"input": THOUGHT, "store": False} | more)
    call("POST /complete", {"query": "DICE", "seed": 2, "max_length": 9, "n": 3})
    call("POST /complete", {"query": "DICE", "choices": ["dd"], "temperature": 0})
    call("POST /api/v1/call", {"prompt": "DICE", "max_tokens": 2, "logprobs": 2})
    call("POST /api/v1/encode", {"text": "Hi"})
    call("POST /api/v1/decode", {"tokens": [72, 105]})
    call("POST /tokenize", {"content": "Hi", "with_pieces": True})
    call("POST /detokenize", {"tokens": [72, 105]})
    for route, body in [
        ("POST /chat", {"uuid": "absent", "query": "Hi"}),
        ("POST /complete", {"query": "Hi", "top_p": 2}),
        ("POST /complete", {"query": "Hi", "max_tokens": "many"}),
        ("POST /complete", {"query": "Hi", "regex": "(", "lora": ""}),
        ("POST /complete", {"query": "Hi", "regex": "a", "choices": ["a"]}),
        ("POST /complete", {"query": "Hi", "lora": "absent"}),
        ("POST /complete", {"query": "x" * 3000}),
        ("POST /completion", {"prompt": "x" * 3000}),
        ("POST /completion", {"prompt": "Hi", "repeat_penalty": -1}),
        ("POST /v1/completions", {"prompt": "Hi", "suffix": "x"}),
        ("POST /v1/chat/completions", {"messages": user("Hi"), "max_tokens": 0}),
        ("POST /v1/chat/completions", {"messages": user("Hi"), "tool_choice": "required"}),
        ("POST /v1/responses", {"input": "Hi", "previous_response_id": "absent"}),
        ("POST /api/v1/call", {"prompt": "Hi", "pattern": "("}),
        ("POST /api/v1/call", {"prompt": ""}),
        ("GET /absent", None),
    ]:
        call(route, body)


def record(target):
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder, start_server(folder) as server:
        writes, reads, stateless = _Recorder(server), _Recorder(server), _Recorder(server)
        for path in _store(writes):
            reads(f"GET {path}")
        reads("GET /sessions/room", owner="bob")
        _stateless(stateless)
        retries = [each for each in writes.exchanges if each["request"]["key"]]
        files = {"reads": reads.exchanges, "retries": retries, "stateless": stateless.exchanges}
        for name, exchanges in files.items():
            lines = [json.dumps(each) + "\n" for each in exchanges]
            (target / f"{name}.jsonl").write_text("".join(lines))
        (target / "surface.json").write_text(
            json.dumps(documented_surface(server), indent=0) + "\n"
        )
        (target / "export.jsonl").write_bytes(export(folder))
        backup = [BIN / "sessions", "backup", target / "sessions.db", "--data-dir", folder]
        subprocess.run(backup, check=True)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
