"""A stand-in for vLLM 0.33, written from its source: what it refuses, and how it streams.

Its model says `reply`, or the first choice. `faults` holds one for each of the next completions:
a status, "hang", or (tokens, "drop" | "hang" | "abort" | "error" | "ping" | "garbage").
With `defers`, it acts as under `--reasoning-parser`. With a `readiness`, it acts as the router.
"""

import json
import select
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError
from tokenizers import Tokenizer

from sessions.upstream.deferral import FORCED_TEXT

Penalty = Annotated[float, Field(ge=-2, le=2)]


class Completion(BaseModel, extra="forbid"):  # vLLM itself would only log a misspelt field.
    model: Literal["base", "pirate"]
    prompt: list[int]
    max_tokens: Annotated[int, Field(ge=1)]
    temperature: Annotated[float, Field(ge=0, le=2)]
    top_p: Annotated[float, Field(gt=0, le=1)]
    top_k: Annotated[int, Field(ge=-1)]
    min_p: Annotated[float, Field(ge=0, le=1)]
    repetition_penalty: Annotated[float, Field(gt=0)]
    presence_penalty: Penalty
    frequency_penalty: Penalty
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    logit_bias: dict[str, float] | None = None
    logprobs: Annotated[int, Field(le=20)] | None = None
    echo: bool = False
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=4)] = []
    stop_token_ids: list[int] = []
    structured_outputs: dict[Literal["json", "regex", "choice", "grammar"], object] = {}
    cache_salt: Annotated[str, Field(min_length=1)] | None = None
    stream: Literal[True]
    stream_options: dict[Literal["include_usage"], bool] = {}
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class Vllm(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder, key=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.key = f"http://127.0.0.1:{self.server_port}", key
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def reset(self):
        self.reply, self.context, self.health = "Hello there, friend.", 512, 200
        self.faults, self.seen, self.left = [], [], 0
        self.defers, self.readiness, self.readiness_checks = False, 404, 0
        self.probe_faults, self.probes = [], []

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.path == "/health":
            self.answer(self.server.health, None)
        elif self.path == "/readiness":
            self.server.readiness_checks += 1
            self.answer(self.server.readiness, None)
        elif self.is_allowed():
            base = {"id": "base", "parent": None, "max_model_len": self.server.context}
            adapter = {"id": "pirate", "parent": "base", "max_model_len": None}
            self.answer(200, {"data": [card | {"owned_by": "vllm"} for card in (base, adapter)]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            return self.answer(200, {"tokens": self.server.encode(body["prompt"])})
        if not self.is_allowed():
            return None
        try:
            asked = Completion.model_validate(body)
            assert len(asked.prompt) + asked.max_tokens <= self.server.context, "too long"
        except (ValidationError, AssertionError) as error:
            return self.answer(400, {"error": {"message": str(error), "code": 400}})
        faults, seen = self.server.faults, self.server.seen
        if asked.structured_outputs == {"choice": [FORCED_TEXT]}:
            faults, seen = self.server.probe_faults, self.server.probes
        fault = faults.pop(0) if faults else (None, None)
        seen.append(body | {"headers": self.headers})
        if isinstance(fault, int):
            return self.answer(fault, {"error": {"message": "scripted", "code": fault}})
        with suppress(ConnectionError):
            return self.hang() if fault == "hang" else self.stream(asked, *fault)

    def is_allowed(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self.answer(401, {"error": "Unauthorized"})
        return True

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() if body else b"")

    def send(self, event):
        self.wfile.write(b"data: %s\n\n" % json.dumps(event).encode())

    def hang(self, ping=b""):
        while not select.select([self.connection], [], [], 0.05)[0]:
            self.wfile.write(ping)
        self.server.left += 1

    def stream(self, asked, faulty_at, fault):
        self.answer(200, None)
        constraint, server = asked.structured_outputs, self.server
        prompt = server.tokenizer.decode(asked.prompt, skip_special_tokens=False)
        if server.defers and prompt.rfind("</think>") <= prompt.rfind("<think>"):
            constraint = {}
        text = '{"city": "Oslo"}' if "json" in constraint else server.reply
        tokens = server.encode(constraint.get("choice", [text])[0] + "<|im_end|>")
        for count, token in enumerate(tokens, 1):
            if count - 1 == faulty_at:
                return self.fail(fault)
            said = server.tokenizer.decode(tokens[:count])
            stop = next((stop for stop in asked.stop if stop in said), None)
            stop = token if token in asked.stop_token_ids else stop
            reason = "stop" if stop else "length" if count == asked.max_tokens else None
            choice = {"index": 0, "finish_reason": reason, "stop_reason": stop}
            choice["token_ids"] = [token] if asked.return_token_ids else None
            echoed = asked.prompt if asked.echo and count == 1 else []
            self.send({"choices": [choice | {"logprobs": self.scores(asked, echoed, token)}]})
            if reason:
                break
        if asked.stream_options.get("include_usage"):
            self.send({"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 3}}})
        return self.wfile.write(b"data: [DONE]\n\n")

    def fail(self, fault):
        if fault in ("hang", "ping"):
            self.hang(b": ping\n\n" * (fault == "ping"))
        elif fault == "abort":
            self.send({"choices": [{"token_ids": [], "finish_reason": "abort"}]})
        elif fault == "error":
            self.send({"error": {"message": "EngineCore died", "code": 500}})
        elif fault == "garbage":
            self.send({"choices": [{"token_ids": [10**9]}]})

    def scores(self, asked, echoed, token):
        """The sampled token comes first, and then the likeliest, which here are 1, 2 and so on."""
        if asked.logprobs is None:
            return None
        assert asked.return_tokens_as_token_ids
        names = [f"token_id:{each}" for each in (*echoed, token)]
        top = {f"token_id:{rank}": -rank / 10 for rank in range(1, asked.logprobs + 1)}
        first = [None] * bool(echoed)
        return {
            "tokens": names,
            "token_logprobs": first + [-5.0 for _ in names[len(first) :]],
            "top_logprobs": first + [{name: -5.0} | top for name in names[len(first) :]],
        }
