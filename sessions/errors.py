"""Failures that a person can act on. Each message names the cause and what to do."""

from typing import Self


class StartError(Exception):
    """A command or the service cannot start. The message is shown without a traceback."""

    exit_status = 4  # The systemd units do not restart on this, and gunicorn starts no new worker.


class RetryableStartError(StartError):
    """A later start may work unchanged, for example once the network or a GPU is ready."""

    exit_status = 3  # systemd restarts on this, but gunicorn still starts no new worker.


class ClientDisconnected(Exception):
    """The client has closed its connection, so its request is dropped."""


class SessionsError(Exception):
    """A request failed. `code` is stable, and `details` are further fields of the error reply."""

    code = "internal"

    def __init__(self, message: str, **details: object) -> None:
        super().__init__(message)
        self.details = details
        self.problem: str | None = None
        """What is wrong with the field: the message without its first word."""

    @classmethod
    def about(cls, field: str, problem: str, *, subject: str = "") -> Self:
        """An error in one field, worded `FIELD PROBLEM`. `subject` stands in for an empty name."""
        error = cls(f"{field or subject} {problem}", field=field)
        error.problem = problem
        return error

    @property
    def field(self) -> str | None:
        """The request field at fault. An empty name means the whole body."""
        field = self.details.get("field")
        return None if field is None else str(field)

    def renamed(self, field: str) -> Self:
        """The same error, for an API that has another name for the field."""
        if self.problem is None:
            return type(self)(str(self), **self.details | {"field": field})
        return self.about(field, self.problem)

    def as_json(self) -> dict[str, object]:
        return {"error": self.code, "message": str(self), **self.details}


class InvalidRequest(SessionsError):
    """The request has a bad or missing value."""

    code = "invalid_request"


class InvalidBody(InvalidRequest):
    """A value failed validation. The field is named as the client spelled it."""


class Unsupported(SessionsError):
    """The request is valid, but this service or its upstream cannot do what it asks."""

    code = "unsupported"


class ContextExceeded(SessionsError):
    """The prompt leaves no room for a reply in the model's context."""

    code = "context_exceeded"

    def __init__(self, needed: int, context: int, advice: str, *, exact: bool = True) -> None:
        count = needed if exact else f"at least {needed}"
        super().__init__(
            f"The prompt has {count} tokens and the context holds {context}, "
            f"the reply included. {advice}",
            prompt_tokens=needed,
            context_length=context,
        )


class InputTooLong(ContextExceeded):
    """An input is longer than the embedding model's limit."""

    def __init__(self, index: int, size: str, limit: int) -> None:
        SessionsError.__init__(
            self,
            f"input[{index}] has {size}, and the embedding model takes at most {limit} tokens. "
            'Split it into shorter texts, or send "truncate": true.',
            field=f"input[{index}]",
            context_length=limit,
        )


class Unauthorized(SessionsError):
    """The API key is missing or wrong."""

    code = "unauthorized"


class Forbidden(SessionsError):
    """The request comes from a foreign web origin or names a foreign host."""

    code = "forbidden"


class NotFound(SessionsError):
    """The route, conversation, message or response does not exist."""

    code = "not_found"


class UnknownConversation(NotFound):
    """No conversation has this uuid."""

    def __init__(self, uuid: str | int) -> None:
        super().__init__("not found", uuid=uuid)  # Existing bots compare this message.


class CannotSee(Unsupported):
    """A new picture was sent to a model without vision."""

    def __init__(self) -> None:
        super().__init__(
            "This model cannot see pictures. Leave them out, or serve a GGUF vision model with "
            "its projector (--mmproj)."
        )


class UnknownBot(NotFound):
    """The API key has no bot of this name."""

    def __init__(self, name: str) -> None:
        super().__init__(f"There is no bot {name[:80]!r}. PUT /bots/NAME makes one.", field="bot")


class ConversationDeleted(NotFound):
    """The conversation was deleted while its reply was being generated."""

    def __init__(self) -> None:
        super().__init__("The conversation was deleted during the reply. Nothing was stored.")


class MethodNotAllowed(SessionsError):
    """The route exists, but not for this HTTP method."""

    code = "method_not_allowed"


class Conflict(SessionsError):
    """The conversation's current state does not allow the change."""

    code = "conflict"


class TooLarge(SessionsError):
    """The request is over a size limit."""

    code = "too_large"


class KeyReused(SessionsError):
    """An idempotency key was sent again with a different request."""

    code = "key_reused"


class Busy(SessionsError):
    """The service cannot take this now. The same request may work later."""

    code = "busy"


class ConversationBusy(Busy):
    """Too many requests wait for one conversation."""


class UpstreamFailed(SessionsError):
    """The upstream server failed, or could not be reached."""

    code = "upstream_failed"


class ModelFailed(SessionsError):
    """The request's model could not be loaded."""

    code = "model_failed"


class DatabaseDamaged(SessionsError):
    """The request met corruption in the database file."""

    code = "database_damaged"


class DiskFull(SessionsError):
    """The database could not be written, and nothing was stored."""

    code = "disk_full"


class DiskFailed(SessionsError):
    """A read or write of the database failed, on a disk that is not full."""

    code = "disk_failed"
