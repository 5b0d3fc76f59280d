"""Runs the vision encoder for a chunk, and keeps its results for when the window moves."""

from dataclasses import replace

from cachetools import LRUCache

from sessions.backends.base import Chunk, Encoding, Vision
from sessions.pictures.picture import ReadPicture

_KEPT_BYTES = 256 * 2**20


class TileEncoder:
    def __init__(self, vision: Vision, read_picture: ReadPicture) -> None:
        self._vision, self._read_picture = vision, read_picture
        self._kept = LRUCache[object, Encoding](_KEPT_BYTES, lambda each: each.rows.nbytes)

    def encoded(self, chunk: Chunk, owner: str) -> Chunk:
        """As with KV caches, no API key can tell from the speed what another has sent."""
        if not (tile := chunk.tile):
            return chunk
        picture, key = tile.picture, (owner, tile.picture.id, tile.number)

        def read() -> bytes:
            return picture.data or self._read_picture(owner, picture.id).data or b""

        if not (encoding := self._kept.get(key)):
            encoding = self._vision.encode(tile, read)
            if encoding.rows.nbytes <= _KEPT_BYTES:
                self._kept[key] = encoding
        return replace(chunk, encoding=encoding)
