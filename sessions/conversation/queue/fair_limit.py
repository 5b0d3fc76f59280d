"""A limit that API keys share: one may fill it, but cannot shut the others out."""

from collections import Counter

from sessions.engine.base import Lane


class FairLimit:
    """Counts the places that each lane holds. The caller provides the locking."""

    def __init__(self, places: int, reserve: int) -> None:
        """`reserve` further places are for the lanes that hold less than their equal share."""
        self._places = places
        self._reserve = reserve
        self.held: Counter[Lane] = Counter()
        self.total = 0

    def has_room(self, lane: Lane) -> bool:
        """At the limit, a lane below its share still gets in, so the others shrink to theirs."""
        if self.total < self._places:
            return True
        lanes = {lane, *+self.held}
        lanes_per_key = Counter(each.owner for each in lanes)
        share = self._places // len(lanes_per_key) // lanes_per_key[lane.owner]
        count = self.held[lane]
        # Busy lanes can fill only half of the reserve. The rest is for those with few places.
        reserve = self._reserve - min(count, self._reserve // 2)
        return count < share and self.total < self._places + reserve

    def add(self, lane: Lane | None) -> None:
        """Take a place, whether or not there is room. None counts only towards the total."""
        self.total += 1
        if lane:
            self.held[lane] += 1

    def remove(self, lane: Lane | None) -> None:
        self.total -= 1
        if lane:
            self.held[lane] -= 1
