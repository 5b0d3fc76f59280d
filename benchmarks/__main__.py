"""Runs the workloads and prints a Markdown table."""

import tempfile
from pathlib import Path

import click

from benchmarks import (
    archive,
    constrained,
    overhead,
    record,
    throughput,
    transformers_backend,
    upstream,
    waiting,
)
from benchmarks.results import HEADER
from benchmarks.stage import Stage

WORKLOADS = {
    workload.__name__.replace("_", "-"): workload
    for workload in (
        waiting.restart,
        waiting.persona,
        waiting.overflow,
        waiting.next_turn,
        waiting.taking_turns,
        waiting.longest_pause,
        throughput.quoting,
        throughput.one_stream,
        throughput.eight_bots,
        throughput.second_start,
        constrained.json_schema,
        overhead.turn_overhead,
        archive.archive,
        transformers_backend.transformers,
        upstream.upstream,
        upstream.instant_upstream,
    )
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--rounds", default=9, show_default=True, help="A third as many for long workloads.")
@click.option("--record", "recording", is_flag=True, help="Update the docs' table and chart.")
def main(names: tuple[str, ...], rounds: int, recording: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        stage = Stage(Path(scratch), rounds)
        print(HEADER)
        for name in names or WORKLOADS:
            for result in WORKLOADS[name](stage):
                print(result.row(), flush=True)
                if recording:
                    record.update(result)


main()
