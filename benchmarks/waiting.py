"""How long someone waits for the first streamed text."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from benchmarks.results import Result
from benchmarks.servers import OurBot, Ours, Peer, PeerBot
from benchmarks.stage import Sides, Stage
from benchmarks.throughput import STORYTELLER, story_query


def _first_text(stage: Stage, bot: OurBot | PeerBot, length: int = 8, words: int = 12) -> float:
    return 1000 * bot.say(stage.texts.sentence(words), length, ignore_eos=True).arrivals[0]


def _in_conversation(stage: Stage, sides: Sides, tokens: int) -> dict[object, OurBot | PeerBot]:
    """The same history on each side, whose last turn that side has answered."""
    history, query = stage.texts.history(tokens), stage.texts.sentence()
    bots: dict[object, OurBot | PeerBot] = {}
    for side in sides:
        bots[side] = side.bot(history)
        bots[side].say(query, 8, ignore_eos=True)
    return bots


def restart(stage: Stage) -> Iterator[Result]:
    with stage.sides() as sides:
        bots = _in_conversation(stage, sides, 2000)

        def measure(server: Ours | Peer) -> float:
            bot, by_hand, file = bots[server], server is sides[2], {"filename": "slot"}
            if by_hand:
                server.call("POST", f"/slots/{bot.slot}?action=save", file)
            server.stop()
            server.start()
            began = time.perf_counter()
            if by_hand:
                server.call("POST", f"/slots/{bot.slot}?action=restore", file)
            return 1000 * (time.perf_counter() - began) + _first_text(stage, bot)

        name = "First turn after a restart, 2,000 tokens of history"
        yield stage.compare(name, "ms", sides, measure, long=True)


def persona(stage: Stage) -> Iterator[Result]:
    def measure(server: Ours | Peer) -> float:
        bot = server.bot(stage.texts.persona(1000))
        time.sleep(5)
        return _first_text(stage, bot)

    with stage.sides() as sides:
        name = "First turn, 5 s after a 1,000-token persona"
        yield stage.compare(name, "ms", sides, measure, long=True)


def overflow(stage: Stage) -> Iterator[Result]:
    def measure(server: Ours | Peer) -> float:
        bot, waits = server.bot(stage.texts.history(700)), []
        for _ in range(8):
            waits.append(_first_text(stage, bot, length=48))
            time.sleep(2)
        return max(waits[1:])

    with stage.sides(context=1024) as sides:
        name = "Worst turn of a chat that outgrows 1,024 tokens"
        yield stage.compare(name, "ms", sides, measure, long=True)


def next_turn(stage: Stage) -> Iterator[Result]:
    with stage.sides() as sides:
        bots = _in_conversation(stage, sides, 2000)
        name = "Ordinary next turn, 2,000 tokens of history"
        yield stage.compare(name, "ms", sides, lambda server: _first_text(stage, bots[server]))


def taking_turns(stage: Stage) -> Iterator[Result]:
    with stage.sides() as sides:
        rooms = [_in_conversation(stage, sides, 1000) for _ in range(40)]

        def measure(server: Ours | Peer) -> float:
            return statistics.mean(_first_text(stage, bots[server]) for bots in rooms)

        name = "40 conversations of 1,000 tokens on 4 slots"
        yield stage.compare(name, "ms", sides, measure, long=True)


def longest_pause(stage: Stage) -> Iterator[Result]:
    def measure(server: Ours | Peer) -> float:
        talker, history = server.bot(STORYTELLER), stage.texts.history(2000)
        with ThreadPoolExecutor(1) as pool:
            story = pool.submit(talker.say, story_query(stage), 200, ignore_eos=True)
            time.sleep(0.5)
            server.bot(history).say("Go on.", 1)
            return 1000 * max(b - a for a, b in pairwise(story.result().arrivals))

    with stage.sides() as sides:
        name = "Longest pause in a stream while 2,000 tokens are read"
        yield stage.compare(name, "ms", sides, measure, long=True)
