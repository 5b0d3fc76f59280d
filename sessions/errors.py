"""Failures that a person can act on. Each message names the cause and what to do."""


class StartError(Exception):
    """The service cannot start. Its message is shown as one line, without a traceback."""

    exit_status = 4  # The units do not restart on it, and gunicorn starts no other worker.


class RetryableStartError(StartError):
    """A later start may work with nothing changed: the network or a GPU is not ready."""

    exit_status = 3  # gunicorn starts no other worker on this one either.


class SessionsError(Exception):
    """A request failed. `code` is stable; `details` are further fields of the error reply."""

    code = "internal"

    def __init__(self, message: str, **details: object) -> None:
        super().__init__(message)
        self.details = details

    def as_json(self) -> dict[str, object]:
        return {"error": self.code, "message": str(self), **self.details}


class InvalidRequest(SessionsError):
    code = "invalid_request"


class Unsupported(SessionsError):
    code = "unsupported"


class ContextExceeded(SessionsError):
    code = "context_exceeded"

    def __init__(self, needed: int, context: int, advice: str, *, exact: bool = True) -> None:
        count = needed if exact else f"at least {needed}"
        super().__init__(
            f"The prompt has {count} tokens and the context holds {context}, "
            f"the reply included. {advice}",
            prompt_tokens=needed,
            context_length=context,
        )


class Unauthorized(SessionsError):
    code = "unauthorized"


class Forbidden(SessionsError):
    code = "forbidden"


class NotFound(SessionsError):
    code = "not_found"


class UnknownConversation(NotFound):
    def __init__(self, uuid: str | int) -> None:
        super().__init__("not found", uuid=uuid)  # Existing bots compare this message.


class MethodNotAllowed(SessionsError):
    code = "method_not_allowed"


class Conflict(SessionsError):
    code = "conflict"


class TooLarge(SessionsError):
    code = "too_large"


class KeyReused(SessionsError):
    code = "key_reused"


class Busy(SessionsError):
    """The service cannot take this now. The same request may work later."""

    code = "busy"


class ConversationBusy(Busy):
    """Too many requests wait for one conversation."""


class UpstreamFailed(SessionsError):
    code = "upstream_failed"


class DiskFull(SessionsError):
    code = "disk_full"
