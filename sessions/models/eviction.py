"""Which loaded model gives up its place, when requests wait for one that is not loaded."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

# A bot's next request often follows at once, so an idle model stays for a quarter of its load time,
# within these bounds.
MIN_GRACE_SECONDS = 0.25
_MAX_GRACE_SECONDS = 2.0

MIN_TURN_SECONDS = 3.0
"""A busy model stays until the other model's first request has waited this long."""
_TURN_IN_SWAPS = 4  # It also stays for this many times both loads, so that models do not thrash.


class Loaded(Protocol):
    """What the choice depends on. Points in time are from `time.monotonic`."""

    loaded_at: float
    last_used: float
    load_seconds: float

    @property
    def is_idle(self) -> bool: ...


T = TypeVar("T", bound=Loaded)


def choose_victim(
    loaded: Sequence[T], wanted_since: float, load_seconds: float, is_time: Callable[[float], bool]
) -> T | None:
    """The least recently used idle model, or else a model whose turn is over, if there is one yet.

    `wanted_since` and `load_seconds` describe the model that needs the place. `is_time` says
    whether a deadline has come.
    """
    for model in sorted(loaded, key=lambda model: model.last_used):
        grace = min(max(model.load_seconds / 4, MIN_GRACE_SECONDS), _MAX_GRACE_SECONDS)
        if model.is_idle and is_time(model.last_used + grace):
            return model
    # Not by last use, which changes as replies end. The choice would then move between busy models,
    # and none would ever finish its requests.
    for model in sorted(loaded, key=lambda model: model.loaded_at):
        turn = _TURN_IN_SWAPS * (model.load_seconds + load_seconds)
        if is_time(max(model.loaded_at + turn, wanted_since + MIN_TURN_SECONDS)):
            return model
    return None
