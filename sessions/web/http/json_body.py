"""Reading a request's JSON body. Bottle's own reader refuses chunked bodies and `curl -d`."""

import json
from typing import Any

import numpy as np
from bottle import request
from gunicorn.http.errors import ParseException

from sessions.config.settings import Settings
from sessions.errors import InvalidRequest, TooLarge
from sessions.params.validation import whole_characters

# The limits on the number of values grow with --max-body-bytes.
_BYTES_PER_ITEM = 16  # A string, an array or an object.
_BYTES_PER_ENTRY = 5  # An entry of an array or an object, such as a token id.
_OTHER_BYTES = bytes(set(range(256)) - set(b'",[{'))


def has_body(environ: dict[str, Any]) -> bool:
    return environ.get("CONTENT_LENGTH", "0") != "0" or "HTTP_TRANSFER_ENCODING" in environ


def read_json(limits: Settings, *, takes_pictures: bool = False) -> dict[str, Any]:
    """Read the current request's body as a JSON object, within the limits."""
    limit = limits.max_body_bytes + takes_pictures * limits.max_picture_bytes * 4 // 3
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
    return parse_json(raw, limits)


def parse_json(raw: bytes, limits: Settings) -> dict[str, Any]:
    """Parse a JSON object. An empty body counts as `{}`."""
    max_nesting = limits.max_nesting
    too_deep = InvalidRequest(f"The body is nested deeper than the limit of {max_nesting} levels.")
    try:
        text = raw.decode("utf-8-sig", errors="surrogatepass")
        _check_value_count(text, limits)
        # Not strict, so that a string may have raw line breaks.
        body = json.loads(whole_characters(text), strict=False) if text.strip() else {}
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
    return body


def _check_value_count(text: str, limits: Settings) -> None:
    """Count without parsing, because a value of 3 bytes can take 90 bytes as a Python object."""
    size = max(limits.max_body_bytes, Settings.max_body_bytes)
    max_items, max_entries = size // _BYTES_PER_ITEM, size // _BYTES_PER_ENTRY
    if len(text) <= max_items:
        return
    marks = _marks_outside_strings(text)
    commas = marks.count(b",")
    if len(marks) - commas > max_items:
        problem = f"The body has more than {max_items} strings, arrays and objects."
        raise TooLarge(f"{problem} Send less at once.")
    if commas > max_entries:
        problem = f"The body's arrays and objects have more than {max_entries} entries."
        raise TooLarge(f"{problem} Send less at once.")


def _marks_outside_strings(text: str) -> bytes:
    """The commas, opening brackets and closing quotes of JSON text."""
    unescaped = text.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _OTHER_BYTES), np.uint8)
    is_in_string = np.logical_xor.accumulate(marks == ord('"'))
    return marks[~is_in_string].tobytes()


def _deeper_than(body: dict[str, Any], limit: int) -> bool:
    level: list[Any] = [body]
    for _ in range(limit):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return False
    return True
