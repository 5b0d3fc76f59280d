"""Durations as people type them, such as 30d or 10m."""

import re
from datetime import timedelta

_UNITS = ("seconds", "minutes", "hours", "days", "weeks")


def parse_duration(typed: str, *, is_short: bool) -> timedelta | None:
    """The duration, or None for never. Raises ValueError if it is invalid.

    In a short duration, "m" is minutes and a bare number is seconds. In a long one, such as the age
    at which conversations are deleted, "m" may mean months, so both are refused.
    """
    text = typed.strip().lower()
    if text in ("", "0", "off", "never", "false") or (is_short and text == "-1"):
        return None
    if found := re.fullmatch(r"(\d{1,5}(?:\.\d+)?) ?([a-z]*)", text):
        amount = float(found[1])
        units = [unit for unit in _UNITS if unit.startswith(found[2].replace("mins", "min"))]
        if amount and units and (is_short or (found[2] not in ("", "m") and amount < 10_000)):
            return timedelta(**{units[0]: amount})
    if is_short:
        raise ValueError("should be a number and s, m, h or d, such as 10m")
    raise ValueError("should be a number and s, min, h, d or w, such as 30d")
