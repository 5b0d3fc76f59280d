"""Paired measurements, which cancel out a machine's drifting speed, and their table rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from statistics import median

_USUAL_PEERS = ("Peer", "Peer, best settings")


def header(peers: Sequence[str] = _USUAL_PEERS) -> str:
    cells = ["Workload", "chat-sessions", *chain(*((peer, "Ratio (range)") for peer in peers))]
    return f"| {' | '.join(cells)} |\n|{' --- |' * len(cells)}"


@dataclass(frozen=True)
class Result:
    """One row of the results table."""

    workload: str
    unit: str
    values: Sequence[float]
    """This service's value, then each peer's."""
    ratios: Sequence[Sequence[float]] = ()
    """For each peer, the ratio in each round. Above 1 means that this service is faster."""
    peers: Sequence[str] = _USUAL_PEERS

    def with_best_peer(self) -> "Result":
        """Reduce several peers to two: the first, and whichever leaves the lowest ratio."""
        if len(self.ratios) < 2:
            return self
        return self._with_only([0, self._best(range(len(self.ratios)))])

    def named(self, names: Sequence[str]) -> "Result":
        """Name each peer. Of those with one name, only the best stays."""
        groups = {name: [i for i, own in enumerate(names) if own == name] for name in names}
        return replace(self._with_only(list(map(self._best, groups.values()))), peers=list(groups))

    def _best(self, peers: Sequence[int]) -> int:
        return min(peers, key=lambda peer: median(self.ratios[peer])) if self.ratios else peers[0]

    def _with_only(self, peers: Sequence[int]) -> "Result":
        values = [self.values[0], *(self.values[1 + peer] for peer in peers)]
        return replace(self, values=values, ratios=[self.ratios[p] for p in peers if self.ratios])

    def row(self) -> str:
        ours, *peers = (f"{_format_number(value)} {self.unit}" for value in self.values)
        ratios = map(_format_ratios, self.ratios)
        cells = [self.workload, ours, *chain(*zip_longest(peers, ratios, fillvalue=""))]
        return f"| {' | '.join(cells + [''] * (2 + 2 * len(self.peers) - len(cells)))} |"


def paired(workload: str, unit: str, rounds: int, *sides: Callable[[int], float]) -> Result:
    """Measure each side once per round, reversing their order in every other round.

    A side takes the round's number and returns a value. The first side is this service.
    A unit that ends in /s is a speed, and any other unit is a time.
    """
    values: dict[object, list[float]] = {side: [] for side in sides}
    for round in range(rounds):
        order = reversed(sides) if round % 2 else sides
        for side in order:
            values[side].append(side(round))
    ours, *peers = values.values()
    ratios = [
        [a / b if unit.endswith("/s") else b / a for a, b in zip(ours, peer, strict=True)]
        for peer in peers
    ]
    return Result(workload, unit, [median(each) for each in values.values()], ratios)


def _format_ratios(ratios: Sequence[float]) -> str:
    middle, low, high = map(_format_number, (median(ratios), min(ratios), max(ratios)))
    return f"{middle}× ({low}–{high})" if len(ratios) > 1 else f"{middle}×"


def _format_number(value: float) -> str:
    if value >= 20:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 3 else f"{value:.2f}"
