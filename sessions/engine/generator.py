"""The seam above the engine: submit a prompt, read its events, cancel; and say what will come."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Literal, NamedTuple, Protocol

from sessions.backends.base import digest
from sessions.backends.vocabulary import Vocabulary
from sessions.errors import SessionsError

HEARTBEAT_SECONDS = 1.0

FinishReason = Literal["eos", "stop", "length", "cancelled"]


@dataclass(frozen=True, kw_only=True)
class Generation:
    """The generation fields with their defaults. `sessions.fields` says what each may be."""

    max_length: int = 256
    temperature: float = 0.5
    top_k: int = 40
    top_p: float = 0.9
    typical: float = 0.0
    min_p: float = 0.0
    repetition_penalty: float = 1.15
    repetition_range: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = -1
    stop: Sequence[str | int] = ()
    logit_bias: Mapping[int, float | Literal[False]] = field(default_factory=dict)
    ignore_eos: bool = False
    lora: str = ""
    stream: bool = False


class Source(NamedTuple):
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


Forecast = Callable[[], Sequence[Prefix]]
"""Says what a conversation's next prompts start with. Called in idle time, if at all."""


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    generation: Generation
    source: Source = field(default_factory=Source)
    abandoned: Callable[[], bool] = lambda: False
    """Asked before every step, on the engine's thread, so it must not block."""
    cancelled: threading.Event = field(default_factory=threading.Event)
    """Once set, the reply finishes as far as it got."""
    entropy: str | None = None
    """Stands in for a random seed, so that a retry after a crash samples as the first try did."""


@dataclass(frozen=True)
class Waiting:
    """Nothing has happened for a heartbeat."""


@dataclass(frozen=True)
class Delta:
    """More of the text. Sent only under `stream`."""

    text: str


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


class Stream:
    """One request's events, from the thread that makes them to the thread that reads them."""

    def __init__(self) -> None:
        # Unbounded, so that a slow reader never holds the engine. The context bounds it.
        self._events: SimpleQueue[Delta | Finished | SessionsError] = SimpleQueue()
        self.cancelled = False

    def put(self, event: Delta | Finished | SessionsError) -> None:
        self._events.put(event)

    def cancel(self) -> None:
        """Say that nobody reads on."""
        self.cancelled = True

    def __iter__(self) -> Iterator[Waiting | Delta | Finished]:
        """Ends with `Finished`, or raises the failure."""
        while True:
            try:
                event = self._events.get(timeout=HEARTBEAT_SECONDS)
            except Empty:
                yield Waiting()
                continue
            if isinstance(event, SessionsError):
                raise event
            yield event
            if isinstance(event, Finished):
                return


@dataclass(frozen=True, kw_only=True)
class Model:
    """What the layers above know of the model that generates."""

    kind: str
    vocabulary: Vocabulary
    context: int
    adapters: frozenset[str]


class Generator(Protocol):
    model: Model

    def submit(self, request: Request) -> Stream:
        """Queue a request whose prompt is not empty and leaves room for a token."""

    def expect(self, source: Source, forecast: Forecast) -> None:
        """A hint, which replaces the source's last one."""

    def forget(self, source: Source) -> None:
        """End the source's request, and delete the state that only it used."""
