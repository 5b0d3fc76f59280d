"""Reading a request's JSON body. Bottle's own reader refuses chunked bodies and `curl -d`."""

import json
from typing import Any

from bottle import request
from gunicorn.http.errors import ParseException

from sessions.config.settings import Settings
from sessions.errors import InvalidRequest, TooLarge
from sessions.validation import whole_characters


def has_body(environ: dict[str, Any]) -> bool:
    return environ.get("CONTENT_LENGTH", "0") != "0" or "HTTP_TRANSFER_ENCODING" in environ


def read_json(limits: Settings) -> dict[str, Any]:
    """Read the current request's body as a JSON object, within the size and nesting limits."""
    limit = limits.max_body_bytes
    content_length = request.content_length
    too_large = TooLarge(f"The body is over the limit of {limit} bytes. Send less at once.")
    incomplete = InvalidRequest("The body did not arrive whole. Send the request again.")
    if content_length > limit:
        raise too_large
    try:
        raw = request.environ["wsgi.input"].read(limit + 1)  # The socket has the deadline.
    except (OSError, ParseException):
        raise incomplete from None
    if len(raw) > limit:
        raise too_large
    if len(raw) < content_length:
        raise incomplete
    return parse_json(raw, limits.max_nesting)


def parse_json(raw: bytes, max_nesting: int) -> dict[str, Any]:
    """Parse a JSON object. An empty body counts as `{}`."""
    too_deep = InvalidRequest(f"The body is nested deeper than the limit of {max_nesting} levels.")
    try:
        # Also accept UTF-16, which Windows PowerShell writes, and raw line breaks inside strings.
        text = raw.decode(json.detect_encoding(raw), errors="surrogatepass")
        body = json.loads(text, strict=False) if text.strip() else {}
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"The body is not UTF-8 (see byte {error.start}).") from None
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    except ValueError:
        raise InvalidRequest("The body has a number with too many digits.") from None
    if not isinstance(body, dict):
        raise InvalidRequest('The body should be a JSON object, such as {"query": "Hi"}.')
    if _deeper_than(body, max_nesting):
        raise too_deep
    return dict(whole_characters(body, text))


def _deeper_than(body: dict[str, Any], limit: int) -> bool:
    level: list[Any] = [body]
    for _ in range(limit):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return False
    return True
