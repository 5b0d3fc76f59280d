"""Runs the workloads and prints a Markdown table."""

import shlex
import shutil
import tempfile
from pathlib import Path

import click

from benchmarks import (
    apis,
    archive,
    constrained,
    embeddings,
    erasure,
    four_bits,
    hybrid,
    large_cache,
    latency,
    other_models,
    overhead,
    pictures,
    record,
    several_models,
    speculative,
    throughput,
    transformers_backend,
    upstream,
)
from benchmarks.harness import Harness
from benchmarks.replies.workload import replies
from benchmarks.results import header
from sessions.backends.llama_cpp.kernels import loading
from sessions.config.settings import ModelSettings

# These take long, so they run only when they are named.
ON_DEMAND = (other_models.larger_model, erasure.speaker_erasure, replies)
WORKLOADS = {
    workload.__name__.replace("_", "-"): workload
    for workload in (
        four_bits.four_bits,
        four_bits.four_bit_mixture,
        four_bits.four_bit_hybrid,
        latency.restart,
        latency.persona,
        latency.overflow,
        latency.next_turn,
        latency.prefill,
        latency.taking_turns,
        latency.longest_pause,
        large_cache.large_cache,
        embeddings.embeddings,
        several_models.waking,
        several_models.second_model,
        hybrid.hybrid,
        pictures.pictures,
        speculative.draft_model,
        speculative.mtp,
        speculative.hybrid_drafts,
        speculative.never_slower,
        throughput.quoting,
        throughput.one_stream,
        throughput.eight_bots,
        throughput.second_start,
        constrained.json_schema,
        overhead.turn_overhead,
        overhead.quadratic_template,
        apis.apis,
        archive.archive,
        transformers_backend.transformers,
        upstream.upstream,
        upstream.instant_upstream,
        *ON_DEMAND,
    )
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--rounds", default=9, show_default=True, help="Slow workloads run a third as many.")
@click.option("--record", "recording", is_flag=True, help="Update the docs' table and chart.")
@click.option(
    "--peer",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="A llama-server to use instead of building one from the same source.",
)
@click.option(
    "--further-peer",
    "further_peers",
    type=(str, str),
    multiple=True,
    metavar="NAME COMMAND",
    help="For the four-bit rows, a program with llama-server's flags and API. Repeat a NAME with "
    "other flags in COMMAND, and the better result counts.",
)
@click.option(
    "--ollama",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    default=shutil.which("ollama"),
    help="Ollama's program, for the four-bit rows. By default, any that is on PATH.",
)
def main(
    names: tuple[str, ...],
    rounds: int,
    recording: bool,
    peer: Path | None,
    further_peers: list[tuple[str, str]],
    ollama: Path | None,
) -> None:
    usual = [workload for workload in WORKLOADS.values() if workload not in ON_DEMAND]
    workloads = [WORKLOADS[name] for name in names] or usual
    commands = [(name, shlex.split(command)) for name, command in further_peers]
    with tempfile.TemporaryDirectory() as scratch:
        harness = Harness(Path(scratch), rounds, peer, commands, ollama)
        kernels = loading.choose(ModelSettings(cache_dir=harness.scratch / "cache"))
        print(f"CPU kernels: {kernels.description}.")
        peers = None
        for workload in workloads:
            for result in workload(harness):
                if result.peers != peers:
                    peers = result.peers
                    print(f"\n{header(peers)}")
                print(result.row(), flush=True)
                if recording:
                    record.update(result)


main()
