"""Noticing that vLLM does not apply a constraint.

Under `--reasoning-parser`, it samples freely until its parser sees the end of a thought, in the
prompt or in the reply. Each parser has its own rule for that, and no endpoint names the parser. So
we follow a constrained reply in our own grammar, and test the upstream if the reply leaves it.
"""

import json
import logging
from contextlib import suppress

from sessions.engine.base import CacheOwner, Request
from sessions.engine.constraints.grammar import (
    MatcherGuard,
    byte_tokenizer,
    constraint_grammar,
    new_matcher,
)
from sessions.errors import InvalidRequest, SessionsError, Unsupported
from sessions.params.sampling import SamplingParams
from sessions.tokenizer import THINK_TAGS, Tokenizer
from sessions.upstream.base import Report, UpstreamApi
from sessions.upstream.http import Outage, UpstreamConnection

log = logging.getLogger(__name__)

FORCED_TEXT = "~q^"
"""A text that a model does not write unless a constraint forces it."""

_ANY_WHITE_SPACE = {"whitespace_flexible": True, "item_separator": ",", "key_separator": ":"}
_PROBLEM = (
    "vLLM applies no constraint until a thought has ended. Start it without --reasoning-parser, "
    "which this service does not need, or with --structured-outputs-config.enable_in_reasoning=True"
)


def warn_if_deferred(
    api: UpstreamApi, connection: UpstreamConnection, tokenizer: Tokenizer
) -> None:
    """Tell the operator before a request is refused. No request depends on this probe."""
    # Some parsers defer only in an open thought, and the others wherever none has ended.
    prompt = tokenizer.encode(f"Hello.\n{THINK_TAGS[0]}\n", add_bos=True)
    request = Request(prompt, SamplingParams(), CacheOwner())
    try:
        if not _applies_constraints(api, connection, request, tokenizer):
            log.warning("%s. Until then, requests with a constraint may be refused.", _PROBLEM)
    except SessionsError as error:
        log.info("Cannot tell whether the upstream defers constraints. %s", error)


class ConstraintCheck:
    """Checks each token of a constrained completion before it is emitted."""

    def __init__(
        self,
        api: UpstreamApi,
        probe_connection: UpstreamConnection,
        request: Request,
        tokenizer: Tokenizer,
    ) -> None:
        self._api = api
        self._connection = probe_connection
        self._request = request
        self._tokenizer = tokenizer
        self._is_applied = False
        self._matcher = None
        field = request.params.constraint or ""
        with suppress(InvalidRequest):  # A grammar that names special tokens has no form in bytes.
            self._matcher = new_matcher(byte_tokenizer(), _grammar(request.params), field)
            self._guard = MatcherGuard(field, self._matcher)

    def add(self, token: int) -> None:
        """Raises `Unsupported` if the token breaks a constraint that the upstream has deferred."""
        if self._is_applied or self._fits(token):
            return
        # This alone proves nothing: vLLM's grammar differs from ours in details.
        if not _applies_constraints(self._api, self._connection, self._request, self._tokenizer):
            raise Unsupported(f"{_PROBLEM}.")
        self._is_applied = True

    def _fits(self, token: int) -> bool:
        if self._matcher:
            with suppress(InvalidRequest), self._guard:
                if token in self._tokenizer.end_tokens:
                    return self._matcher.is_accepting()
                piece = list(self._tokenizer.pieces[token])
                return token not in self._tokenizer.control and self._matcher.consume_tokens(piece)
        return False


def _grammar(params: SamplingParams) -> str:
    """Our grammar, but with any white space in JSON, so that vLLM's style causes no probe."""
    grammar = constraint_grammar(params) or ""
    if params.constraint != "json_schema":
        return grammar
    parsed = json.loads(grammar)
    parsed["grammars"][0]["json_schema"]["x-guidance"] |= _ANY_WHITE_SPACE
    return json.dumps(parsed)


def _applies_constraints(
    api: UpstreamApi, connection: UpstreamConnection, request: Request, tokenizer: Tokenizer
) -> bool:
    """Whether a constraint holds from the first token after this prompt, which alone decides it."""
    params = SamplingParams(
        choices=[FORCED_TEXT],
        temperature=0,
        repetition_penalty=1,
        max_length=min(len(FORCED_TEXT), api.context - len(request.prompt)),
        lora=request.params.lora,  # With the same adapter and owner, the prompt is cached.
    )
    probe = Request(request.prompt, params, request.cache_owner)
    report = Report()
    with connection.events(api.path, api.body(probe, 0)) as events:
        tokens = [token for token, _ in api.read(events, probe, report)]
        text = tokenizer.decode(t for t in tokens if t not in tokenizer.end_tokens).strip()
    if report.reason is None:
        raise Outage("The upstream broke off the reply.")
    return bool(text) and FORCED_TEXT.startswith(text)
