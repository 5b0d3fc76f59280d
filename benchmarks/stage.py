"""What every workload starts from, and how two sides are compared."""

import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peer import llama_server
from benchmarks.servers import Ours, Peer
from benchmarks.texts import Texts
from sessions.backends.convert import checkpoint_to_gguf
from sessions.backends.llama.vocabulary import LlamaVocabulary
from sessions.backends.lookup import find_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
        sides = [f"{x:,.4g} {self.unit}" if x is not None else "" for x in (self.ours, self.peer)]
        ratio = "{:.2f}× ({:.2f}–{:.2f})".format(self.ratio, *self.spread) if self.spread else ""
        return f"| {self.workload} | {' | '.join(sides)} | {ratio} |"


class Stage:
    def __init__(self, scratch: Path, rounds: int) -> None:
        self.scratch, self.rounds = scratch, rounds
        self.gguf = checkpoint_to_gguf(find_model(MODEL), scratch / "cache", "q8_0")
        self.texts = Texts(LlamaVocabulary(self.gguf))

    def ours(self, *flags: object, context: int = 4096, slots: int = 4) -> Ours:
        return Ours(self.gguf, self.folder(), context, slots, *flags)

    def peer(self, *flags: object, context: int = 4096, slots: int = 4) -> Peer:
        return Peer(llama_server(), self.gguf, context, slots, *flags)

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def compare(
        self,
        workload: str,
        unit: str,
        sides: tuple[Ours, Peer],
        measure: Callable[[Ours | Peer], float],
    ) -> Result:
        """A machine's speed drifts, so the sides alternate and each pair gives one ratio."""
        values: dict[object, list[float]] = {side: [] for side in sides}
        for round in range(self.rounds):
            for side in sides[::-1] if round % 2 else sides:
                self.texts.reseed(f"{workload} {round}")  # The same text for both, new to each.
                for each in sides:
                    each.wait_until_idle()
                values[side].append(measure(side))
        ours, peer = values.values()
        ratios = [a / b if unit.endswith("/s") else b / a for a, b in zip(ours, peer, strict=True)]
        medians = map(statistics.median, (ours, peer, ratios))
        return Result(workload, unit, *medians, spread=(min(ratios), max(ratios)))
