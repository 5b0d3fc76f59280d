"""What a call can raise."""

from sessions.client._records import Json, Reply


class SessionsError(Exception):
    """A call failed. `raw` is the server's error object, or empty where there was none."""

    def __init__(self, message: str, raw: Json | None = None) -> None:
        super().__init__(message)
        self.raw = raw or {}

    @property
    def code(self) -> str | None:
        """The server's name for the error, such as `disk_full`."""
        return self.raw.get("error")


class InvalidRequest(SessionsError):
    """A value is wrong or too large."""


class ContextExceeded(InvalidRequest):
    """The prompt does not fit the model's context."""


class Unauthorized(SessionsError):
    """The key is missing or wrong, or the server does not answer to this host name."""


class NotFound(SessionsError):
    """There is no such conversation or message."""


class Conflict(SessionsError):
    """A fork's name is taken, or there is no reply to regenerate."""


class Unavailable(SessionsError):
    """The server, or its upstream, stayed away or busy for all of `retry_for`."""


class Diverged(SessionsError):
    """A retried stream did not go on from the text that it had given. `reply` is the stored one."""

    reply: Reply


_ERROR_CLASSES: dict[str, type[SessionsError]] = {
    "invalid_request": InvalidRequest,
    "unsupported": InvalidRequest,
    "too_large": InvalidRequest,
    "context_exceeded": ContextExceeded,
    "unauthorized": Unauthorized,
    "forbidden": Unauthorized,
    "not_found": NotFound,
    "conflict": Conflict,
    "busy": Unavailable,
    "upstream_failed": Unavailable,
}


def from_json(raw: Json) -> SessionsError:
    message = str(raw.get("message") or raw["error"])
    if message == "not found" and "uuid" in raw:  # The server keeps those words for old bots.
        message = f"There is no conversation {raw['uuid']!r}."
    return _ERROR_CLASSES.get(str(raw["error"]), SessionsError)(message, raw)
