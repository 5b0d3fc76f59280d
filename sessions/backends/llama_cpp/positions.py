"""The RoPE positions of a slot. Under M-RoPE, a tile has fewer positions than cells."""

from array import array
from bisect import bisect_right


class Positions:
    def __init__(self) -> None:
        self._ends = array("I")
        """The slot's length after each tile."""
        self._lags = array("I")
        """By how much the positions are behind the length from there on."""

    def at(self, length: int) -> int:
        """The position of the token that follows `length` tokens."""
        tiles = bisect_right(self._ends, length)
        return length - self._lags[tiles - 1] if tiles else length

    def add_tile(self, end: int, next_position: int) -> None:
        self._ends.append(end)
        self._lags.append(end - next_position)

    def ends_in_tile(self, length: int) -> bool:
        return length in self._ends

    def truncate(self, length: int) -> None:
        tiles = bisect_right(self._ends, length)
        del self._ends[tiles:], self._lags[tiles:]

    def footer(self, length: int) -> bytes:
        """To follow the saved KV cache of a slot with this length."""
        return (self._ends + self._lags + array("I", [len(self._ends), length])).tobytes()

    def read_footer(self, state: memoryview) -> tuple[memoryview, int]:
        """Returns what precedes the footer, and the slot's length."""
        tiles, length = array("I", bytes(state[-8:]))
        start = state.nbytes - 8 * (tiles + 1)
        numbers = array("I", bytes(state[start:-8]))
        self._ends, self._lags = numbers[:tiles], numbers[tiles:]
        return state[:start], length
