"""What the service tells systemd: that it is ready, alive or stopping, and log levels."""

import logging
import os
import socket
from contextlib import suppress

_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}


class Notifier:
    def __init__(self) -> None:
        self._address = os.environ.get("NOTIFY_SOCKET", "")
        period = os.environ.get("WATCHDOG_USEC", "")
        self.watchdog_seconds = int(period) / 1e6 / 4 if period.isdigit() and int(period) else None
        """How often to say that it is alive, or None if nobody is watching."""

    def mute_gunicorn(self) -> None:
        """It would report ready as soon as the port is bound."""
        os.environ.pop("NOTIFY_SOCKET", None)

    def send(self, state: str) -> None:
        if self._address:
            address = "\0" + self._address[1:] if self._address[0] == "@" else self._address
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto(state.encode(), socket.MSG_DONTWAIT, address)


class JournalFormatter(logging.Formatter):
    """The journal adds the time itself, and reads the level from the start of each line."""

    def format(self, record: logging.LogRecord) -> str:
        priority = _PRIORITIES.get(record.levelno, 3)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def logs_to_journal() -> bool:
    stderr = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
