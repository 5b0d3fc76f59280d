"""Which loaded model gives up its place, when requests wait for one that is not loaded."""

from collections.abc import Callable, Sequence

from sessions.models.model import Model

# A bot's next request often follows at once, so an idle model stays for a quarter of its load time,
# within these bounds.
MIN_GRACE_SECONDS = 0.25
_MAX_GRACE_SECONDS = 2.0

MIN_WAIT_SECONDS = 3.0
"""A busy model stays until the other model's first request has waited this long."""
_STAY_IN_SWAPS = 4  # It also stays for this many times both loads, so that models do not thrash.


def choose_victim(
    loaded: Sequence[Model], wanted: Model, is_time: Callable[[float], bool]
) -> Model | None:
    """The least recently used idle model, or else one that has stayed long enough, if any has.

    `is_time` says whether a deadline has come.
    """
    for model in sorted(loaded, key=lambda model: model.last_used):
        grace = min(max(model.load_seconds / 4, MIN_GRACE_SECONDS), _MAX_GRACE_SECONDS)
        if model.is_idle and is_time(model.last_used + grace):
            return model
    # Not by last use, which changes as replies end. The choice would then move between busy models,
    # and none would ever finish its requests.
    for model in sorted(loaded, key=lambda model: model.loaded_at):
        stay = _STAY_IN_SWAPS * (model.load_seconds + wanted.load_seconds)
        if is_time(max(model.loaded_at + stay, wanted.waiting[0].arrived + MIN_WAIT_SECONDS)):
            return model
    return None
