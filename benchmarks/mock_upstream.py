"""A mock llama-server that answers every completion at once, with the same reply."""

import argparse
import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer

_REPLY_TOKENS = 48

parser = argparse.ArgumentParser()
parser.add_argument("model", type=Path)
parser.add_argument("--host")
parser.add_argument("--port", type=int)
arguments = parser.parse_args()
tokenizer = LlamaTokenizer(arguments.model)
tokens = tokenizer.encode("Nobody knows, but the tale goes on. " * 9)[: _REPLY_TOKENS - 1]
STREAM = b"".join(
    b"data: %s\n\n"
    % json.dumps(
        {"content": tokenizer.text_of(token), "tokens": [token], "stop": False}
        | {"index": 0, "id_slot": -1, "tokens_predicted": count, "tokens_evaluated": 1000}
    ).encode()
    for count, token in enumerate([*tokens, min(tokenizer.end_tokens)], 1)
)
GET_RESPONSES = {
    "/health": {},
    "/v1/models": {"data": [{"owned_by": "llamacpp"}]},
    "/props": {"default_generation_settings": {"n_ctx": 4096}},
    "/lora-adapters": [],
}


class Handler(BaseHTTPRequestHandler):
    """Serves the few llama-server routes that the service calls."""

    def do_GET(self) -> None:
        if self.path in GET_RESPONSES:
            self._answer(json.dumps(GET_RESPONSES[self.path]).encode())
        else:
            self.send_error(404)

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/tokenize":
            encoded = tokenizer.encode(json.loads(body)["content"])
            self._answer(json.dumps({"tokens": encoded}).encode())
        else:
            self._answer(STREAM)

    def _answer(self, body: bytes) -> None:
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + body)


HTTPServer.request_queue_size = 128
HTTPServer((arguments.host, arguments.port), Handler).serve_forever()
