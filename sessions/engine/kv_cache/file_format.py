"""The format of a KV cache file: a header, the cache key in UTF-32, then the back end's data."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np

from sessions.engine.kv_cache.key import CacheKey

READ_ERRORS = (OSError, ValueError, struct.error)
"""What reading a missing, damaged or foreign file raises."""

_MAGIC = b"sessions-state-1"
_HEADER = struct.Struct("<16sQQI")  # The magic, the key's size, the data's size, a CRC of both.
_NAMESPACE_LENGTH = 32


def file_size(key: CacheKey, data_bytes: int) -> int:
    return _HEADER.size + len(_encode(key)) + data_bytes


def write(path: Path, key: CacheKey, data: memoryview) -> None:
    """There is no fsync: the checksum reveals a file that a power cut left incomplete."""
    encoded_key = _encode(key)
    header = _HEADER.pack(_MAGIC, len(encoded_key), data.nbytes, _checksum(encoded_key, data))
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    with path.open("wb") as file:
        file.writelines([header, encoded_key, data])


def read_key(path: Path) -> CacheKey:
    with path.open("rb") as file:
        magic, key_bytes, data_bytes, _ = _HEADER.unpack(file.read(_HEADER.size))
        if magic != _MAGIC or path.stat().st_size != _HEADER.size + key_bytes + data_bytes:
            raise ValueError("not a KV cache file")
        text = file.read(key_bytes).decode("utf-32-le", "surrogatepass")
    return CacheKey(text[:_NAMESPACE_LENGTH], text[_NAMESPACE_LENGTH:])


def read_data(path: Path, key: CacheKey, size: int) -> memoryview:
    """The data of a file that should have this `key` and `size`. Verifies the checksum."""
    encoded_key = _encode(key)
    start = _HEADER.size + len(encoded_key)
    data = np.empty(size - start, np.uint8).data  # Unlike a bytearray, this is not zeroed first.
    done = 0
    with path.open("rb", buffering=0) as file:
        *_, checksum = _HEADER.unpack(file.read(_HEADER.size))
        while done < data.nbytes:
            count = os.preadv(file.fileno(), [data[done:]], start + done)
            if count == 0:
                raise ValueError("the file is truncated")
            done += count
    if _checksum(encoded_key, data) != checksum:
        raise ValueError("the file has changed")
    return data


def _encode(key: CacheKey) -> bytes:
    return (key.namespace + key.packed).encode("utf-32-le", "surrogatepass")


def _checksum(encoded_key: bytes, data: memoryview) -> int:
    return zlib.crc32(data, zlib.crc32(encoded_key))
