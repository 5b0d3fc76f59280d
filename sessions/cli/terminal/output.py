"""All that the commands print. Others wrote that text, so none of it may steer the terminal."""

import json
import re
import shutil
import sys
import unicodedata
from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from sessions.client import Message, Summary

# C0 but for tab and line feed, DEL, C1, line separators, and bidi embeddings, overrides, isolates.
_STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_WIDEST_COLUMN = 36  # That of a UUID4. A longer uuid is printed whole and shifts only its own row.


def visible(text: str) -> str:
    """Control characters as Python writes them, such as `\\x1b`."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return visible(text).replace("\n", r"\n").replace("\t", r"\t")


def write(text: str = "", end: str = "\n", file: TextIO | None = None) -> None:
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    file.write(visible(text).encode(encoding, "backslashreplace").decode(encoding) + end)
    file.flush()


def note(text: str) -> None:
    """For the person, and not for the next program in a pipe."""
    write(text, file=sys.stderr)


def complain(error: Exception) -> None:
    note(f"Error: {one_line(str(error))}")


def write_json(value: object) -> None:
    write(json.dumps(value))  # ASCII, so every control character is an escape and none is lost.


def write_messages(messages: Iterable["Message"]) -> None:
    """Further lines are indented, so that a message cannot pose as another speaker's."""
    for message in messages:
        speaker = f"{message.role} ({message.name})" if message.name else message.role
        functions = (call["function"] for call in message.raw.get("tool_calls", ()))
        lines = [message.content, *(f"[calls {f['name']} {f['arguments']}]" for f in functions)]
        text = "\n".join(lines).replace("\r\n", "\n").strip(" \n").replace("\n", "\n  ")
        if text or message.role != "system":
            write(f"{one_line(speaker)}: {text}")


def write_table(found: list["Summary"]) -> None:
    uuids = [one_line(each.uuid) for each in found]
    width = min(max(map(_cells, ["UUID", *uuids])), _WIDEST_COLUMN)
    write(f"{'UUID':{width}}  {'LAST USED':16}  MESSAGES  TEXT")
    for uuid, each in zip(uuids, found, strict=True):
        used = datetime.fromisoformat(each.updated).astimezone()
        row = f"{uuid}{' ' * (width - _cells(uuid))}  {used:%Y-%m-%d %H:%M}  {each.message_count:8}"
        text = visible(" ".join(each.excerpt.split()))
        # A match may be anywhere in its excerpt, so that stays whole.
        if sys.stdout.isatty() and each.message_id is None:
            text = _cut(text, shutil.get_terminal_size().columns - _cells(row) - 2)
        write(f"{row}  {text}".rstrip())


def _cells(text: str) -> int:
    spacing = (each for each in text if not unicodedata.combining(each))
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in spacing)


def _cut(text: str, room: int) -> str:
    if _cells(text) <= room:
        return text
    while text and _cells(text) >= room:
        text = text[:-1]
    return text and f"{text}…"
