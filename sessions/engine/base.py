"""The `Engine` interface, with the requests that it takes and the events that it returns."""

import struct
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap
from queue import Empty, SimpleQueue
from typing import Any, Literal, NamedTuple, Protocol

from sessions.backends.base import Vision
from sessions.backends.footprint import Usage
from sessions.engine.cancellation import Cancellation
from sessions.engine.held import ALL, Held
from sessions.errors import Busy, SessionsError
from sessions.hashing import digest
from sessions.params.sampling import SamplingParams
from sessions.pictures.tiles import NO_TILES, Tiles
from sessions.tokenizer import Tokenizer

HEARTBEAT_SECONDS = 1.0
SAVE_SECONDS = 5.0
"""How long a service that stops spends on saving KV caches."""

PROMPT_TAIL = 6
"""How many of a prompt's last tokens the next prompt may well lack, such as an empty thought."""

FinishReason = Literal["eos", "stop", "length", "tool_calls", "cancelled"]

_TOP_ENTRY = struct.Struct("<id")  # An id and a logprob. Idempotency records store this layout.


class Lane(NamedTuple):
    """Requests that share the slots and the queue as one party, within their API key's share.

    A key has two lanes, so that its batch job of completions does not hold up its chats.
    """

    owner: str
    in_conversation: bool = False


class CacheOwner(NamedTuple):
    """The API key name and conversation of a prompt. KV caches are never shared between owners."""

    owner: str = ""
    uuid: str | None = None

    @property
    def conversation(self) -> str:
        """An opaque, stable id for the conversation, or "" for a request outside any."""
        return "" if self.uuid is None else digest(*self)

    @property
    def lane(self) -> Lane:
        return Lane(self.owner, self.uuid is not None)


class Prefix(NamedTuple):
    """Tokens that a future prompt is known to start with."""

    tokens: Sequence[int]
    adapter: str
    later: bool = False
    """Whether it is for the turn after next, so that the preceding prefix must stay cached."""
    checkpoints: Sequence[int] = ()
    """See `Request.checkpoints`."""
    revision: str = ""
    """See `Request.revision`."""
    held: Held = ALL
    tiles: Tiles = NO_TILES


PrefixHint = Callable[[], Sequence[Prefix]]
"""Returns the prefixes to prefetch for a conversation.

It is called in idle time, if at all, and never on the engine thread, so it may read the database.
"""


class Transcript(NamedTuple):
    """The text of a chat prompt by who wrote it, for `self_repeat_penalty`."""

    replies: Sequence[str]
    others: Sequence[str]
    """The system prompt, users' messages, tool results, recalled text and `context`."""


@dataclass(frozen=True)
class Request:
    """A prompt to continue, with its sampling parameters."""

    prompt: Sequence[int]
    params: SamplingParams
    tiles: Tiles = field(default_factory=dict, kw_only=True)
    """The pictures within the prompt."""
    cache_owner: CacheOwner = field(default_factory=CacheOwner)
    cancellation: Cancellation = field(default_factory=Cancellation)
    """Polled before every batch. Once set, each completion finishes as `cancelled`."""
    reply_ended: threading.Event | None = None
    """Shared by the stages of one reply. Until it is set, a slot stays free for the next stage."""
    random_seed: int | None = None
    """The seed to use if `params` leave it random, so that the reply can be reproduced."""
    quotable: range = range(0)
    """The prompt's tokens that a reply may quote: recalled text. Local penalties skip them."""
    transcript: Transcript | None = None
    """None for a raw prompt."""
    delta_seconds: float = 0
    """The least time between deltas. Each one wakes the reader's thread, which costs speed."""
    is_background: bool = False
    """Nobody waits for it. It prefills in small chunks, and prefers not to truncate a slot."""
    is_continuation: bool = False
    """A later stage of a reply that has already started, such as a tool call's arguments.

    A continuation is admitted during the grace period of `stop`. Until its reply has used a time
    slice, it also goes before all other requests.
    """
    checkpoints: Sequence[int] = ()
    """The lengths at which later prompts are likely to diverge from this one, most important first.

    This is a hint for a model that `needs_checkpoints`.
    """
    revision: str = ""
    """The revision of the conversation from which the prompt was built. The KV cache records it."""
    held: Held = ALL
    context: int = 0
    """The most tokens of prompt and reply together. 0 means the model's context."""

    def max_tokens(self, model: "ModelInfo") -> int:
        """The most tokens to generate."""
        return self.params.limit((self.context or model.context) - len(self.prompt))

    @property
    def seed(self) -> int | None:
        """The seed to sample with, or None for any."""
        return self.random_seed if self.params.seed == -1 else self.params.seed


@dataclass(frozen=True)
class Waiting:
    """A heartbeat event: there has been no other event for `HEARTBEAT_SECONDS`."""


def heartbeats(wait: Callable[[float], bool], cancellation: Cancellation) -> Iterator[Waiting]:
    """Yield until `wait`, which is like `Event.wait`, succeeds. Raise if the request is dropped."""
    while not wait(HEARTBEAT_SECONDS):
        cancellation.raise_if_dropped()
        yield Waiting()


