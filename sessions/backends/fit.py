"""The planner, which fits a model to the free memory. It only does arithmetic, in bytes.

The cards take the last layers. A mixture's experts are most of its weights, and each token reads
only a few of them, so experts leave the cards before whole layers do. The KV cache shrinks before
any weights leave, as those slow down every token.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import ceil
from typing import NamedTuple

from sessions.backends.capacity import Capacity
from sessions.backends.footprint import Usage, size_text
from sessions.config.settings import ModelSettings

CARD_MARGIN = 2**30
"""Left free on each card, for the runtime's scratch memory and for the desktop."""
_RAM_MARGIN = 2**29
_TOLERANCE = 1.03  # A larger KV cache may put 3% more weights on the CPU than the smallest does.


class Card(NamedTuple):
    name: str
    free: int


class Layer(NamedTuple):
    dense: int
    experts: int = 0


class Buffers(NamedTuple):
    """What a model needs beside its weights, at one capacity."""

    caches: Sequence[int]
    """The KV cache or recurrent state of each layer."""
    compute: int
    """On each device that runs layers."""
    staging: int = 0
    """In RAM, for the inputs and outputs of a card."""

    def plus(self, other: "Buffers") -> "Buffers":
        """With those of a context that runs where the output does."""
        caches = [*self.caches[:-1], self.caches[-1] + sum(other.caches)]
        return Buffers(caches, self.compute + other.compute, self.staging + other.staging)


@dataclass(frozen=True)
class Sizes:
    embeddings: int
    """These stay in RAM."""
    layers: Sequence[Layer]
    """The output counts as the last layer."""
    buffers: Callable[[Capacity], Buffers]
    largest_tensor: int = 0
    """A prefill copies the CPU's weights to the first card, one tensor after another."""


class Share(NamedTuple):
    """One card's part of a model."""

    layers: int
    size: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    capacity: Capacity
    cards: Mapping[Card, Share]
    """The cards in use, in the order of their layers."""
    cpu_layers: int
    cpu_experts: int
    """The experts of this many first layers stay on the CPU."""
    cpu_weights: int
    ram: int
    excess: int
    """By how much it exceeds the margins of all devices."""
    has_head: bool = False
    """Whether it includes an MTP head."""
    rollback: int = 0
    """See `Backend.rollback`."""

    @property
    def usage(self) -> Usage:
        video = sum(share.size for share in self.cards.values())
        return Usage(self.ram, video, uses_cpu=self.cpu_weights > 0)

    def describe(self) -> Iterator[str]:
        for card, (layers, size) in self.cards.items():
            yield f"{card.name}: {layers} layers, {size_text(size)} of {size_text(card.free)} free"
        parts = [f"{self.cpu_layers} layers"] if self.cpu_layers else []
        if self.cpu_experts > self.cpu_layers:
            parts.append(f"the experts of {self.cpu_experts - self.cpu_layers} layers")
        yield f"CPU: {' and '.join(parts) or 'no layers'}, {size_text(self.ram)} of RAM"
        yield from self.describe_drafting()

    def describe_drafting(self) -> Iterator[str]:
        if self.has_head:
            yield "Speculative decoding: with an MTP head"


