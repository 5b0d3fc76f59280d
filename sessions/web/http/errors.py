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
    errors.UpstreamFailed: 502,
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


def nests_errors(path: str) -> bool:
    """Whether `error` is an object, as with llama-server and OpenAI."""
    return path in _LLAMA_PATHS or path.startswith("/v1/")


def describe_error(error: errors.SessionsError, path: str) -> dict[str, object]:
    """By path, as a guard may refuse a request before it has a route."""
    if not nests_errors(path):
        return error.as_json()
    status, is_long = status_of(error), isinstance(error, errors.ContextExceeded)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    nested: dict[str, object] = {"message": str(error), "type": kind, "code": status}
    if path not in _LLAMA_PATHS:
        nested["code"] = "context_length_exceeded" if is_long else error.code
        nested["param"] = error.details.get("field")
    elif is_long:
        nested["type"] = "exceed_context_size_error"
        nested["n_prompt_tokens"] = error.details["prompt_tokens"]
        nested["n_ctx"] = error.details["context_length"]
    return {"error": nested}
