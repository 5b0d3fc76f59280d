"""The routes of llama.cpp's server."""

from collections.abc import Iterator
from importlib.metadata import version

from sessions.caller import Caller
from sessions.engine.base import ModelInfo
from sessions.service import Service
from sessions.web.api.llama_server.bodies import (
    API_DEFAULTS,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from sessions.web.api.llama_server.formatter import CompletionFormatter
from sessions.web.api.tokenize import BoundedTokenizer
from sessions.web.http.routing import Route
from sessions.web.http.streaming import json_reply, send_reply


class LlamaRoutes:
    """The routes that llama-server has outside /v1."""

    def __init__(self, service: Service) -> None:
        self._settings = service.settings
        self._models = service.models
        self._pool = service.pool
        self._stateless = service.stateless
        self.routes = [
            Route("POST", "/completion", self.completion),
            Route("POST", "/tokenize", self.tokenize),
            Route("POST", "/detokenize", self.detokenize),
            Route("GET", "/props", self.props),
        ]

    def completion(self, body: CompletionBody, caller: Caller) -> Iterator[bytes]:
        """llama-server: complete text or token ids."""
        events = self._stateless.reply(self._models.choose(body.model), body, API_DEFAULTS, caller)
        return send_reply(events, CompletionFormatter(body))

    def tokenize(self, body: TokenizeBody, caller: Caller) -> bytes:
        """llama-server: tokenize text."""
        info = self._info(body.model, caller)
        tokens = BoundedTokenizer(info).encode(
            body.content, "content", add_bos=body.add_special, special=body.parse_special
        )
        if not body.with_pieces:
            return json_reply({"tokens": tokens})
        pieces = info.tokenizer.pieces
        entries = {id: {"id": id, "piece": _text_or_bytes(pieces[id])} for id in set(tokens)}
        return json_reply({"tokens": [entries[id] for id in tokens]})

    def detokenize(self, body: DetokenizeBody, caller: Caller) -> bytes:
        """llama-server: detokenize token ids."""
        tokenizer = BoundedTokenizer(self._info(body.model, caller))
        return json_reply({"content": tokenizer.decode(body.tokens, "tokens")})

    def props(self, caller: Caller) -> bytes:
        """llama-server: get the model's properties and the defaults of /completion."""
        profile = self._pool.profile(self._models.default, caller.cancellation())
        tokenizer = profile.info.tokenizer
        name = profile.name
        defaults = CompletionBody.parse({"prompt": ""}, self._settings).generation_settings()
        return json_reply(
            {
                "default_generation_settings": {"params": defaults, "n_ctx": profile.info.context},
                "total_slots": self._settings.slots,
                "model_alias": name,
                "model_path": name,  # Do not reveal the server's file paths.
                "modalities": {"vision": bool(profile.info.vision), "audio": False},
                "chat_template": tokenizer.chat_template or "",
                "bos_token": tokenizer.text_of(tokenizer.bos),
                "eos_token": tokenizer.text_of(tokenizer.eos),
                "build_info": f"chat-sessions {version('chat-sessions')}",
            }
        )

    def _info(self, name: str, caller: Caller) -> ModelInfo:
        return self._pool.profile(self._models.choose(name).model, caller.cancellation()).info


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
