"""Measures how much recall finds, and how fast. Run it as: python -m benchmarks.recall"""

import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import datetime
from functools import partial
from itertools import accumulate, count
from pathlib import Path
from urllib.parse import urlencode

import click

from benchmarks.harness import Harness
from benchmarks.servers import Json, Server
from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer
from sessions.conversation.memory.recall import recall
from sessions.records import Conversation, ConversationId, Format, Message
from sessions.store.search import recall_blocks
from sessions.store.search.ranking import Search
from sessions.store.store import Store

_CONTEXT = 2048
_BUDGET = 512
_CREDIT = (
    'LoCoMo is by Maharana, Lee, Tulyakov, Bansal, Barbieri and Fang, "Evaluating Very Long-Term '
    'Conversational Memory of LLM Agents" (2024), under CC BY-NC 4.0.'
)
_LONG = ConversationId("long")
_VOCABULARY = 30_000
_ROUNDS = 15


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--half", type=click.Choice(["first", "last"]), default="first", show_default=True)
def locomo(file: Path, half: str) -> None:
    """The share of LoCoMo's evidence turns whose whole text is in the prompt.

    FILE is data/locomo10.json from the GitHub repository snap-research/LoCoMo, by Maharana et al.
    (2024), under CC BY-NC 4.0. Recall was tuned on the first half, so tune nothing on the last.
    """
    everything = json.loads(file.read_text())
    samples = everything[:5] if half == "first" else everything[5:]
    print(_CREDIT)
    print(f"The {half} five conversations, categories 1 to 4, context {_CONTEXT}:")
    with tempfile.TemporaryDirectory() as scratch:
        server = Harness(Path(scratch), rounds=1).ours(_CONTEXT, 1)
        records = [
            {
                "uuid": f"{number}-{budget}",
                "memory": {"recall": budget},
                "messages": list(_turns(sample).values()),
            }
            for number, sample in enumerate(samples)
            for budget in (0, _BUDGET)
        ]
        path = Path(scratch, "locomo.jsonl")
        path.write_text("\n".join(map(json.dumps, records)))
        command = [sys.executable, "-m", "sessions", "import", path, "--data-dir", server.data]
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
        with server:
            for budget in (0, _BUDGET):
                questions = [
                    shown
                    for number, sample in enumerate(samples)
                    for shown in _evidence_shown(server, f"{number}-{budget}", sample)
                ]
                turns = [is_shown for shown in questions for is_shown in shown]
                print(
                    f"recall {budget}: {statistics.fmean(map(statistics.fmean, questions)):.3f} "
                    f"as the mean of {len(questions)} questions, "
                    f"{statistics.fmean(turns):.3f} of all {len(turns)} evidence turns"
                )


def _turns(sample: Json) -> dict[str, Json]:
    """A sample's turns as messages, by their ids. Photos and their captions are left out."""
    conversation = sample["conversation"]
    turns = {}
    for number in count(1):
        if f"session_{number}" not in conversation:
            break
        when = conversation[f"session_{number}_date_time"]
        created = datetime.strptime(when, "%I:%M %p on %d %B, %Y").isoformat()
        for turn in conversation[f"session_{number}"]:
            message = {"role": "user", "name": turn["speaker"], "content": turn["text"]}
            turns[turn["dia_id"]] = message | {"created": created}
    return turns


def _evidence_shown(server: Server, uuid: str, sample: Json) -> Iterator[list[bool]]:
    """For each question that has evidence: which of those turns are in its prompt."""
    turns = _turns(sample)
    for question in sample["qa"]:
        ids = dict.fromkeys(re.findall(r"D\d+:\d+", " ".join(question["evidence"])))
        evidence = [turns[each] for each in ids if each in turns]
        if question["category"] <= 4 and evidence:
            query = urlencode({"query": question["question"]})
            prompt = server.call("GET", f"/sessions/{uuid}/prompt?{query}")["text"]
            lines = [f"{turn['name']}: {turn['content']}" for turn in evidence]
            yield [" ".join(line.split()) in " ".join(prompt.split()) for line in lines]


@main.command()
def timing() -> None:
    """The time to recall in a conversation of 100,000 messages, in a database of a million."""
    rng = random.Random(0)
    words = [
        "".join(rng.choices("abcdeiklmnoprstu", k=rng.randint(3, 9))) for _ in range(_VOCABULARY)
    ]
    # Zipf's law. None is a stop word, so the index is larger than for as much English.
    weights = list(accumulate(1 / rank for rank in range(1, _VOCABULARY + 1)))

    def text(length: int) -> str:
        return " ".join(rng.choices(words, cum_weights=weights, k=length))

    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = LlamaTokenizer(Harness(Path(scratch), rounds=1).gguf)
        folder = Path(scratch, "data")

        def ask(store: Store, query: str) -> None:
            store.index_for_recall(_LONG)
            with store.history(_LONG) as history:
                ranked = history.ranked(Search(query, "Ann"), history.next_position() - 20)
                found = recall(ranked, query, _BUDGET, lambda t: len(tokenizer.encode_plain(t)))
            assert found.ids

        with closing(Store(folder)) as store:
            _fill(store, lambda: text(rng.randint(5, 35)))
        size = store.path.stat().st_size
        with closing(Store(folder)) as store:
            print(f"Indexing, once: {_milliseconds(store.index_for_recall, _LONG) / 1000:.1f} s")
        print(f"Size of the index: {(store.path.stat().st_size - size) / 1e6:.1f} MB")

        first = []
        for _ in range(_ROUNDS):
            recall_blocks._cache.clear()
            with closing(Store(folder)) as store:
                first.append(_milliseconds(ask, store, text(10)))
        _report("First query after opening the database", first)
        queries: dict[str, Callable[[], str]] = {
            "3 rare words": lambda: " ".join(rng.sample(words[5000:], 3)),
            "10 typical words": partial(text, 10),
            "The 10 most frequent words": lambda: " ".join(words[:10]),
            "The 50 most frequent words": lambda: " ".join(words[:50]),
            "A query of 10,000 words": partial(text, 10_000),
        }
        with closing(Store(folder)) as store:
            for name, query in queries.items():
                _report(name, [_milliseconds(ask, store, query()) for _ in range(_ROUNDS)])
            checks = [_milliseconds(store.index_for_recall, _LONG) for _ in range(_ROUNDS)]
            _report("… of which finding the index up to date", checks)
            after = []
            for _ in range(_ROUNDS):
                store.change(_LONG, lambda e: e.remove(e.page(rng.randrange(90_000), 1)), None)
                after.append(_milliseconds(ask, store, text(10)))
            _report("10 typical words after deleting an old message", after)


def _fill(store: Store, line: Callable[[], str]) -> None:
    """The long conversation's rows lie between those of the others."""

    def messages(number: int) -> list[Message]:
        return [Message("user", line(), ("Ann", "Bob")[n % 2]) for n in range(number)]

    def put(name: ConversationId, messages: list[Message]) -> None:
        conversation = Conversation(uuid=str(name.uuid), format=Format("model"), settings={})
        store.put(name, lambda _: conversation, messages, resume=False, idempotency_key=None)

    put(_LONG, [])
    other = messages(9000)
    for number in range(100):
        store.change(_LONG, lambda editor: editor.append(messages(1000)), None)
        put(ConversationId(number), other)


def _milliseconds(call: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    call(*arguments)
    return 1000 * (time.perf_counter() - began)


def _report(name: str, samples: list[float]) -> None:
    print(f"{name}: median {statistics.median(samples):.1f} ms, worst {max(samples):.1f} ms")


if __name__ == "__main__":
    main()
