"""The messages that other threads send to the engine thread, which reads them between batches."""

import threading
from dataclasses import dataclass, field

from sessions.engine.base import CacheOwner, Erasure
from sessions.engine.sequence import Sequence


@dataclass
class Submit:
    """Queue a request: one sequence for each of its `n` completions."""

    sequences: list[Sequence]


@dataclass
class Forget:
    """Cancel a conversation's sequences and delete its KV cache, then set `done`."""

    cache_owner: CacheOwner
    done: threading.Event = field(default_factory=threading.Event)


@dataclass
class Erase:
    """Take removed text out of the KV cache files, then set `done`."""

    erasure: Erasure
    done: threading.Event = field(default_factory=threading.Event)


@dataclass
class NotifyWhenIdle:
    """Set `idle` once no work is pending."""

    idle: threading.Event = field(default_factory=threading.Event)


class HintAdded:
    """The prefetcher has a new hint, to start on after a short delay."""


Message = Submit | Forget | Erase | NotifyWhenIdle | HintAdded
