"""Reading a request's JSON body. Bottle's own reader refuses chunked bodies and `curl -d`."""

import json
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

from bottle import request
from gunicorn.http.errors import ParseException

from sessions.config.settings import Settings
from sessions.errors import InvalidRequest, TooLarge
from sessions.validation import whole_characters

_PART = 1024  # As much as gunicorn reads at a time.
_BODY_SECONDS = 60


def has_body(environ: dict[str, Any]) -> bool:
    return environ.get("CONTENT_LENGTH", "0") != "0" or "HTTP_TRANSFER_ENCODING" in environ


def body_parts(environ: dict[str, Any], seconds: float) -> Iterator[bytes]:
    """Raises TimeoutError after `seconds`, which a trickle outlasts only by one small part."""
    deadline = time.monotonic() + seconds
    while part := environ["wsgi.input"].read(_PART):
        yield part
        if time.monotonic() > deadline:
            raise TimeoutError


def read_json(limits: Settings) -> dict[str, Any]:
    limit, announced = limits.max_body_bytes, request.content_length
    too_large = TooLarge(f"The body is over the limit of {limit} bytes. Send less at once.")
    cut_short = InvalidRequest("The body did not arrive whole. Send the request again.")
    if announced > limit:
        raise too_large
    try:
        raw = b"".join(islice(body_parts(request.environ, _BODY_SECONDS), limit // _PART + 1))
    except (OSError, ParseException):
        raise cut_short from None
    if len(raw) > limit:
        raise too_large
    if len(raw) < announced:
        raise cut_short
    return parse_json(raw, limits.max_nesting)


def parse_json(raw: bytes, max_nesting: int) -> dict[str, Any]:
    too_deep = InvalidRequest(f"The body is nested deeper than the limit of {max_nesting} levels.")
    try:
        # Also takes UTF-16, as Windows PowerShell saves it, and line breaks inside strings.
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
