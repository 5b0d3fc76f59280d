"""What the client and the log are told about a request that matches no route."""

import re
from urllib.parse import quote

_LONGEST_METHOD = 16
_LONGEST_PATH = 120
_ID_SEGMENT = re.compile(r"(/(?:sessions|conversations|responses)/+)[^/]+", re.IGNORECASE)


NO_SUCH_ROUTE = (
    "There is no such route. Start with PUT /prompt or POST /chat, or give an OpenAI client a "
    "base URL that ends in /v1. GET /openapi.json lists the routes."
)


def for_log(method: str, path: str) -> str:
    """The method and the path, escaped and bounded, and without a conversation's uuid."""
    masked = _ID_SEGMENT.sub(r"\1{id}", path)
    return f"{_printable(method, _LONGEST_METHOD)} {_printable(masked, _LONGEST_PATH)}"


def _printable(text: str, limit: int) -> str:
    escaped = quote(text[: limit + 1], safe="/%{}:", errors="replace")
    return escaped if len(escaped) <= limit else f"{escaped[:limit]}..."
