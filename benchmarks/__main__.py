"""Runs the workloads and prints a Markdown table."""

import tempfile
from pathlib import Path

import click

from benchmarks import overhead, throughput, transformers_backend
from benchmarks.results import HEADER
from benchmarks.stage import Stage

WORKLOADS = {
    workload.__name__.replace("_", "-"): workload
    for workload in (
        throughput.one_stream,
        throughput.eight_bots,
        throughput.second_start,
        overhead.turn_overhead,
        transformers_backend.transformers,
    )
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--rounds", default=15, show_default=True, help="Pairs of measurements.")
def main(names: tuple[str, ...], rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        stage = Stage(Path(scratch), rounds)
        print(HEADER)
        for name in names or WORKLOADS:
            for result in WORKLOADS[name](stage):
                print(result.row(), flush=True)


main()
