"""Peers that get a conversation as messages, and apply the model's own template."""

import json
import os
import subprocess
import time
from pathlib import Path

from benchmarks.servers import SAMPLING, Json, PeerServer, Server, Turn

_SAMPLING = {
    "repeat_penalty": SAMPLING["repetition_penalty"],
    **{name: SAMPLING[name] for name in ("top_k", "temperature", "top_p")},
}


class ChatServer(PeerServer):
    """llama-server, or a program with its flags, through /v1/chat/completions."""

    def bot(self, messages: list[Json]) -> "ChatBot":
        return ChatBot(self, messages)

    def reply(self, messages: list[Json], max_length: int, fields: Json) -> Turn:
        if "repetition_penalty" in fields:
            fields["repeat_penalty"] = fields.pop("repetition_penalty")
        body = {
            "messages": messages,
            "max_tokens": max_length,
            "chat_template_kwargs": {"enable_thinking": False},
            "stream_options": {"include_usage": True},
        }
        text, arrivals, last = self.stream(
            "/v1/chat/completions", body | _SAMPLING | fields, _content, time.perf_counter()
        )
        return Turn(text, last["usage"]["completion_tokens"], arrivals)


def _content(event: Json) -> str | None:
    return event["choices"][0]["delta"].get("content") if event.get("choices") else None


class OllamaServer(Server):
    """Ollama, with the GGUF file imported into a home folder of its own."""

    health = "/api/version"

    def __init__(self, program: Path, model: Path, context: int, slots: int, home: Path) -> None:
        super().__init__(program, "serve")
        self._program, self._recipe = program, home / "Modelfile"
        self._recipe.write_text(f"FROM {model}\n")
        self.variables = {
            "HOME": str(home),
            "PATH": os.environ["PATH"],
            "OLLAMA_CONTEXT_LENGTH": str(context),
            "OLLAMA_NUM_PARALLEL": str(slots),
            "OLLAMA_KEEP_ALIVE": "-1",
            "OLLAMA_NO_CLOUD": "1",
        }

    def start(self) -> float:
        seconds = super().start()
        command = [self._program, "create", "model", "--file", self._recipe]
        subprocess.run(command, env=self.variables, check=True, capture_output=True)
        return seconds

    def listen_on(self, port: int) -> list[str]:
        self.variables["OLLAMA_HOST"] = f"127.0.0.1:{port}"
        return []

    def bot(self, messages: list[Json]) -> "ChatBot":
        return ChatBot(self, messages)

    def reply(self, messages: list[Json], max_length: int, fields: Json) -> Turn:
        """Ollama has no `ignore_eos`, so a reply may be shorter than asked for."""
        options = _SAMPLING | {"num_predict": max_length}
        body = {"model": "model", "messages": messages, "think": False, "options": options}
        began, parts, arrivals = time.perf_counter(), [], []
        for event in map(json.loads, self.lines("POST", "/api/chat", body)):
            if text := event["message"]["content"]:
                arrivals.append(time.perf_counter() - began)
                parts.append(text)
        return Turn("".join(parts), event["eval_count"], arrivals or [time.perf_counter() - began])


class ChatBot:
    """A client that keeps the history, and sends all of it with each turn."""

    slot = 0

    def __init__(self, server: ChatServer | OllamaServer, messages: list[Json], **fields: object):
        self._server, self._messages, self._fields = server, list(messages), fields

    def say(self, query: str, max_length: int, **fields: object) -> Turn:
        self._messages.append({"role": "user", "content": query})
        turn = self._server.reply(self._messages, max_length, self._fields | fields)
        self._messages.append({"role": "assistant", "content": turn.text})
        return turn
