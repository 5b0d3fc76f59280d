"""Splitting an import file, which is JSON or JSON Lines, into its records, one at a time."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, Any

import json_stream
from json_stream.base import StreamingJSONList

from sessions.params.validation import whole_characters
from sessions.transfer.omissions import Omissions
from sessions.transfer.sources import Source, reading_errors

MESSAGES_KEYS = ("messages", "conversations", "conversation")
ROLE_KEYS = ("role", "from")

_CHUNK = 2**18  # In characters.
_DECODER = json.JSONDecoder(strict=False)  # Allows raw control characters in strings.
_NON_SPACE = re.compile(r"[^\s\ufeff]")  # Files joined with `cat` have a byte order mark each.
_UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")  # As `surrogateescape` represents it.
# A line that ends in a bracket, brace or comma that needs more, or after an object in a list.
_OPENS_DOCUMENT = re.compile(r"\s*(\[.*}|[\[{](.*[\[{,])?)\s*", re.S)

Records = Iterator[tuple[str, Any]]
"""Each record's JSON, after its location for error messages."""


class _Unreadable(Exception):
    """The message follows a location."""


def read_records(source: Source, omissions: Omissions) -> Records:
    """A bad line of JSON Lines costs only itself. In other JSON, it ends the reading."""
    text = io.TextIOWrapper(source.file, "utf-8-sig", errors="surrogateescape")
    has_records = False
    with reading_errors(source.prefix):
        for number, line in enumerate(iter(partial(text.readline, _CHUNK), ""), 1):
            if len(line) == _CHUNK and not line.endswith("\n"):
                if line.lstrip("\ufeff \t").startswith("["):  # Perhaps all of the file.
                    break
                line += text.readline()
            location = f"{source.prefix}Line {number}"
            try:
                values = _decode(line)
            except _Unreadable as error:
                # Only the first record can open a multi-line document. A later one was cut short.
                if not has_records and _OPENS_DOCUMENT.fullmatch(line):
                    break
                omissions.invalid(f"{location} {error}")
                continue
            for value in values:
                has_records = True
                if isinstance(value, list):
                    items = ((f"{location}, record {n}", v) for n, v in enumerate(value, 1))
                    yield from _gathered(items, location)
                else:
                    yield location, value
        else:
            return
        yield from _streamed(_chunks(line.lstrip("\ufeff"), text), source.prefix, omissions)


def in_lower_case(value: object) -> dict[str, Any]:
    """An object's fields as `Fields` reads them: in any letter case, and without the nulls."""
    if not isinstance(value, dict):
        return {}
    return {
        key.lower(): each
        for key, each in value.items()
        if each is not None and (key == key.lower() or key.lower() not in value)
    }


def _decode(line: str) -> list[Any]:
    """The line's JSON values. It has several where a file without a last line break was joined."""
    line = _checked(line)
    values = []
    end = 0
    while found := _NON_SPACE.search(line, end):
        try:
            value, end = _DECODER.raw_decode(line, found.start())
        except json.JSONDecodeError as error:
            raise _Unreadable(f"is not valid JSON: {error.msg.removesuffix(' at')}.") from None
        except (RecursionError, ValueError):
            raise _Unreadable("is nested too deep, or has too long a number.") from None
        values.append(value)
    return values


def _checked(text: str) -> str:
    if _UNDECODABLE_BYTE.search(text):
        raise _Unreadable("is not UTF-8 text. Save the file as UTF-8.")
    return whole_characters(text)


def _chunks(start: str, text: IO[str]) -> Iterator[str]:
    chunk = start
    while chunk:
        while "\\" in chunk[-6:] and (more := text.read(1000)):  # Keep a surrogate pair together.
            chunk += more
        yield _checked(chunk)
        chunk = text.read(_CHUNK)


def _streamed(chunks: Iterator[str], prefix: str, omissions: Omissions) -> Records:
    """The rest of the file: a list, or several values as `jq .` prints them."""
    failures: list[BaseException] = []
    number = 1

    def until_failure() -> Iterator[str]:
        try:
            yield from chunks
        except BaseException as failure:  # The tokenizer would turn it into text.
            failures.append(failure)

    def numbered(values: Iterable[Any]) -> Records:
        nonlocal number
        for value in values:
            yield f"{prefix}Record {number}", json_stream.to_standard_types(value)
            number += 1

    try:
        try:
            for value in json_stream.load_many(until_failure()):
                if isinstance(value, StreamingJSONList):
                    yield from _gathered(numbered(value), f"{prefix}Record {number}")
                else:
                    yield from numbered([value])
        finally:
            if failures:
                raise failures[0]
    except _Unreadable as error:
        omissions.broken_off(f"{prefix}The file {error}")
    except ValueError as error:
        omissions.broken_off(f"{prefix}Record {number} is not valid JSON: {error}.")


def _gathered(items: Records, location: str) -> Records:
    """A list's records. Its bare messages make up one conversation, at `location`."""
    messages = []
    for item_location, item in items:
        keys = in_lower_case(item).keys()
        if keys & ROLE_KEYS and not keys & MESSAGES_KEYS:
            messages.append(item)
        else:
            yield item_location, item
    if messages:
        yield location, {"messages": messages}
