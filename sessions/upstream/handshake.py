"""Finding out which server the upstream is, and checking that it serves our model."""

import logging

from sessions.errors import Unsupported, UpstreamFailed
from sessions.tokenizer import Tokenizer
from sessions.upstream.base import UpstreamApi
from sessions.upstream.http import UpstreamConnection
from sessions.upstream.llama_server import LlamaServer
from sessions.upstream.vllm import Vllm

log = logging.getLogger(__name__)

_PROBE = (
    "The quick brown fox doesn't jump: it pays $1234.56, twice.\n\n"
    "def f(x):\n\treturn [x ** 2]  # Zwölf Boxkämpfer, привет, 你好世界 🙂"
)
_MAX_SPECIAL_TOKENS = 32


class Handshake:
    """Checks the upstream at the start and after each outage, as its model may have changed."""

    def __init__(self, connection: UpstreamConnection, tokenizer: Tokenizer, length: int) -> None:
        """`length` is the context length from the settings, or 0 for the upstream's."""
        self._tokenizer = tokenizer
        self.context = length
        self.adapters: frozenset[str] = frozenset()
        self._has_warned = False
        self.first_api = first = self._identify(connection)
        self._checked: UpstreamApi | None = first
        self.name = first.name
        self.context = length or first.context
        self.adapters = first.adapters

    def api(self, connection: UpstreamConnection) -> UpstreamApi:
        """The upstream's API. After `invalidate`, this repeats the checks first."""
        checked = self._checked = self._checked or self._identify(connection)
        return checked

    def invalidate(self) -> None:
        self._checked = None

    def _identify(self, connection: UpstreamConnection) -> UpstreamApi:
        server: UpstreamApi
        try:
            models = connection.call("/v1/models")["data"]
            if models[0]["owned_by"] == "llamacpp":
                server = LlamaServer(connection, self._tokenizer)
            elif models[0]["owned_by"] == "vllm":
                server = Vllm(models, self._tokenizer)
            else:
                raise ValueError
            self._compare_tokens(server, connection)
        except (LookupError, TypeError, ValueError, AttributeError, StopIteration, Unsupported):
            raise UpstreamFailed(
                "The upstream is neither vLLM nor a llama-server with one model. Check --upstream."
            ) from None
        if server.context < self.context:
            raise UpstreamFailed(
                f"The upstream's context holds {server.context} tokens, not {self.context}. "
                "Raise it there, or lower --length."
            )
        if lost := self.adapters - server.adapters:
            raise UpstreamFailed(f"The upstream no longer has the adapter {min(lost)}.")
        return server

    def _compare_tokens(self, server: UpstreamApi, connection: UpstreamConnection) -> None:
        """Token ids must mean the same text on both sides. How text is split may differ."""
        tokenizer = self._tokenizer
        template = tokenizer.chat_template or ""
        in_template = (t for t in sorted(tokenizer.control) if tokenizer.text_of(t) in template)
        special = [*tokenizer.end_tokens & tokenizer.control, *in_template][:_MAX_SPECIAL_TOKENS]
        ours = tokenizer.encode(_PROBE)
        theirs = server.tokenize(connection, _PROBE)
        if (
            max(theirs) >= len(tokenizer)
            or tokenizer.decode(theirs).split() != tokenizer.decode(ours).split()
            or not set(special) <= set(server.tokenize(connection, tokenizer.decode(special) + "."))
        ):
            raise UpstreamFailed(
                "The upstream's tokens are not those of --model. Give both the same model."
            )
        if ours != theirs and not self._has_warned:
            log.warning(
                "The upstream has the same tokens, but splits text differently. Ours is used."
            )
            self._has_warned = True
