"""The routes of llama.cpp's server."""

from collections.abc import Iterator
from importlib.metadata import version

from sessions.engine.base import CacheOwner, ModelInfo
from sessions.reply.generate import ReplyPlan
from sessions.service import Service
from sessions.web.api.llama_server.bodies import CompletionBody, DetokenizeBody, TokenizeBody
from sessions.web.api.llama_server.formatter import CompletionFormatter
from sessions.web.api.profiles import LLAMA_SERVER
from sessions.web.api.tokenize import BoundedTokenizer
from sessions.web.http.context import current_request
from sessions.web.http.routing import Route, runner_of
from sessions.web.http.streaming import disconnect_check, json_reply, send_reply


class LlamaRoutes:
    """The routes that llama-server has outside /v1."""

    def __init__(self, service: Service) -> None:
        self._settings = service.settings
        self._models = service.models
        self.routes = [
            Route("POST", "/completion", self.completion),
            Route("POST", "/tokenize", self.tokenize),
            Route("POST", "/detokenize", self.detokenize),
            Route("GET", "/props", self.props),
        ]

    def completion(self, body: CompletionBody) -> Iterator[bytes]:
        """llama-server: complete text or token ids."""
        model, adapter = self._models.for_compatible_api(body.model)
        runner = runner_of(model)
        params = runner.params.resolve(
            adapter, body.sampling_params(), defaults=LLAMA_SERVER.defaults
        )
        if len(body.prompt) == 1 and isinstance(text := body.prompt[0], str):
            prompt = runner.prompts.for_text(text, add_bos=runner.model.tokenizer.wants_bos)
        else:
            tokens = BoundedTokenizer(runner.model).encode(body.prompt, "prompt", add_bos=True)
            prompt = runner.prompts.for_tokens(tokens)
        plan = ReplyPlan([prompt], params, CacheOwner(current_request().owner))
        events = runner.run_stateless(plan, disconnect_check())
        return send_reply(events, CompletionFormatter(body, prompt.tokens, runner.model))

    def tokenize(self, body: TokenizeBody) -> bytes:
        """llama-server: tokenize text."""
        info = self._info(body.model)
        tokens = BoundedTokenizer(info).encode(
            body.content, "content", add_bos=body.add_special, special=body.parse_special
        )
        if not body.with_pieces:
            return json_reply({"tokens": tokens})
        pieces = info.tokenizer.pieces
        entries = {id: {"id": id, "piece": _text_or_bytes(pieces[id])} for id in set(tokens)}
        return json_reply({"tokens": [entries[id] for id in tokens]})

    def detokenize(self, body: DetokenizeBody) -> bytes:
        """llama-server: detokenize token ids."""
        tokenizer = BoundedTokenizer(self._info(body.model))
        return json_reply({"content": tokenizer.decode(body.tokens, "tokens")})

    def props(self) -> bytes:
        """llama-server: get the model's properties and the defaults of /completion."""
        runner = runner_of(self._models.default)
        tokenizer = runner.model.tokenizer
        name = runner.model_name
        defaults = CompletionBody.parse({"prompt": ""}, self._settings).generation_settings()
        return json_reply(
            {
                "default_generation_settings": {"params": defaults, "n_ctx": runner.model.context},
                "total_slots": self._settings.slots,
                "model_alias": name,
                "model_path": name,  # Do not reveal the server's file paths.
                "modalities": {"vision": False, "audio": False},
                "chat_template": tokenizer.chat_template or "",
                "bos_token": tokenizer.text_of(tokenizer.bos),
                "eos_token": tokenizer.text_of(tokenizer.eos),
                "build_info": f"chat-sessions {version('chat-sessions')}",
            }
        )

    def _info(self, name: str) -> ModelInfo:
        return runner_of(self._models.for_compatible_api(name)[0]).model


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
