"""Plays the scripted rooms on one server. The transcript goes to standard error."""

import tempfile
from functools import partial
from pathlib import Path

import click

from benchmarks.peer import llama_server
from benchmarks.quantised import quantised
from benchmarks.replies.rooms import CONTEXT, ROWS
from benchmarks.replies.script import HALVES
from benchmarks.replies.workload import MODELS, ROOMS, play
from benchmarks.servers import OurServer, PeerServer
from sessions.config.settings import Settings


@click.command(help=__doc__)
@click.argument("rooms", nargs=-1, type=click.Choice(ROOMS))
@click.option("--model", "-m", default="SmolLM2-360M", help=f"{', '.join(MODELS)} or a GGUF file.")
@click.option("--half", type=click.Choice(HALVES), default="tuning", show_default=True)
@click.option("--seed", "seeds", multiple=True, default=[1], help="Repeatable.")
@click.option("--generation", default="{}", help="This service's [generation] table, as JSON.")
@click.option("--peer", is_flag=True, help="Play on llama-server instead.")
def main(
    rooms: tuple[str, ...], model: str, half: str, seeds: list[int], generation: str, peer: bool
) -> None:
    file = quantised(MODELS[model]) if model in MODELS else Path(model)
    with tempfile.TemporaryDirectory() as data:
        if peer:
            server = PeerServer(llama_server(), file, CONTEXT, len(seeds))
        else:
            flags = ("--kv-cache-disk", 0, "--generation", generation)
            server = OurServer(
                file, Path(data), Settings().cache_folder, CONTEXT, len(seeds), *flags
            )
        scores = play(server, half, partial(click.echo, err=True), rooms or ROOMS, seeds)
    for row, title in ROWS.items():
        if verdicts := scores[row]:
            print(f"{sum(verdicts) / len(verdicts):.2f}  {sum(verdicts)}/{len(verdicts)}  {title}")


main()
