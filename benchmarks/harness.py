"""The setup that the HTTP workloads share."""

import copy
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.chat_peers import ChatServer, OllamaServer
from benchmarks.peer import llama_server
from benchmarks.results import Result, paired
from benchmarks.servers import OurServer, PeerServer
from benchmarks.texts import Texts
from sessions.backends.convert import checkpoint_to_gguf
from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer
from sessions.model_files.checkpoint.files import NumberFormat
from sessions.model_files.source import find_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OPT_IN_FLAGS = ("--cache-reuse", 32, "--spec-type", "ngram-simple")

Sides = tuple[OurServer, *tuple[PeerServer, ...]]
"""The servers to compare: this service, llama-server on its defaults, and any tuned ones."""
Measure = Callable[[OurServer | PeerServer], float]


class Harness:
    """Provides the model and test texts, starts the servers, and runs paired comparisons."""

    def __init__(
        self,
        scratch: Path,
        rounds: int,
        peer: Path | None = None,
        further_peers: Sequence[tuple[str, Sequence[str]]] = (),
        ollama: Path | None = None,
    ) -> None:
        """`further_peers` has the name and the command of programs like llama-server."""
        self.scratch = scratch
        self._peer, self._further_peers, self._ollama = peer, further_peers, ollama
        self.rounds = rounds
        self.long_rounds = math.ceil(rounds / 3)
        """For workloads in which one measurement takes many seconds."""
        self.gguf = self.convert(MODEL, "q8_0")
        self.texts = Texts(LlamaTokenizer(self.gguf))

    @property
    def peer(self) -> Path:
        """The llama-server program."""
        return self._peer or llama_server()

    def with_model(self, gguf: Path) -> "Harness":
        other = copy.copy(self)
        other.gguf, other.texts = gguf, Texts(LlamaTokenizer(gguf))
        return other

    def convert(self, hub_id: str, number_format: NumberFormat) -> Path:
        return checkpoint_to_gguf(find_model(hub_id), self.scratch / "cache", number_format)

    @contextmanager
    def sides(
        self,
        *,
        context: int = 4096,
        slots: int = 4,
        model: Path | None = None,
        tuned: bool = True,
        peer_type: type[PeerServer] = PeerServer,
    ) -> Iterator[Sides]:
        """Run the servers for the duration of the block."""
        model = model or self.gguf
        peer = partial(peer_type, self.peer, model, context, slots)
        servers = [self.ours(context, slots, model=model), peer()]
        # On a CPU, flash attention is faster for some workloads and slower for others.
        for attention in ("on", "off") if tuned else ():
            flags = ("--flash-attn", attention, "--slot-save-path", self.folder())
            servers.append(peer(*_OPT_IN_FLAGS, *flags))
        with ExitStack() as running:
            yield tuple(map(running.enter_context, servers))

    @contextmanager
    def all_peers(self, context: int, slots: int) -> Iterator[tuple[list[str], Sides]]:
        """Run this service and each peer, with thinking off. Also yields the peers' names."""
        ours = self.ours(context, slots)
        ours.bot_settings = {"think": False}
        commands = [("llama-server", [self.peer]), *self._further_peers]
        names = [name for name, _ in commands]
        peers = [
            ChatServer(path, self.gguf, context, slots, *rest) for _, (path, *rest) in commands
        ]
        if self._ollama:
            names.append("Ollama")
            peers.append(OllamaServer(self._ollama, self.gguf, context, slots, self.folder()))
        with ExitStack() as running:
            yield names, tuple(map(running.enter_context, [ours, *peers]))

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
        measure: Measure,
        *,
        long: bool = False,
    ) -> Result:
        rounds = self.long_rounds if long else self.rounds
        return self.measure(workload, unit, sides, measure, rounds).with_best_peer()

    def measure(
        self, workload: str, unit: str, sides: Sides, measure: Measure, rounds: int
    ) -> Result:
        def side(server: OurServer | PeerServer, round: int) -> float:
            # Every server gets the same text in a round, and none has it cached.
            self.texts.reseed(f"{workload} {round}")
            for each in sides:
                each.wait_until_idle()
            return measure(server)

        return paired(workload, unit, rounds, *(partial(side, server) for server in sides))
