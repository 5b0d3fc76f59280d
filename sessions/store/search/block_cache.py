"""The recall index's blocks in memory, as reading them would take most of a query's time."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Generic, TypeVar

Blobs = TypeVar("Blobs", bound=Sequence[bytes])


class BlockCache(Generic[Blobs]):
    """Keeps the blocks that were used last, by ids that are never reused. Thread-safe."""

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._blocks: OrderedDict[int, Blobs] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, block_id: int) -> Blobs | None:
        with self._lock:
            if block := self._blocks.get(block_id):
                self._blocks.move_to_end(block_id)
            return block

    def add(self, block_id: int, block: Blobs) -> None:
        with self._lock:
            if block_id not in self._blocks:
                self._blocks[block_id] = block
                self._room -= sum(map(len, block))
            while self._room < 0:
                _, oldest = self._blocks.popitem(last=False)
                self._room += sum(map(len, oldest))

    def clear(self) -> None:
        with self._lock:
            self._room += sum(len(blob) for block in self._blocks.values() for blob in block)
            self._blocks.clear()
