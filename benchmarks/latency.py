"""Latency: the time to the first streamed text, and pauses within a stream."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

from benchmarks.harness import Harness, Measure, Sides
from benchmarks.results import Result
from benchmarks.servers import Json, OurBot, OurServer, PeerBot, PeerServer
from benchmarks.throughput import STORYTELLER, story_query


def first_text_ms(
    harness: Harness, bot: OurBot | PeerBot, length: int = 8, words: int = 12
) -> float:
    return 1000 * bot.say(harness.texts.sentence(words), length, ignore_eos=True).arrivals[0]


def _warmed_up_bots(
    harness: Harness, sides: Sides, history: list[Json]
) -> dict[object, OurBot | PeerBot]:
    """A bot for each server, with the same history and one turn run to fill the KV cache."""
    query = harness.texts.sentence()
    bots: dict[object, OurBot | PeerBot] = {}
    for side in sides:
        bots[side] = side.bot(history)
        bots[side].say(query, 8, ignore_eos=True)
    return bots


def next_turn_ms(harness: Harness, sides: Sides, history_tokens: int = 2000) -> Measure:
    [history] = harness.texts.histories(1, history_tokens)
    bots = _warmed_up_bots(harness, sides, history)
    return lambda server: first_text_ms(harness, bots[server])


def after_restart_ms(
    harness: Harness, server: OurServer | PeerServer, bot: OurBot | PeerBot
) -> float:
    """The client of a tuned llama-server saves and restores its slot."""
    saves_slot = isinstance(server, PeerServer) and server.saves_slots
    file = {"filename": "slot"}
    if saves_slot:
        server.call("POST", f"/slots/{bot.slot}?action=save", file)
    server.stop()
    server.start()
    began = time.perf_counter()
    if saves_slot:
        server.call("POST", f"/slots/{bot.slot}?action=restore", file)
    return 1000 * (time.perf_counter() - began) + first_text_ms(harness, bot)


def restart(harness: Harness) -> Iterator[Result]:
    with harness.sides() as sides:
        bots = _warmed_up_bots(harness, sides, harness.texts.history(2000))

        def measure(server: OurServer | PeerServer) -> float:
            return after_restart_ms(harness, server, bots[server])

        name = "First turn after a restart, 2,000 tokens of history"
        yield harness.compare(name, "ms", sides, measure, long=True)


def persona(harness: Harness) -> Iterator[Result]:
    def measure(server: OurServer | PeerServer) -> float:
        bot = server.bot(harness.texts.persona(1000))
        time.sleep(5)
        return first_text_ms(harness, bot)

    with harness.sides() as sides:
        name = "First turn, 5 s after a 1,000-token persona"
        yield harness.compare(name, "ms", sides, measure, long=True)


def overflow(harness: Harness) -> Iterator[Result]:
    def measure(server: OurServer | PeerServer) -> float:
        bot = server.bot(harness.texts.history(700))
        waits = []
        for _ in range(8):
            waits.append(first_text_ms(harness, bot, length=48))
            time.sleep(2)
        return max(waits[1:])

    with harness.sides(context=1024) as sides:
        name = "Worst turn of a chat that outgrows 1,024 tokens"
        yield harness.compare(name, "ms", sides, measure, long=True)


def next_turn(harness: Harness) -> Iterator[Result]:
    with harness.sides() as sides:
        name = "Ordinary next turn, 2,000 tokens of history"
        yield harness.compare(name, "ms", sides, next_turn_ms(harness, sides))


def prefill_ms(harness: Harness, tokens: int, server: OurServer | PeerServer) -> float:
    """The new text is the query, so that this service cannot prefetch any of it."""
    bot, query = server.bot(STORYTELLER), harness.texts.paragraph(tokens)
    server.wait_until_idle()
    return 1000 * bot.say(query, 1, ignore_eos=True).arrivals[0]


def prefill(harness: Harness) -> Iterator[Result]:
    with harness.sides() as sides:
        measure = partial(prefill_ms, harness, 2000)
        yield harness.compare("Prefill of 2,000 new tokens", "ms", sides, measure, long=True)


def taking_turns(harness: Harness) -> Iterator[Result]:
    with harness.sides() as sides:
        histories = harness.texts.histories(40, 1000)
        conversations = [_warmed_up_bots(harness, sides, history) for history in histories]

        def measure(server: OurServer | PeerServer) -> float:
            return statistics.mean(first_text_ms(harness, bots[server]) for bots in conversations)

        name = "40 conversations of 1,000 tokens on 4 slots"
        yield harness.compare(name, "ms", sides, measure, long=True)


def longest_pause(harness: Harness) -> Iterator[Result]:
    def measure(server: OurServer | PeerServer) -> float:
        talker = server.bot(STORYTELLER)
        history = harness.texts.history(2000)
        with ThreadPoolExecutor(1) as pool:
            story = pool.submit(talker.say, story_query(harness), 200, ignore_eos=True)
            time.sleep(0.5)
            server.bot(history).say("Go on.", 1)
            return 1000 * max(b - a for a, b in pairwise(story.result().arrivals))

    with harness.sides() as sides:
        name = "Longest pause in a stream while 2,000 tokens are read"
        yield harness.compare(name, "ms", sides, measure, long=True)
