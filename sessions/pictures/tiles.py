"""Pictures among a prompt's tokens.

A model takes a picture as one or more tiles, each of which fills some cells of the KV cache. Among
the tokens, a cell is an id beyond any vocabulary. These ids spell a hash of the picture, so cache
keys need nothing else to tell pictures apart. A tile is computed whole or not at all.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from hashlib import shake_128
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from sessions.pictures.picture import Picture

_HASH_BITS = 18
FIRST_CELL = 2 << _HASH_BITS  # A tile's first cell has an id from here on,
LATER_CELL = 3 << _HASH_BITS  # and its other cells from here on. All fit a character.


class Tile(NamedTuple):
    picture: Picture
    number: int
    length: int

    @property
    def cells(self) -> Sequence[int]:
        return _cells(self.picture.id, self.number, self.length)


Tiles = Mapping[int, Tile]
"""A prompt's tiles, by the positions of their first cells."""
NO_TILES: Tiles = MappingProxyType({})


def is_text(token: int) -> bool:
    return token < FIRST_CELL


def text_tokens(tokens: Iterable[int]) -> list[int]:
    return [token for token in tokens if token < FIRST_CELL]


def tile_boundary(tokens: Sequence[int], position: int) -> int:
    """`position`, or the start of the tile that it would cut."""
    while 0 < position < len(tokens) and tokens[position] >= LATER_CELL:
        position -= 1
    return position


def end_of_text(tiles: Tiles, start: int, end: int) -> int:
    """Where a chunk of text from `start` to at most `end` has to stop."""
    return min((position for position in tiles if start < position < end), default=end)


@lru_cache(maxsize=1024)
def _cells(picture_id: str, number: int, length: int) -> Sequence[int]:
    words = shake_128(f"{picture_id} {number} {length}".encode()).digest(4 * length)
    first, *later = (np.frombuffer(words, "<u4") >> 32 - _HASH_BITS).tolist()
    return (FIRST_CELL + first, *(LATER_CELL + each for each in later))
