"""Encoding JSON in pieces, so that a huge reply takes little memory and lets other threads run."""

import json
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_PLACEHOLDER = secrets.token_hex(16)  # It is never sent, so no client can put it into a reply.
_ITEMS_PER_PIECE = 16
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class LazyList(Generic[T]):
    """A JSON array whose entries are built only as they are written."""

    items: Sequence[T]
    convert: Callable[[T], object]

    def __len__(self) -> int:
        return len(self.items)


def json_pieces(
    value: object, *, before: str = "", after: str = "", ensure_ascii: bool = False
) -> Iterator[bytes]:
    """The JSON of `value` between two texts. It is one piece, unless it holds a `LazyList`."""
    lazy_lists: list[LazyList[Any]] = []

    def postpone(unknown: object) -> str:
        if not isinstance(unknown, LazyList):
            raise TypeError(f"{type(unknown).__name__} is not JSON")
        lazy_lists.append(unknown)
        return _PLACEHOLDER

    dumps = json.JSONEncoder(ensure_ascii=ensure_ascii, default=postpone).encode
    first, *rests = f"{before}{dumps(value)}{after}".split(f'"{_PLACEHOLDER}"')
    yield first.encode(errors="replace")
    for lazy, rest in zip(lazy_lists, rests, strict=True):
        yield b"["
        for start in range(0, len(lazy), _ITEMS_PER_PIECE):
            if start:
                yield b", "
            entries = [*map(lazy.convert, lazy.items[start : start + _ITEMS_PER_PIECE])]
            yield dumps(entries)[1:-1].encode(errors="replace")
        yield f"]{rest}".encode(errors="replace")


def in_chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join pieces until they reach `_CHUNK_BYTES`, so that a small reply takes one write."""
    chunk: list[bytes] = []
    size = 0
    for piece in pieces:
        chunk.append(piece)
        size += len(piece)
        if size >= _CHUNK_BYTES:
            yield b"".join(chunk)
            chunk, size = [], 0
    if chunk:
        yield b"".join(chunk)
