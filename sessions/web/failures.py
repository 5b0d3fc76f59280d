"""An error's HTTP status, and its shape in the dialect that a path belongs to."""

from sessions import errors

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
    errors.Busy: 503,
    errors.DiskFull: 507,
    errors.SessionsError: 500,
}
_LLAMA_PATHS = ("/completion", "/tokenize", "/detokenize", "/props")
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "unavailable_error",
}


def status_of(error: errors.SessionsError) -> int:
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


def describe_error(error: errors.SessionsError, path: str) -> dict[str, object]:
    """By path, as a guard may refuse a request before it has a route."""
    status = status_of(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    shared = {"message": str(error), "type": kind}
    if path in _LLAMA_PATHS:
        return {"error": shared | {"code": status}}
    if path.startswith("/v1/"):
        is_long = isinstance(error, errors.ContextExceeded)
        code = "context_length_exceeded" if is_long else error.code
        return {"error": shared | {"code": code, "param": error.details.get("field")}}
    return error.as_json()
