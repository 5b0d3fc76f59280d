"""What each kind of upstream has to say in its own words, and what they share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sessions.engine.base import FinishReason, Request, TokenLogprob, TopLogprob
from sessions.engine.sampling.logprobs import IMPOSSIBLE
from sessions.errors import Unsupported
from sessions.hashing import digest
from sessions.sampling_params import SamplingParams
from sessions.tokenizer import Tokenizer
from sessions.upstream.http import Json, UpstreamConnection

_SEEDS = 2**31  # What both servers take.

Sampled = tuple[int, Sequence[TokenLogprob]]
"""A token, and the scores that come with it."""


@dataclass
class Report:
    """What the upstream says beside the tokens."""

    cached_tokens: int = 0
    reason: FinishReason | None = None


class UpstreamApi(Protocol):
    name: str
    path: str
    """Where completions are asked for."""
    context: int
    adapters: frozenset[str]
    keeps_branches: bool
    """Reading one prompt does not displace another that starts alike."""

    def tokenize(self, link: UpstreamConnection, text: str) -> list[int]: ...

    def body(self, request: Request, index: int) -> Json:
        """For one of the `n` completions. Raises `Unsupported`."""

    def read(self, events: Iterator[Json], request: Request, report: Report) -> Iterator[Sampled]:
        """`report` is filled in as early as it can be, as the caller may stop at any token."""


def refuse(server: str, params: SamplingParams, **lacking: object) -> None:
    """Each keyword is a field, with whether the request uses it in a way that `server` lacks."""
    for field, is_used in (
        {"token_healing": params.token_healing, "skew": params.skew} | lacking
    ).items():
        if is_used:
            raise unsupported(server, field, "cannot do that. Leave it out")
    if params.ignore_eos and params.constraint:
        raise unsupported(server, "ignore_eos", "ends a constrained reply only by an end token")


def unsupported(server: str, field: str, problem: str) -> Unsupported:
    return Unsupported(f"{field} cannot be used: the upstream, {server}, {problem}.", field=field)


def seed_of(request: Request, index: int) -> int | None:
    seed = request.params.seed
    if 0 <= seed < _SEEDS and not index:
        return seed
    entropy = request.entropy if seed == -1 else str(seed)
    return int(digest(entropy, index), 16) % _SEEDS if entropy else None


def constraint_of(params: SamplingParams) -> Any:
    """The constraint's value, without what only llguidance reads or forgives."""
    if params.json_schema != "":
        return {key: value for key, value in params.json_schema.items() if key != "x-guidance"}
    if params.constraint == "grammar":
        return params.grammar.lstrip("\ufeff").replace("\r\n", "\n")
    return params.regex or list(params.choices)


def scored(
    token: int,
    logprob: float,
    rivals: Iterable[tuple[int, float]],
    params: SamplingParams,
    of: Tokenizer,
) -> TokenLogprob:
    best = sorted(rivals, key=lambda rival: -rival[1])[: params.logprobs]
    top = [TopLogprob(id=id, token=of.text_of(id), logprob=max(p, IMPOSSIBLE)) for id, p in best]
    return TokenLogprob(
        id=token, token=of.text_of(token), logprob=max(logprob, IMPOSSIBLE), top=top
    )
