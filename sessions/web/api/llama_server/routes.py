"""The routes of llama.cpp's server."""

from collections.abc import Iterator
from importlib.metadata import version

from sessions.service import Service
from sessions.web.api.llama_server.bodies import CompletionBody, DetokenizeBody, TokenizeBody
from sessions.web.api.llama_server.formatter import CompletionFormatter
from sessions.web.api.tokenize import Tokens
from sessions.web.http.context import current_request
from sessions.web.http.routing import read
from sessions.web.http.streaming import answer, client_watch, json_reply
from sessions.web.openapi import Route


class LlamaRoutes:
    def __init__(self, service: Service) -> None:
        self._settings, self._completions = service.settings, service.completions
        self._model = service.completions.model
        self._tokens = Tokens(self._model)
        self.routes = [
            Route("POST", "/completion", self.completion, CompletionBody),
            Route("POST", "/tokenize", self.tokenize, TokenizeBody),
            Route("POST", "/detokenize", self.detokenize, DetokenizeBody),
            Route("GET", "/props", self.props),
        ]

    def completion(self) -> Iterator[bytes]:
        """llama-server: continue text or token ids."""
        body, completions = read(CompletionBody, self._settings), self._completions
        adapter = {"lora": body.model} if body.model in self._model.adapters else {}
        params = completions.defaults.resolve(adapter, body.translated(), native=False)
        if len(body.prompt) == 1 and isinstance(text := body.prompt[0], str):
            prompt = completions.builder.raw(text, add_bos=self._model.tokenizer.wants_bos)
        else:
            tokens = self._tokens.encode(body.prompt, "prompt", add_bos=True)
            prompt = completions.builder.of_tokens(tokens)
        events = completions.complete(prompt, params, current_request().owner, client_watch())
        return answer(
            events, CompletionFormatter(body, prompt.tokens, self._model), stream=params.stream
        )

    def tokenize(self) -> bytes:
        """llama-server: text as token ids."""
        body = read(TokenizeBody, self._settings)
        tokens = self._tokens.encode(
            body.content, "content", add_bos=body.add_special, special=body.parse_special
        )
        if not body.with_pieces:
            return json_reply({"tokens": tokens})
        pieces = self._model.tokenizer.pieces
        entries = {id: {"id": id, "piece": _text_or_bytes(pieces[id])} for id in set(tokens)}
        return json_reply({"tokens": [entries[id] for id in tokens]})

    def detokenize(self) -> bytes:
        """llama-server: token ids as text."""
        tokens = read(DetokenizeBody, self._settings).tokens
        return json_reply({"content": self._tokens.decode(tokens, "tokens")})

    def props(self) -> bytes:
        """llama-server: the model, and the defaults of /completion."""
        tokenizer, name = self._model.tokenizer, self._completions.model_name
        defaults = CompletionBody.parse({"prompt": ""}, self._settings).shown()
        return json_reply(
            {
                "default_generation_settings": {"params": defaults, "n_ctx": self._model.context},
                "total_slots": self._settings.slots,
                "model_alias": name,
                "model_path": name,  # A caller has no business with this machine's folders.
                "modalities": {"vision": False, "audio": False},
                "chat_template": tokenizer.chat_template or "",
                "bos_token": tokenizer.text_of(tokenizer.bos),
                "eos_token": tokenizer.text_of(tokenizer.eos),
                "build_info": f"chat-sessions {version('chat-sessions')}",
            }
        )


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
