"""What every workload over HTTP starts from."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.peer import llama_server
from benchmarks.results import Result, paired
from benchmarks.servers import Ours, Peer
from benchmarks.texts import Texts
from sessions.backends.convert import checkpoint_to_gguf
from sessions.backends.llama.vocabulary import LlamaVocabulary
from sessions.backends.lookup import find_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Stage:
    def __init__(self, scratch: Path, rounds: int) -> None:
        self.scratch, self.rounds = scratch, rounds
        self.long_rounds = -(-rounds // 3)
        """For workloads in which one measurement takes many seconds."""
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
        def side(server: Ours | Peer, round: int) -> float:
            self.texts.reseed(f"{workload} {round}")  # The same text for both, new to each.
            for each in sides:
                each.wait_until_idle()
            return measure(server)

        return paired(workload, unit, self.rounds, *(partial(side, server) for server in sides))
