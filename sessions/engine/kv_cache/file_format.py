"""The format of a KV cache file.

After the header come the cache key in UTF-32, a table of the checkpoints, the back end's KV cache,
and then each checkpoint.
"""

import mmap
import struct
import zlib
from collections.abc import Iterable
from functools import partial
from io import BufferedReader
from pathlib import Path

from sessions.engine.kv_cache.key import CacheKey
from sessions.engine.kv_cache.prefix_index import Snapshot

READ_ERRORS = (OSError, ValueError, struct.error)
"""What reading a missing, damaged or foreign file raises."""

_MAGIC = b"sessions-state-3"
_HEADER = struct.Struct("<16sQQI")  # The magic, the key's size, the data's size, a CRC of both.
_COUNT = struct.Struct("<B")
_ROW = struct.Struct("<QQ")  # A checkpoint's position and size.
_NAMESPACE_LENGTH = 32
_BLOCK_BYTES = 2**18  # Small enough to stay in the CPU's cache between reading and checksumming.


def file_size(key: CacheKey, snapshot: Snapshot) -> int:
    return _HEADER.size + len(_encode(key)) + len(_table(snapshot)) + snapshot.size


def write(path: Path, key: CacheKey, snapshot: Snapshot) -> None:
    """There is no fsync: the checksum reveals a file that a power cut left incomplete."""
    encoded_key = _encode(key)
    data_bytes = len(_table(snapshot)) + snapshot.size
    parts = _parts(key, snapshot)
    header = _HEADER.pack(_MAGIC, len(encoded_key), data_bytes, _checksum(parts))
    path.touch(mode=0o600)
    with path.open("wb") as file:
        file.writelines([header, *parts])


def read_key(path: Path) -> tuple[CacheKey, list[int]]:
    """The file's key, and the positions of its checkpoints."""
    with path.open("rb") as file:
        magic, key_bytes, data_bytes, _ = _HEADER.unpack(file.read(_HEADER.size))
        if magic != _MAGIC or path.stat().st_size != _HEADER.size + key_bytes + data_bytes:
            raise ValueError("not a KV cache file")
        text = file.read(key_bytes).decode("utf-32-le", "surrogatepass")
        positions = list(_read_table(file))
    return CacheKey(text[:_NAMESPACE_LENGTH], text[_NAMESPACE_LENGTH:]), positions


def read_data(path: Path, key: CacheKey, size: int) -> Snapshot:
    """The data of a file that should have this `key` and `size`. Verifies the checksum.

    The KV cache is a view of the mapped file, which spares a copy.
    """
    encoded_key = _encode(key)
    with path.open("rb") as file:
        *_, checksum = _HEADER.unpack(file.read(_HEADER.size))
        # Read before mapping: a disk error is an exception here, but SIGBUS in a mapping.
        blocks = iter(partial(file.read, _BLOCK_BYTES), b"")
        if _checksum(blocks) != checksum or file.tell() != size:
            raise ValueError("the file has changed")
        file.seek(_HEADER.size)
        if file.read(len(encoded_key)) != encoded_key:
            raise ValueError("the file is for another prompt")
        sizes = _read_table(file)
        start = file.tell()
        end = size - sum(sizes.values())
        if end < start:
            raise ValueError("the table of checkpoints is damaged")
        file.seek(end)
        checkpoints = {position: memoryview(file.read(each)) for position, each in sizes.items()}
        mapping = mmap.mmap(
            file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ
        )
    return Snapshot(memoryview(mapping)[start:end], checkpoints)


def _read_table(file: BufferedReader) -> dict[int, int]:
    """The size of each checkpoint, by position."""
    [count] = _COUNT.unpack(file.read(_COUNT.size))
    return dict(_ROW.iter_unpack(file.read(count * _ROW.size)))


def _parts(key: CacheKey, snapshot: Snapshot) -> list[bytes | memoryview]:
    """All that follows the header."""
    return [_encode(key), _table(snapshot), snapshot.state, *snapshot.checkpoints.values()]


def _table(snapshot: Snapshot) -> bytes:
    rows = [_ROW.pack(position, state.nbytes) for position, state in snapshot.checkpoints.items()]
    return _COUNT.pack(len(rows)) + b"".join(rows)


def _encode(key: CacheKey) -> bytes:
    return (key.namespace + key.packed).encode("utf-32-le", "surrogatepass")


def _checksum(parts: Iterable[bytes | memoryview]) -> int:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum
