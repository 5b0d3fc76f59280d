"""The `UpstreamApi` interface, and the helpers that its implementations share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sessions.engine.base import FinishReason, Request, TokenLogprob, pack_top
from sessions.engine.constraints.grammar import enforced_schema
from sessions.engine.sampling.logprobs import IMPOSSIBLE
from sessions.errors import Unsupported
from sessions.hashing import digest
from sessions.params.sampling import SamplingParams
from sessions.tokenizer import Tokenizer
from sessions.upstream.http import Json, UpstreamConnection

_SEEDS = 2**31  # Both servers accept the seeds below this.

Sampled = tuple[int, Sequence[TokenLogprob]]
"""A token with its logprobs, if requested. Under `echo`, the prompt's precede the first token's."""


@dataclass
class Report:
    """What the upstream reports about a completion, apart from its tokens."""

    cached_tokens: int = 0
    reason: FinishReason | None = None


class UpstreamApi(Protocol):
    """Translates requests and responses for one kind of upstream server."""

    name: str
    path: str
    """The URL path of its completion endpoint."""
    context: int
    adapters: frozenset[str]
    caches_branches: bool
    """Whether it keeps the KV caches of two prompts that share a prefix."""
    may_defer_constraints: bool
    """Whether it can be set up to apply a constraint only after a thought."""
    max_top_logprobs: int
    """How many top logprobs to ask for when more are better."""

    def tokenize(self, connection: UpstreamConnection, text: str) -> list[int]: ...

    def body(self, request: Request, index: int) -> Json:
        """The request body for one of the `n` completions. Raises `Unsupported`."""

    def read(self, events: Iterator[Json], request: Request, report: Report) -> Iterator[Sampled]:
        """Parse the response. Fills `report` early, because the caller may stop at any token."""


def reject_unsupported(server: str, params: SamplingParams, **uses: object) -> None:
    """Each keyword names a field that `server` lacks, and is true if the request uses it."""
    never_supported = {"token_healing": params.token_healing, "skew": params.skew}
    if "self_repeat_penalty" in params.model_fields_set:  # Its default is simply left out.
        never_supported["self_repeat_penalty"] = params.self_repeat_penalty
    for field, is_used in (never_supported | uses).items():
        if is_used:
            raise unsupported(server, field, "cannot do that. Leave it out")
    if params.ignore_eos and params.constraint:
        raise unsupported(server, "ignore_eos", "ends a constrained reply only by an end token")


def unsupported(server: str, field: str, problem: str) -> Unsupported:
    return Unsupported(f"{field} cannot be used: the upstream, {server}, {problem}.", field=field)


def seed_of(request: Request, index: int) -> int | None:
    """A seed in the upstream's range that differs for each completion, or None for random."""
    seed = request.seed
    if seed is None or (0 <= seed < _SEEDS and not index):
        return seed
    return int(digest(str(seed), index), 16) % _SEEDS


def constraint_of(params: SamplingParams) -> Any:
    """The constraint's value, without the options, BOM and CRLF that only llguidance accepts."""
    if params.json_schema != "":
        return {key: value for key, value in enforced_schema(params).items() if key != "x-guidance"}
    if params.constraint == "grammar":
        return params.grammar.lstrip("\ufeff").replace("\r\n", "\n")
    return params.regex or list(params.choices)


def token_logprob(
    token: int,
    logprob: float,
    top_logprobs: Iterable[tuple[int, float]],
    params: SamplingParams,
    tokenizer: Tokenizer,
) -> TokenLogprob:
    """Build our form from the upstream's (id, logprob) pairs, keeping `params.logprobs` of them."""
    best = sorted(top_logprobs, key=lambda pair: pair[1], reverse=True)[: params.logprobs]
    top = pack_top((id, max(value, IMPOSSIBLE)) for id, value in best)
    return TokenLogprob(token, max(logprob, IMPOSSIBLE), top, tokenizer.text_of)
