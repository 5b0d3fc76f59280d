"""The one source of the dates that users and models see. A test replaces `now`."""

from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo


def now() -> datetime:
    return datetime.now(UTC)


def unix_time() -> int:
    return int(now().timestamp())


def zone(timezone: str) -> tzinfo:
    """The zone of this IANA name, or UTC for none."""
    return ZoneInfo(timezone) if timezone else UTC


def local_time(timezone: str = "") -> str:
    """In ISO 8601, to the second and without the zone, which is the machine's by default."""
    local = now().astimezone(zone(timezone) if timezone else None)
    return local.replace(tzinfo=None).isoformat(timespec="seconds")
