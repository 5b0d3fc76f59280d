"""Comparing two sides on a machine whose speed drifts."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

HEADER = "| Workload | chat-sessions | Peer | Ratio (range) |\n| --- | --- | --- | --- |"


@dataclass(frozen=True)
class Result:
    workload: str
    unit: str
    ours: float
    peer: float | None = None
    ratio: float | None = None
    """The median of paired ratios, where above 1 is better for us."""
    spread: tuple[float, float] | None = None

    def row(self) -> str:
        sides = [
            f"{_short(x)} {self.unit}" if x is not None else "" for x in (self.ours, self.peer)
        ]
        ratio = (
            "{}× ({}–{})".format(*map(_short, (self.ratio, *self.spread))) if self.spread else ""
        )
        return f"| {self.workload} | {' | '.join(sides)} | {ratio} |"


def paired(
    workload: str,
    unit: str,
    rounds: int,
    ours: Callable[[int], float],
    peer: Callable[[int], float],
) -> Result:
    """The sides alternate, and each round gives one ratio. A unit that ends in /s is a speed."""
    values: dict[object, list[float]] = {ours: [], peer: []}
    for round in range(rounds):
        for side in (peer, ours) if round % 2 else (ours, peer):
            values[side].append(side(round))
    pairs = zip(values[ours], values[peer], strict=True)
    ratios = [a / b if unit.endswith("/s") else b / a for a, b in pairs]
    medians = map(statistics.median, (values[ours], values[peer], ratios))
    return Result(workload, unit, *medians, spread=(min(ratios), max(ratios)))


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}" if value >= 3 else f"{value:.2f}"