@dataclass(frozen=True)
class Planner:
    sizes: Sizes
    settings: ModelSettings
    cards: Sequence[Card]
    free_ram: int
    margin: int = CARD_MARGIN

    def plan(self, capacities: Sequence[Capacity]) -> Plan:
        """With the first of `capacities` that runs about as well as the last and smallest."""
        first = self._place(capacities[0])
        if not (first.excess or (self.cards and first.cpu_weights)):
            return first
        least = self._place(capacities[-1])
        return next(
            plan
            for plan in map(self._place, capacities)
            if plan.excess <= least.excess and plan.cpu_weights <= _TOLERANCE * least.cpu_weights
        )

    def _place(self, capacity: Capacity) -> Plan:
        """The fastest placement that the cards can hold, or else the last that the flags allow."""
        buffers = self.sizes.buffers(capacity)
        for offloaded, cpu_experts in self._placements():
            costs = self._costs(buffers, cpu_experts)[len(self.sizes.layers) - offloaded :]
            is_partial = cpu_experts > 0 or offloaded < len(self.sizes.layers)
            fixed = buffers.compute + is_partial * self.sizes.largest_tensor
            for counts in self._splits(costs, fixed):
                cards = self._shares(counts, costs, fixed)
                if not self._card_excess(cards):
                    return self._as_plan(capacity, cards, cpu_experts)
        return self._as_plan(capacity, cards if offloaded else {}, cpu_experts)

    def _placements(self) -> Iterator[tuple[int, int]]:
        """The number of layers on cards, and `Plan.cpu_experts`. The fastest come first."""
        layers = self.sizes.layers
        experts = [0, *(index + 1 for index, layer in enumerate(layers) if layer.experts)]
        if self.settings.cpu_experts >= 0:
            experts = [min(self.settings.cpu_experts, experts[-1])]
        counts = list(range(len(layers), -1, -1))
        if self.settings.gpu_layers >= 0:
            counts = [min(self.settings.gpu_layers, len(layers))]
        if not self.cards:
            counts, experts = [0], [0]
        yield from ((counts[0], each) for each in experts)
        yield from ((each, experts[-1]) for each in counts[1:])

    def _costs(self, buffers: Buffers, cpu_experts: int) -> list[int]:
        """What each layer would take on a card."""
        return [
            dense + experts * (index >= cpu_experts) + cache * self.settings.kv_offload
            for index, ((dense, experts), cache) in enumerate(
                zip(self.sizes.layers, buffers.caches, strict=True)
            )
        ]

    def _splits(self, costs: Sequence[int], fixed: int) -> Iterator[list[int]]:
        """Ways to deal the layers to the cards, as a count for each card."""
        given = self.settings.tensor_split
        rooms = [max(card.free - self.margin - fixed, 0) for card in self.cards]
        if given and len(self.cards) > 1:
            yield _in_proportion(len(costs), [*given, *[0] * len(self.cards)][: len(self.cards)])
            return
        yield _in_proportion(len(costs), rooms)
        counts, left = [], list(costs)
        for room in reversed(rooms[1:]):  # The last card fills first. The first takes the rest.
            count = sum(total <= room for total in accumulate(reversed(left)))
            counts.append(count)
            del left[len(left) - count :]
        yield [len(left), *reversed(counts)][: len(self.cards)]

    def _shares(self, counts: list[int], costs: Sequence[int], fixed: int) -> dict[Card, Share]:
        if not costs:  # A card without layers still speeds up the prefill.
            return {card: Share(0, fixed) for card in self.cards[:1]}
        spans = zip(self.cards, pairwise(accumulate(counts, initial=0)), strict=True)
        return {
            card: Share(end - start, fixed + sum(costs[start:end]))
            for card, (start, end) in spans
            if end > start
        }

    def _card_excess(self, cards: Mapping[Card, Share]) -> int:
        return sum(max(share.size + self.margin - card.free, 0) for card, share in cards.items())

    def _as_plan(self, capacity: Capacity, cards: Mapping[Card, Share], cpu_experts: int) -> Plan:
        layers, buffers = self.sizes.layers, self.sizes.buffers(capacity)
        cpu_layers = len(layers) - sum(share.layers for share in cards.values())
        weights = sum(layer.dense for layer in layers[:cpu_layers])
        weights += sum(layer.experts for layer in layers[: max(cpu_layers, cpu_experts)])
        caches = buffers.caches[: cpu_layers if self.settings.kv_offload else None]
        ram = self.sizes.embeddings + weights + sum(caches) + buffers.staging
        ram += buffers.compute if weights else 0
        return Plan(
            capacity=capacity,
            cards=cards,
            cpu_layers=cpu_layers,
            cpu_experts=cpu_experts,
            cpu_weights=weights,
            ram=ram,
            excess=self._card_excess(cards) + max(ram + _RAM_MARGIN - self.free_ram, 0),
        )


def _in_proportion(count: int, ratios: Sequence[float]) -> list[int]:
    if not any(ratios):
        ratios = [1] * len(ratios)
    sums = list(accumulate(ratios))
    ends = [min(ceil(count * each / sums[-1]), count) for each in sums]
    return [end - start for start, end in pairwise([0, *ends])]
