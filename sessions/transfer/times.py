"""The ways in which chat programs write a time."""

import re
from contextlib import suppress
from datetime import UTC, datetime

from pydantic import TypeAdapter

from sessions.records import time_text

_ISO_OR_UNIX = TypeAdapter(datetime)  # Tells Unix seconds from milliseconds by their size.
# SillyTavern: 2024-6-5 @14h 56m 50s 682ms, also without the spaces or the milliseconds.
_WITH_UNITS = re.compile(r"(\d{4})-(\d+)-(\d+) ?@(\d+)h ?(\d+)m ?(\d+)s(?: ?(\d+)ms)?")
_WITH_MONTH_NAME = (
    "%B %d, %Y %I:%M%p",  # SillyTavern: June 19, 2023 2:20pm
    "%B %d, %Y %I:%M %p",
    "%b %d, %Y %H:%M",  # text-generation-webui: Jun 19, 2023 14:20
)


def read_time(value: object) -> str | None:
    """The time as it is stored, or None if it is unreadable. Without a zone it is local time."""
    try:
        return time_text(_parse(value).astimezone(UTC))
    except (ValueError, OverflowError, OSError):
        return None


def _parse(value: object) -> datetime:
    if isinstance(value, str):
        value = value.strip()
        if found := _WITH_UNITS.fullmatch(value):
            year, month, day, hour, minute, second, milliseconds = map(int, found.groups("0"))
            return datetime(year, month, day, hour, minute, second, milliseconds * 1000)
        if value[:1].isalpha():
            for pattern in _WITH_MONTH_NAME:
                with suppress(ValueError):
                    return datetime.strptime(value, pattern)
    return _ISO_OR_UNIX.validate_python(value)
