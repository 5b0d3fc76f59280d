"""Comparing two sides on a machine whose speed drifts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from statistics import median

HEADER = (
    "| Workload | chat-sessions | Peer | Ratio (range) | Peer, opted in | Ratio (range) |\n"
    "| --- | --- | --- | --- | --- | --- |"
)


@dataclass(frozen=True)
class Result:
    workload: str
    unit: str
    values: Sequence[float]
    """Ours, then each peer's."""
    ratios: Sequence[Sequence[float]] = ()
    """For each peer, one for each round. Above 1 is better for us."""

    def row(self) -> str:
        ours, *peers = (f"{_format_number(value)} {self.unit}" for value in self.values)
        ratios = (
            "{}× ({}–{})".format(*map(_format_number, (median(r), min(r), max(r)))) for r in self.ratios
        )
        cells = [self.workload, ours, *chain(*zip_longest(peers, ratios, fillvalue=""))]
        return f"| {' | '.join(cells + [''] * (6 - len(cells)))} |"


def paired(workload: str, unit: str, rounds: int, *sides: Callable[[int], float]) -> Result:
    """The sides, ours first, alternate. A unit that ends in /s is a speed, any other a time."""
    values: dict[object, list[float]] = {side: [] for side in sides}
    for round in range(rounds):
        for side in sides[::-1] if round % 2 else sides:
            values[side].append(side(round))
    ours, *peers = values.values()
    ratios = [
        [a / b if unit.endswith("/s") else b / a for a, b in zip(ours, peer, strict=True)]
        for peer in peers
    ]
    return Result(workload, unit, [median(each) for each in values.values()], ratios)


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}" if value >= 3 else f"{value:.2f}"
