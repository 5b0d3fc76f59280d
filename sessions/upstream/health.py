"""Asking the upstream whether it can generate."""

from sessions.config.settings import UpstreamSettings
from sessions.errors import SessionsError
from sessions.upstream.http import Outage, UpstreamConnection

_TIMEOUT_SECONDS = 10


class HealthProbe:
    """Asks /readiness where that exists, and otherwise /health.

    The /health of vLLM's router fails if any replica is down, and its /readiness only if all are.
    """

    def __init__(self, settings: UpstreamSettings) -> None:
        self._settings = settings
        self._may_have_readiness = True

    def check(self) -> None:
        """Raises a `SessionsError` unless the upstream is healthy."""
        connection = UpstreamConnection(self._settings, seconds=_TIMEOUT_SECONDS)
        if self._may_have_readiness:
            try:
                return connection.check("/readiness")
            except Outage:
                raise
            except SessionsError:
                # Remember that, or the upstream's log would get a 404 every second.
                self._may_have_readiness = False
        try:
            connection.check("/health")
        except SessionsError:
            self._may_have_readiness = True  # Another kind of server may come back.
            raise
