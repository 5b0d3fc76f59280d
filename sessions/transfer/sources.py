"""The files to import: those that are named, and those in a folder or a ZIP archive."""

import io
import os
import re
import sys
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile, ZipFile

from sessions.errors import StartError
from sessions.transfer.left_out import LeftOut
from sessions.transfer.omissions import Omissions

# A large export is split. The privacy portal's archive has the export's archive inside.
_CHATGPT_FILE = re.compile(r"conversations(-\d+)?\.json|conversations_.*\.zip", re.I)
CHATGPT_GROUPS = "group_chats"


class Source(NamedTuple):
    file: IO[bytes]
    title: str
    """The file's name without its suffix."""
    prefix: str
    """What starts a location in this file. It is empty if the command reads no other file."""


def sources(paths: Sequence[Path], omissions: Omissions) -> Iterator[Source]:
    """Each file, which stays open until the next is asked for. `-` is standard input."""
    for path in paths:
        prefix = f"{path}: " if len(paths) > 1 else ""
        if path == Path("-"):
            yield from _unpacked(sys.stdin.buffer, "", prefix, omissions)
        elif path.is_dir():
            names = [str(each.relative_to(path)) for each in path.rglob("*") if each.is_file()]
            for name in _chat_files(names, prefix, omissions):
                with (path / name).open("rb") as file:
                    yield from _unpacked(file, name, f"{path / name}: ", omissions)
        else:
            with path.open("rb") as file:
                yield from _unpacked(file, path.name, prefix, omissions)


@contextmanager
def reading_errors(prefix: str) -> Iterator[None]:
    """Name what goes wrong in opening an archive, or later in reading a file from it."""
    try:
        yield
    except (BadZipFile, EOFError, zlib.error) as error:
        raise StartError(f"{prefix}The ZIP archive is damaged or incomplete: {error}") from None


def _unpacked(stream: Any, name: str, prefix: str, omissions: Omissions) -> Iterator[Source]:
    file = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
    with reading_errors(prefix):
        if not file.peek(3).startswith((b"PK\3", b"PK\5")):
            yield Source(file, os.fsencode(PurePath(name).stem).decode(errors="replace"), prefix)
            return
        if not file.seekable():
            raise StartError("A ZIP archive cannot be read from a pipe. Give its path.")
        archive = ZipFile(file)
        names = [each.filename for each in archive.infolist() if not each.is_dir()]
        for inner in _chat_files(names, prefix, omissions):
            try:
                member = archive.open(inner)
            except RuntimeError as error:  # A password, or an unknown compression.
                raise StartError(f"{prefix}{inner}: Unpack the archive first: {error}") from None
            with member:
                yield from _unpacked(member, inner, f"{prefix}{inner}: ", omissions)


def _chat_files(names: Collection[str], prefix: str, omissions: Omissions) -> list[str]:
    """The JSON files. ChatGPT's export also has some that hold no chats, such as `user.json`."""
    visible = {name: base for name in names if not (base := PurePath(name).name).startswith(".")}
    if chosen := [name for name, base in visible.items() if _CHATGPT_FILE.fullmatch(base)]:
        chosen += [name for name, base in visible.items() if base == f"{CHATGPT_GROUPS}.json"]
    else:
        chosen = [name for name in visible if name.lower().endswith((".json", ".jsonl"))]
    if not chosen:
        raise StartError(f"{prefix}The folder or archive has no .json or .jsonl file.")
    omissions.leave_out(LeftOut.OTHER_FILES, len(visible) - len(chosen))
    return sorted(chosen)
