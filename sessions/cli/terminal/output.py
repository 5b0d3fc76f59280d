"""Printing for the terminal commands. Messages are untrusted, so control codes are escaped."""

import json
import re
import shutil
import sys
import unicodedata
from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, TextIO

import click

if TYPE_CHECKING:
    from sessions.client import Message, Summary

# C0 except tab and line feed; DEL; C1; line separators; bidi embeddings, overrides and isolates.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MAX_UUID_WIDTH = 36  # That of a UUID4. A longer uuid is not cut, and shifts only its own row.


def escape_controls(text: str) -> str:
    """Replace control characters with Python's escapes, such as `\\x1b`."""
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return escape_controls(text).replace("\n", r"\n").replace("\t", r"\t")


def write(text: str = "", end: str = "\n", file: TextIO | None = None) -> None:
    file = file or sys.stdout
    file.write(_printable(text, file) + end)
    file.flush()


def write_dimmed(text: str) -> None:
    """Write to standard error. Each call resets the style, so Ctrl-C cannot leave it dimmed."""
    click.secho(_printable(text, sys.stderr), dim=True, nl=False, err=True)


def note(text: str) -> None:
    """Write to standard error, so that the text stays out of a pipe."""
    write(text, file=sys.stderr)


def write_error(error: Exception) -> None:
    note(f"Error: {one_line(str(error))}")


def write_json(value: object, indent: int | None = None) -> None:
    write(json.dumps(value, indent=indent))  # ASCII: JSON escapes each control character itself.


def write_messages(messages: Iterable["Message"], *, with_details: bool = False) -> None:
    """Print a transcript. The details are each message's id, its pin and its provenance."""
    for message in messages:
        speaker = f"{message.role} ({message.name})" if message.name else message.role
        if with_details:
            pin = ", pinned" if message.pinned else ""
            speaker = f"[{message.id}{pin}] {speaker}"
        functions = (call["function"] for call in message.raw.get("tool_calls", ()))
        lines = [f"[picture, {each['width']} x {each['height']}]" for each in message.images]
        lines += [message.content, *(f"[calls {f['name']} {f['arguments']}]" for f in functions)]
        text = _indented("\n".join(lines))
        if text or message.role != "system":
            write(f"{one_line(speaker)}: {text}")
        if with_details and message.provenance:
            write(f"# {one_line(_provenance_line(message.provenance))}")


def write_summary(text: str) -> None:
    write(f"summary: {_indented(text)}")


def write_table(found: list["Summary"]) -> None:
    uuids = [one_line(each.uuid) for each in found]
    width = min(max(map(_display_width, ["UUID", *uuids])), _MAX_UUID_WIDTH)
    write(f"{'UUID':{width}}  {'LAST USED':16}  MESSAGES  TEXT")
    for uuid, each in zip(uuids, found, strict=True):
        used = datetime.fromisoformat(each.updated).astimezone()
        padding = " " * (width - _display_width(uuid))
        row = f"{uuid}{padding}  {used:%Y-%m-%d %H:%M}  {each.message_count:8}"
        text = escape_controls(" ".join(each.excerpt.split()))
        # A search excerpt is never truncated, because the match may be at its end.
        if sys.stdout.isatty() and each.message_id is None:
            text = _truncate(text, shutil.get_terminal_size().columns - _display_width(row) - 2)
        write(f"{row}  {text}".rstrip())


def write_models(offered: list[dict[str, Any]]) -> None:
    header = ["NAME", "KIND", "SIZE", "QUANT", "CONTEXT", "MEMORY", "RUNS ON", "STATUS"]
    write_columns(header, map(_model_row, offered))


def write_columns(header: list[str], entries: Iterable[list[str]]) -> None:
    rows = [header, *([*map(one_line, entry)] for entry in entries)]
    widths = [max(map(_display_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (c + " " * (w - _display_width(c)) for c, w in zip(row, widths, strict=True))
        write("  ".join(cells).rstrip())


def _model_row(model: dict[str, Any]) -> list[str]:
    status = model["status"]["value"]
    if "percent" in model["status"]:
        status += f" {model['status']['percent']}%"
    if error := model["status"].get("error"):
        status = f"failed: {error}"
    if "parent" in model:
        kind = "bot on" if model["type"] == "bot" else "adapter of"
        return [model["id"], f"{kind} {model['parent']}", *[""] * 5, status]
    context, memory = model.get("context_length"), model.get("memory", {})
    return [
        model["id"],
        model["type"] + (", the default" if model["default"] else ""),
        _size(model.get("size")),
        model.get("quantization") or "",
        f"{context:,}" if context else "",
        _size(sum(memory.values())),
        model.get("runs_on", ""),
        status,
    ]


def _size(size: int | None) -> str:
    if not size:
        return ""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _indented(text: str) -> str:
    """Indent continuation lines, so that none can fake a speaker or a reply's provenance."""
    return text.replace("\r\n", "\n").strip(" \n").replace("\n", "\n  ")


def _provenance_line(provenance: dict[str, Any]) -> str:
    """NAME=VALUE pairs with JSON values, leaving out an adapter or ids that the reply lacks."""
    values = {"model": provenance["model"]}
    if provenance["adapter"]:
        values["adapter"] = provenance["adapter"]
    values |= {**provenance["params"], "seed": provenance["seed"]}
    ids = ("window_start", "recalled", "recalled_elsewhere", "sources")
    values |= {name: provenance[name] for name in ids if provenance.get(name)}
    return " ".join(
        f"{name}={json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"
        for name, value in values.items()
    )


def _printable(text: str, file: TextIO) -> str:
    encoding = file.encoding or "utf-8"
    return escape_controls(text).encode(encoding, "backslashreplace").decode(encoding)


def _display_width(text: str) -> int:
    """The number of terminal columns that `text` takes."""
    spacing = (each for each in text if not unicodedata.combining(each))
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in spacing)


def _truncate(text: str, room: int) -> str:
    if _display_width(text) <= room:
        return text
    while text and _display_width(text) >= room:
        text = text[:-1]
    return f"{text}…" if text else ""
