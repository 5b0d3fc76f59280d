"""The seam above the engine: submit a prompt, read its events, cancel; and say what will come."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, Literal, NamedTuple, Protocol, TypedDict

from sessions.engine.cancellation import Cancellation
from sessions.errors import Busy, SessionsError
from sessions.hashing import digest
from sessions.sampling_params import SamplingParams
from sessions.tokenizer import Tokenizer

HEARTBEAT_SECONDS = 1.0

FinishReason = Literal["eos", "stop", "length", "tool_calls", "cancelled"]


class CacheOwner(NamedTuple):
    """Whose prompt it is. Attention state is shared only within one owner."""

    owner: str = ""
    conversation: str | None = None

    @property
    def user(self) -> str:
        """A name for the conversation that says nothing of it."""
        return "" if self.conversation is None else digest(*self)


class Prefix(NamedTuple):
    tokens: Sequence[int]
    adapter: str
    later: bool = False
    """It is needed only after the prefix before it has been used."""


PrefixHint = Callable[[], Sequence[Prefix]]
"""Says what a conversation's next prompts start with. Called in idle time, if at all."""


@dataclass(frozen=True)
class Request:
    """A prompt to continue, with its sampling parameters."""

    prompt: Sequence[int]
    params: SamplingParams
    cache_owner: CacheOwner = field(default_factory=CacheOwner)
    cancellation: Cancellation = field(default_factory=Cancellation)
    """Polled before every batch. Once set, each completion finishes as `cancelled`."""
    entropy: str | None = None
    """Stands in for a random seed, so that a retry after a crash samples as the first try did."""
    is_continuation: bool = False
    """A later step of a reply that has already started, such as a tool call's arguments.

    A continuation is admitted before new requests, and also during the grace period of `stop`.
    """


@dataclass(frozen=True)
class Waiting:
    """Nothing has happened for a heartbeat."""


class TopLogprob(TypedDict):
    id: int
    token: str
    logprob: float


class TokenLogprob(TypedDict):
    """A token, with the likeliest ones in its place. A prompt's first token has no `logprob`."""

    id: int
    token: str
    logprob: float | None
    top: list[TopLogprob]


@dataclass(frozen=True)
class Delta:
    """More of the text, with the tokens since the last one. Sent only under `stream`."""

    text: str
    index: int = 0
    """Which of the `n` completions it belongs to."""
    ids: Sequence[int] = ()
    logprobs: Sequence[TokenLogprob] = ()
    # The conversation layer finds these in the text.
    reasoning: str = ""
    tool_call: Mapping[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Finished:
    text: str
    tokens: int
    reason: FinishReason
    stop_text: str | None
    cached_tokens: int
    seconds: float
    first_text_seconds: float | None = None
    tier: str = "slot"
    """Where the cached tokens' state came from: a slot, `ram` or `disk`."""
    drafted: int = 0
    accepted: int = 0
    index: int = 0
    ids: Sequence[int] = ()
    """All that was sampled, also what has no part in `text`."""
    logprobs: Sequence[TokenLogprob] = ()
    reasoning: str = ""
    tool_calls: Sequence[Mapping[str, Any]] = ()


class EventStream:
    """One request's events, from the thread that makes them to the thread that reads them."""

    def __init__(self, completions: int = 1) -> None:
        self._unfinished = completions
        # Unbounded, so that a slow reader never holds the engine. The context bounds it.
        self._events: SimpleQueue[Delta | Finished | SessionsError] = SimpleQueue()

    def put(self, event: Delta | Finished | SessionsError) -> None:
        self._events.put(event)

    def __iter__(self) -> Iterator[Waiting | Delta | Finished]:
        """Ends with the last completion's `Finished`, or raises the failure."""
        while self._unfinished:
            try:
                event = self._events.get(timeout=HEARTBEAT_SECONDS)
            except Empty:
                yield Waiting()
                continue
            if isinstance(event, SessionsError):
                raise event
            self._unfinished -= isinstance(event, Finished)
            yield event


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What the layers above know of the model that generates."""

    kind: str
    tokenizer: Tokenizer
    context: int
    adapters: frozenset[str]
    heals: bool = True
    """It takes `token_healing`."""


class Engine(Protocol):
    model: ModelInfo
    failure: Exception | None
    """Why it has ended, if it was not asked to."""
    outage: str | None
    """Why it cannot generate for the time being."""

    @property
    def accepting(self) -> bool: ...

    @property
    def generating(self) -> int: ...

    def is_stuck(self, seconds: float) -> bool:
        """Whether one piece of work has taken longer than this. Sleeping is not work."""

    def submit(self, request: Request) -> EventStream:
        """Queue a request whose prompt is not empty and leaves room for a token."""

    def prefetch(self, cache_owner: CacheOwner, hint: PrefixHint) -> None:
        """A hint, which replaces the source's last one."""

    def forget(self, cache_owner: CacheOwner) -> None:
        """End the source's request, and delete the state that only it used."""

    def stop(self, grace_seconds: float = 0) -> None:
        """Take no more work, and fail what has not finished after `grace_seconds`.

        It takes no lock, so a signal handler may call it.
        """

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it has ended by then."""

    def close(self) -> None:
        """Stop at once, and wait."""


def stopping() -> Busy:
    return Busy("The service is stopping. Nothing was stored; send the request again shortly.")
