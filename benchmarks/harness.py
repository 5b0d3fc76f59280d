"""The setup that the HTTP workloads share."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.peer import llama_server
from benchmarks.results import Result, paired
from benchmarks.servers import OurServer, PeerServer
from benchmarks.texts import Texts
from sessions.backends.convert import checkpoint_to_gguf
from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer
from sessions.backends.model_source import find_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Sides = tuple[OurServer, PeerServer, PeerServer]
"""The servers to compare: this service, default llama-server, and opted-in llama-server."""


class Harness:
    """Provides the model and test texts, starts the servers, and runs paired comparisons."""

    def __init__(self, scratch: Path, rounds: int) -> None:
        self.scratch = scratch
        self.rounds = rounds
        self.long_rounds = math.ceil(rounds / 3)
        """For workloads in which one measurement takes many seconds."""
        self.gguf = checkpoint_to_gguf(find_model(MODEL), scratch / "cache", "q8_0")
        self.texts = Texts(LlamaTokenizer(self.gguf))

    @contextmanager
    def sides(
        self, *, context: int = 4096, slots: int = 4, model: Path | None = None
    ) -> Iterator[Sides]:
        """Run the three servers for the duration of the block."""
        model = model or self.gguf
        opted_in = [
            "--slot-save-path",
            self.folder(),
            "--cache-reuse",
            32,
            "--spec-type",
            "ngram-simple",
        ]
        with (
            self.ours(context, slots, model=model) as ours,
            PeerServer(llama_server(), model, context, slots) as peer,
            PeerServer(llama_server(), model, context, slots, *opted_in) as tuned,
        ):
            yield ours, peer, tuned

    def ours(self, context: int, slots: int, *flags: object, model: object = None) -> OurServer:
        return OurServer(
            model or self.gguf, self.folder(), self.scratch / "cache", context, slots, *flags
        )

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def compare(
        self,
        workload: str,
        unit: str,
        sides: Sides,
        measure: Callable[[OurServer | PeerServer], float],
        *,
        long: bool = False,
    ) -> Result:
        def side(server: OurServer | PeerServer, round: int) -> float:
            # Every server gets the same text in a round, and none has it cached.
            self.texts.reseed(f"{workload} {round}")
            for each in sides:
                each.wait_until_idle()
            return measure(server)

        rounds = self.long_rounds if long else self.rounds
        return paired(workload, unit, rounds, *(partial(side, server) for server in sides))
