"""The days that a query names: `8 May`, `May 8th, 2023`, `2023-05-08`, `5月8日` or `yesterday`."""

import re
from calendar import monthrange
from collections.abc import Iterator
from datetime import date, datetime, timedelta, tzinfo
from itertools import islice

MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July"),
    *("August", "September", "October", "November", "December"),
)
"""Not from `calendar`, whose names follow the locale."""

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")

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
_NUMBERS = ("a", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_RELATIVE = re.compile(
    r"\b(?:(?:day before )?yesterday"
    rf"|last (?P<last>night|weekend|week|month|{'|'.join(WEEKDAYS).lower()})"
    rf"|(?P<count>\d{{1,3}}|{'|'.join(_NUMBERS)}) (?P<unit>day|week)s? ago)\b"
)


def quarter_hours(time: datetime) -> int:
    """Since the year 1. Every zone's days start at one."""
    minutes = time.hour * 60 + time.minute - (time.utcoffset() or timedelta()).total_seconds() / 60
    return time.toordinal() * 96 + int(minutes // 15)


def times_named(text: str, now: datetime) -> list[int]:
    """In `quarter_hours` and in order: where each day that `text` names starts, and where it ends.

    The days are those of the zone of `now`.
    """

    def start(day: int, zone: tzinfo | None = now.tzinfo) -> int:
        return quarter_hours(datetime.fromordinal(day).replace(tzinfo=zone))

    days = sorted(
        day for day in set(days_named(text, now.toordinal())) if day < date.max.toordinal()
    )
    return [bound for day in days for bound in (start(day), start(day + 1))]


def days_named(text: str, today: int) -> list[int]:
    """The ordinals of the days in `text`. A date without a year is in any year up to `today`."""
    last_year = date.fromordinal(today).year
    recent_years = range(last_year - _YEARS_BACK, last_year + 1)
    matches = islice(_RELATIVE.finditer(text.lower()), _MAX_DATES)
    days = [day for match in matches for day in _days_before(match, date.fromordinal(today))]
    for parts in islice(_dates(text.lower()), _MAX_DATES):
        month = _MONTH_NUMBERS.get(parts["month"][:3]) or int(parts["month"])
        day = int(parts["day"]) if parts.get("day") else None
        for year in [int(parts["year"])] if parts.get("year") else recent_years:
            if year >= 1 and 1 <= month <= 12:
                first = date(year, month, 1).toordinal()
                in_month = range(first, first + monthrange(year, month)[1])
                days += in_month if day is None else in_month[day - 1 : day]
    return days


def _days_before(match: re.Match[str], today: date) -> range:
    ordinal, monday = today.toordinal(), today.toordinal() - today.weekday()
    last, count = match["last"], match["count"]
    number = count and (int(count) if count.isdecimal() else _NUMBERS.index(count) + 1)
    if last == "month":
        end = today.replace(day=1)
        return range((end - timedelta(1)).replace(day=1).toordinal(), end.toordinal())
    if last == "weekend":
        return range(monday - 2, monday)
    if last == "week" or match["unit"] == "week":
        first = monday - 7 * int(number or 1)
        return range(first, first + 7)
    if last and last != "night":
        number = (today.weekday() - WEEKDAYS.index(last.title()) - 1) % 7 + 1
    first = ordinal - int(number or 1 + match[0].startswith("day before"))
    return range(first, first + 1)


def _dates(text: str) -> Iterator[dict[str, str]]:
    for pattern in _DATES:
        yield from (match.groupdict("") for match in pattern.finditer(text))
        text = pattern.sub("|", text)  # Or `8 May 2023` would also name all of May 2023.
