"""Warning the caller of what the server has ignored or dropped."""

import sys
import warnings
from types import FrameType

from sessions.client._records import Json


class SessionsWarning(UserWarning):
    """The call succeeded, but probably did not do what was meant."""


def warn_about(answer: Json) -> None:
    meant = answer.get("did_you_mean") or {}
    for name in answer.get("ignored") or ():
        hint = f" Did you mean {meant[name]!r}?" if name in meant else ""
        _warn(f"The server ignored the unknown field {name!r}.{hint}")
    if warning := answer.get("warning"):
        _warn(warning)


def _warn(message: str) -> None:
    """Point at the caller's own line, however deep the call is within this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
        level += 1
    warnings.warn(message, SessionsWarning, stacklevel=level)