def block(beats: Iterable[Waiting]) -> None:
    """Wait for the end of heartbeats that nobody needs."""
    for _ in beats:
        pass


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's logprob and the top logprobs at its position. A prompt's first token has none."""

    id: int
    logprob: float | None
    packed_top: bytes
    """From `pack_top`. A reply can have a million top logprobs, so they are not objects."""
    text_of: Callable[[int], str] = field(repr=False, compare=False)
    """Gives the text of this token and of the top tokens."""

    @property
    def top(self) -> list[tuple[int, float]]:
        """The ids and logprobs of the most likely tokens, most likely first."""
        return list(_TOP_ENTRY.iter_unpack(self.packed_top))


def pack_top(top: Iterable[tuple[int, float]]) -> bytes:
    return b"".join(starmap(_TOP_ENTRY.pack, top))


@dataclass(frozen=True)
class Delta:
    """New text, with the tokens since the previous delta. Sent only if `stream` is set."""

    text: str
    index: int = 0
    """Which of the `n` completions it belongs to."""
    ids: Sequence[int] = ()
    logprobs: Sequence[TokenLogprob] = ()
    # The conversation layer fills these in. An engine leaves them empty.
    reasoning: str = ""
    tool_call: Mapping[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Finished:
    """The last event of a completion, with its whole text and its statistics."""

    text: str
    tokens: int
    reason: FinishReason
    stop_text: str | None
    cached_tokens: int
    seconds: float
    first_text_seconds: float | None = None
    tier: str = "slot"
    """The KV cache tier that supplied the cached tokens: `slot`, `ram` or `disk`."""
    drafted: int = 0
    accepted: int = 0
    """Speculative decoding proposed `drafted` tokens, and this many were accepted."""
    index: int = 0
    ids: Sequence[int] = ()
    """All sampled tokens, including end and stop tokens that are not part of `text`."""
    logprobs: Sequence[TokenLogprob] = ()
    reasoning: str = ""
    tool_calls: Sequence[Mapping[str, Any]] = ()
    name: str | None = None
    """The character who speaks."""
    warning: str = ""
    """Why a tool call that the model began is missing."""

    @property
    def tokens_per_second(self) -> float:
        """0 for a completion that was cancelled before its model had loaded."""
        return self.tokens / self.seconds if self.seconds else 0.0


class EventStream:
    """A queue that carries one request's events from the engine to the thread that reads them."""

    def __init__(self, completions: int = 1) -> None:
        self._unfinished = completions
        # Unbounded, so that a slow reader never blocks the engine. The context length limits it.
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
            if isinstance(event, Finished):
                self._unfinished -= 1
            yield event


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """The facts about an engine's model that the layers above need."""

    kind: str
    tokenizer: Tokenizer
    context: int
    """The most tokens of one request."""
    default_window: int = 0
    """The tokens that a stored conversation uses by default. 0 means the whole context."""
    adapters: frozenset[str]
    vision: Vision | None = None
    samples_locally: bool = True
    """An upstream lacks `token_healing`, `self_repeat_penalty` and `spares_facts`."""
    needs_checkpoints: bool = False
    """Whether a prefix of a cached prompt is reusable only up to a checkpoint."""

    def window(self, wanted: int = 0) -> int:
        """The tokens of a stored conversation whose `context_length` is `wanted`."""
        return min(wanted or self.default_window or self.context, self.context)

    def is_like(self, other: "ModelInfo") -> bool:
        """Whether the same prompts suit both, as they do for two loads of the same files."""
        ours, theirs = self.tokenizer, other.tokenizer
        facts = (
            *("pieces", "end_tokens", "wants_bos"),
            *("chat_template", "tool_template", "recommended", "suppressed"),
        )
        is_same_tokenizer = all(getattr(ours, name) == getattr(theirs, name) for name in facts)
        return is_same_tokenizer and self == replace(other, tokenizer=ours)


class Engine(Protocol):
    """Generates text from token prompts, locally or on an upstream server. Thread-safe."""

    model: ModelInfo
    usage: Usage
    failure: Exception | None
    """The error that ended the engine, if it ended without `stop` or `close`."""
    outage: str | None
    """Why the engine is temporarily unable to generate, if it is."""

    @property
    def generating(self) -> int:
        """The number of completions that are running."""

    @property
    def waiting(self) -> int:
        """The number of completions that wait for a slot, paused ones included."""

    @property
    def has_hints(self) -> bool:
        """Whether any prefetch is still to be done."""

    def submit(self, request: Request) -> EventStream:
        """Queue a request. Its prompt must be non-empty and leave room for one more token."""

    def prefetch(self, cache_owner: CacheOwner, hint: PrefixHint) -> None:
        """Prefill the hinted prefixes in idle time. Replaces the conversation's previous hint."""

    def forget(self, cache_owner: CacheOwner) -> None:
        """Cancel the conversation's running request, and delete the KV caches that only it used."""

    def cached_revisions(self) -> set[str]:
        """The revisions that the KV caches on disk, or on their way there, were computed from."""

    def erase(self, outdated: Collection[str]) -> None:
        """Delete the files that only these revisions hold. This also works after `close`."""

    def stop(self, grace_seconds: float = 0) -> None:
        """Refuse new requests, and end after `grace_seconds`, failing whatever is unfinished.

        Until then, or until `close`, the engine accepts continuations, even after being idle.
        This method takes no lock, so a signal handler may call it.
        """

    def close(self, save_seconds: float = SAVE_SECONDS) -> None:
        """End the engine now, and wait until it has saved its KV caches and freed the model."""


def stopping() -> Busy:
    """The error for a request that is refused or cut off because its engine ends."""
    return Busy(
        "The service or this model is stopping. Nothing was stored; send the request again shortly."
    )
