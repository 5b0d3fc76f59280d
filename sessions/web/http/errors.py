"""Turning an exception into the error and the HTTP status that a client gets."""

import logging
import traceback

from sessions import errors

log = logging.getLogger(__name__)

_STATUSES = {
    errors.InvalidRequest: 400,
    errors.Unsupported: 400,
    errors.ContextExceeded: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.MethodNotAllowed: 405,
    errors.Conflict: 409,
    errors.TooLarge: 413,
    errors.KeyReused: 422,
    errors.ConversationBusy: 429,
    errors.UpstreamFailed: 502,
    errors.Busy: 503,
    errors.DiskFull: 507,
    errors.SessionsError: 500,
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "unavailable_error",
}


def status_of(error: errors.SessionsError) -> int:
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


def typed_error(error: errors.SessionsError) -> dict[str, object]:
    """The fields that OpenAI's errors and llama-server's have in common."""
    status = status_of(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"message": str(error), "type": kind, "code": status}


def public_error(error: Exception) -> errors.SessionsError:
    """The error that the client gets. An unexpected exception is logged instead of shown."""
    if isinstance(error, errors.SessionsError):
        return error
    if isinstance(error, errors.ClientDisconnected):  # It may have closed only its sending side.
        return errors.InvalidRequest("The client closed its connection, so nothing was stored.")
    # Leave out the exception's own text, which may quote a user's message.
    place = "".join(traceback.format_tb(error.__traceback__))
    log.error("A request failed with %s:\n%s", type(error).__name__, place.rstrip())
    return errors.SessionsError("The service failed on this request. Its log has the cause.")
