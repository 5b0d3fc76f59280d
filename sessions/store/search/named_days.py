"""The days that a query names: `8 May`, `May 8th, 2023`, `in May`, `2023-05-08` or `5月8日`."""

import re
from calendar import monthrange
from collections.abc import Iterator
from datetime import date
from itertools import islice

MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July"),
    *("August", "September", "October", "November", "December"),
)
"""Not from `calendar`, whose names follow the locale."""

_MAX_DATES = 4
_YEARS_BACK = 30  # For a date without a year.
_MONTH_NUMBERS = {name[:3].lower(): number for number, name in enumerate(MONTHS, 1)}
_MONTH = "|".join([*MONTHS, *_MONTH_NUMBERS]).lower()
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?:,? (?P<year>\d{4}))?"
_DATES = [
    re.compile(pattern)
    for pattern in (
        r"\b(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)\b",
        r"(?:(?P<year>\d{4})[年년] ?)?(?P<month>\d\d?)[月월](?: ?(?P<day>\d\d?)[日号일])?",
        rf"\b{_DAY} (?:of )?(?P<month>{_MONTH}){_YEAR}\b",
        rf"\b(?P<month>{_MONTH}) {_DAY}{_YEAR}\b",
        rf"\b(?P<month>{_MONTH}),? (?P<year>\d{{4}})\b",
        # Alone, "may", "march" and "April" are more often something else.
        rf"\b(?:in|during|last) (?P<month>{_MONTH})\b",
    )
]


def days_named(text: str, last_day: int) -> list[int]:
    """The ordinals of the days in `text`. A date without a year is in any year up to `last_day`."""
    last_year = date.fromordinal(last_day).year
    recent_years = range(last_year - _YEARS_BACK, last_year + 1)
    days: list[int] = []
    for parts in islice(_dates(text.lower()), _MAX_DATES):
        month = _MONTH_NUMBERS.get(parts["month"][:3]) or int(parts["month"])
        day = int(parts["day"]) if parts.get("day") else None
        for year in [int(parts["year"])] if parts.get("year") else recent_years:
            if year >= 1 and 1 <= month <= 12:
                first = date(year, month, 1).toordinal()
                in_month = range(first, first + monthrange(year, month)[1])
                days += in_month if day is None else in_month[day - 1 : day]
    return days


def _dates(text: str) -> Iterator[dict[str, str]]:
    for pattern in _DATES:
        yield from (match.groupdict("") for match in pattern.finditer(text))
        text = pattern.sub("|", text)  # Or `8 May 2023` would also name all of May 2023.
