"""Compares the installer's CPU build of llama.cpp with a fully optimised one, in this service.

FOLDER is where `pip install --no-deps --no-cache-dir --target FOLDER llama-cpp-python==VERSION`
put the latter. Its figures are in the column "Peer".
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from benchmarks import latency, throughput
from benchmarks.harness import Harness, Sides
from benchmarks.results import header


class TwoBuilds(Harness):
    other_build: Path

    @contextmanager
    def sides(self, *, context: int = 4096, slots: int = 4, **_: object) -> Iterator[Sides]:
        ours, other = (self.ours(context, slots, "--no-speculative-decoding") for _ in range(2))
        other.variables["PYTHONPATH"] = str(self.other_build)
        with ours, other:
            yield ours, other


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--rounds", default=9, show_default=True)
def main(folder: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        harness = TwoBuilds(Path(scratch), rounds)
        harness.other_build = folder
        print(header())
        for workload in (throughput.one_stream, latency.next_turn, throughput.eight_bots):
            for result in workload(harness):
                print(result.row(), flush=True)


if __name__ == "__main__":
    main()
