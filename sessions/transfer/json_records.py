"""Splitting an import file, which is JSON or JSON Lines, into its records."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from sessions.errors import StartError

_DECODER = json.JSONDecoder(strict=False)  # Allows raw control characters in strings.
_NON_SPACE = re.compile(r"\S")
_UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")  # As `surrogateescape` represents it.
# A line that starts a list of objects, or ends in a bracket, brace or comma that needs more.
_OPENS_DOCUMENT = re.compile(r"\s*\[\s*{.*|.*[\[{,]\s*", re.S)


class NotJson(StartError):
    """The file does not even start as JSON, as an archive or a web page does not."""


def read_records(file: BinaryIO) -> Iterator[tuple[str, Any]]:
    """Each record's JSON, with its location for error messages."""
    for line, value in _json_values(file):
        if isinstance(value, list) and not _is_message_list(value):
            for number, record in enumerate(value, 1):
                yield f"Line {line}, record {number}", record
        else:
            yield f"Line {line}", value


def in_lower_case(value: object) -> dict[str, Any]:
    """An object's fields as `Fields` reads them: in any letter case, and without the nulls."""
    if not isinstance(value, dict):
        return {}
    return {
        key.lower(): each
        for key, each in value.items()
        if each is not None and (key == key.lower() or key.lower() not in value)
    }


def _is_message_list(items: list[Any]) -> bool:
    """Tell a bare list of messages, which is one conversation, from a list of conversations."""
    if not items or not isinstance(items[0], dict):
        return False
    return any(key.lower() in ("role", "from") for key in items[0])


def _json_values(file: BinaryIO) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its line. JSON Lines is read line by line, other JSON whole."""
    lines = io.TextIOWrapper(file, "utf-8", errors="surrogateescape")
    is_first = True
    for number, line in enumerate(lines, 1):
        text = line.lstrip("\ufeff")  # Files joined with `cat` have a byte order mark each.
        if not text.strip():
            continue
        if is_first and not text.lstrip().startswith(("{", "[")):
            raise NotJson(f"Line {number} does not start with {{ or [")
        try:
            values = _decode(text, number)
        except StartError:
            # Only the first line can open a multi-line document. A later one was cut short.
            if not (is_first and _OPENS_DOCUMENT.fullmatch(text)):
                raise
            values = _decode(text + lines.read(), number)
        yield from values
        is_first = False


def _decode(text: str, first_line: int) -> list[tuple[int, Any]]:
    """The JSON values in `text`, each with its line. There can be several, as `jq .` prints."""
    if undecodable := _UNDECODABLE_BYTE.search(text):
        line = first_line + text.count("\n", 0, undecodable.start())
        raise StartError(f"Line {line} is not UTF-8 text. Save the file as UTF-8.")
    values = []
    line = first_line
    end = 0
    while found := _NON_SPACE.search(text, end):
        start = found.start()
        line += text.count("\n", end, start)
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # Text that ends too early is reported on its last line, not on the one after.
            line = first_line + text.count("\n", 0, min(error.pos, len(text.rstrip()) - 1))
            raise StartError(f"Line {line} is not valid JSON: {error.msg}.") from None
        except (RecursionError, ValueError):
            raise StartError(f"Line {line} is nested too deep, or has too long a number.") from None
        values.append((line, value))
        line += text.count("\n", start, end)
    return values
