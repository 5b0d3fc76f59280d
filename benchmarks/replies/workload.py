"""The workload `replies`: the held-out rooms on three 4-bit models, beside llama-server."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.harness import Harness
from benchmarks.quantised import quantised
from benchmarks.replies.bots import OurBot, PeerBot
from benchmarks.replies.rooms import CONTEXT, ROWS, Rooms, Scores
from benchmarks.replies.script import read_script
from benchmarks.results import Result
from benchmarks.servers import OurServer, PeerServer
from sessions.config.settings import Settings

MODELS = {
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "Granite-1B-A400M": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "SmolLM3-3B": "HuggingFaceTB/SmolLM3-3B",
}
ROOMS = ("chat", "tools", "memory", "plain")


def replies(harness: Harness) -> Iterator[Result]:
    transcripts = Settings().cache_folder / "replies"
    transcripts.mkdir(parents=True, exist_ok=True)
    print(f"The transcripts go to {transcripts}.", file=sys.stderr)
    for name, hub_id in MODELS.items():
        model = quantised(hub_id)
        servers = {
            "ours": harness.ours(CONTEXT, 1, model=model),
            "peer": PeerServer(harness.peer, model, CONTEXT, 1),
        }
        sides = [
            play(server, "held-out", (transcripts / f"{name}-{side}.txt").write_text)
            for side, server in servers.items()
        ]
        for row, title in ROWS.items():
            shares = [100 * sum(scores[row]) / max(len(scores[row]), 1) for scores in sides]
            yield Result(f"{name}: {title}", "%", shares)


def play(
    server: OurServer | PeerServer,
    half: str,
    log: Callable[[str], object],
    rooms: Sequence[str] = ROOMS,
    seeds: Sequence[int] = (1,),
) -> Scores:
    """Start the server, and play the rooms once for each seed. Each seed needs a slot."""
    bot = OurBot if isinstance(server, OurServer) else PeerBot

    def play_once(seed: int) -> tuple[Scores, list[str]]:
        transcript: list[str] = []
        played = Rooms(read_script(half), partial(bot, server, seed), transcript.append)
        for room in rooms:
            getattr(played, room)()
        return played.scores, transcript

    scores: Scores = defaultdict(list)
    with server, ThreadPoolExecutor(len(seeds)) as pool:
        for verdicts, transcript in pool.map(play_once, seeds):
            log("\n".join(transcript))
            for row in verdicts:
                scores[row] += verdicts[row]
    return scores
