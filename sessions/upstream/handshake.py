"""Which server the upstream is, and whether it serves our model."""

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
_MOST_MARKUP = 32


class Handshake:
    """Checked at the start and after each outage, as what comes back may be another model."""

    def __init__(self, link: UpstreamConnection, tokenizer: Tokenizer, length: int) -> None:
        """`length` is the context that the settings ask for, or 0."""
        self._tokenizer, self.context = tokenizer, length
        self.adapters: frozenset[str] = frozenset()
        self._has_warned = False
        first = self._identify(link)
        self._checked: UpstreamApi | None = first
        self.name, self.context = first.name, length or first.context
        self.adapters = first.adapters

    def translation(self, link: UpstreamConnection) -> UpstreamApi:
        checked = self._checked = self._checked or self._identify(link)
        return checked

    def doubt(self) -> None:
        self._checked = None

    def _identify(self, link: UpstreamConnection) -> UpstreamApi:
        server: UpstreamApi
        try:
            models = link.call("/v1/models")["data"]
            if models[0]["owned_by"] == "llamacpp":
                server = LlamaServer(link, self._tokenizer)
            elif models[0]["owned_by"] == "vllm":
                server = Vllm(models, self._tokenizer)
            else:
                raise ValueError
            self._compare_tokens(server, link)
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

    def _compare_tokens(self, server: UpstreamApi, link: UpstreamConnection) -> None:
        """Ids have to mean the same to both. Where text is cut is ours to say."""
        tokenizer, template = self._tokenizer, self._tokenizer.chat_template or ""
        named = (t for t in sorted(tokenizer.control) if tokenizer.text_of(t) in template)
        markup = [*tokenizer.end_tokens & tokenizer.control, *named][:_MOST_MARKUP]
        ours, theirs = tokenizer.encode(_PROBE), server.tokenize(link, _PROBE)
        if (
            max(theirs) >= len(tokenizer)
            or tokenizer.decode(theirs).split() != tokenizer.decode(ours).split()
            or not set(markup) <= set(server.tokenize(link, tokenizer.decode(markup) + "."))
        ):
            raise UpstreamFailed(
                "The upstream's tokens are not those of --model. Give both the same model."
            )
        if ours != theirs and not self._has_warned:
            log.warning("The upstream has the same tokens, but cuts text otherwise. Ours is used.")
            self._has_warned = True
