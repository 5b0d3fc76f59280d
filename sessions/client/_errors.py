"""The client's exceptions."""

from sessions.client._records import Json, Reply


class SessionsError(Exception):
    """A call failed. `raw` is the server's error object, or empty if it sent none."""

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
    """The API key is missing or wrong, or the server does not accept this host name."""


class NotFound(SessionsError):
    """There is no such conversation or message."""


class Conflict(SessionsError):
    """The conversation's state does not allow the change, for example as it has moved on."""


class Unavailable(SessionsError):
    """The server, or its upstream, was unreachable or busy for all of `retry_for`."""


class Diverged(SessionsError):
    """A retried stream differs from the text already yielded. `reply` is the stored reply."""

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
    "withdrawn": Conflict,
    "busy": Unavailable,
    "upstream_failed": Unavailable,
}


def from_json(raw: Json) -> SessionsError:
    """The exception for one of the server's error objects."""
    message = str(raw.get("message") or raw["error"])
    if message == "not found" and "uuid" in raw:  # Kept terse by the server, for older bots.
        message = f"There is no conversation {raw['uuid']!r}."
    return _ERROR_CLASSES.get(str(raw["error"]), SessionsError)(message, raw)
