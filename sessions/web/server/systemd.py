"""systemd integration: sd_notify messages, and log lines in the journal's format."""

import logging
import os
import socket
from contextlib import suppress

_SYSLOG_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}
_SYSLOG_ERROR = 3
_PINGS_PER_WATCHDOG_PERIOD = 4


class Notifier:
    """Tells systemd that the service is ready, alive or stopping. Does nothing outside systemd."""

    def __init__(self) -> None:
        self._address = os.environ.get("NOTIFY_SOCKET", "")
        if self._address.startswith("@"):  # A socket in the abstract namespace.
            self._address = "\0" + self._address[1:]
        self.watchdog_seconds: float | None = None
        """The interval between watchdog pings, or None if the watchdog is off."""
        microseconds = os.environ.get("WATCHDOG_USEC", "")
        if microseconds.isdigit() and int(microseconds) > 0:
            self.watchdog_seconds = int(microseconds) / 1e6 / _PINGS_PER_WATCHDOG_PERIOD

    def mute_gunicorn(self) -> None:
        """Hide the socket from gunicorn, which would report ready before the model has loaded."""
        os.environ.pop("NOTIFY_SOCKET", None)

    def send(self, state: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)


class JournalFormatter(logging.Formatter):
    """Starts each log line with its syslog priority. The journal adds the timestamp."""

    def format(self, record: logging.LogRecord) -> str:
        priority = _SYSLOG_PRIORITIES.get(record.levelno, _SYSLOG_ERROR)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def logs_to_journal() -> bool:
    """Whether stderr is connected to the journal."""
    stderr = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
