"""The one source of the dates that users and models see. A test replaces `now`."""

from datetime import UTC, datetime


def now() -> datetime:
    return datetime.now(UTC)


def unix_time() -> int:
    return int(now().timestamp())


def local_time() -> str:
    """In ISO 8601, to the second and without the zone."""
    return now().astimezone().replace(tzinfo=None).isoformat(timespec="seconds")
