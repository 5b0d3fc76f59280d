"""What a bot finds in its documents and its other rooms, how fast, and what a turn computes."""

import json
import random
import sqlite3
import statistics
import time
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from urllib.parse import quote

import click

from benchmarks.memory import SYSTEM, model_option, seed_option, serving
from benchmarks.servers import Json, OurServer
from benchmarks.small_talk import SmallTalk
from sessions.config.settings import Settings

_EMBEDDER = ("--embedding-model", "sentence-transformers/all-MiniLM-L6-v2")
_CREDIT = (
    "XQuAD is by Artetxe, Ruder and Yogatama (2019), from SQuAD by Rajpurkar and others (2016), "
    "under CC BY-SA 4.0."
)
_MEMORY = {"recall": 256, "documents": 384, "across_rooms": True}
_ANN = {"name": "Ann", "speaker": "ann"}


@click.group(help=__doc__)
def main() -> None:
    pass


def _put_bot(server: OurServer, documents: dict[str, str], **fields: object) -> None:
    """Returns once all passages are embedded, if the server has a model for that."""
    server.call("PUT", "/bots/Sam", {"system": SYSTEM["content"], **fields})
    for title, text in documents.items():
        server.call("PUT", f"/bots/Sam/documents/{quote(title, safe='')}", {"text": text})
    while True:
        listed = server.call("GET", "/bots/Sam/documents")
        if listed["embedded"] in (0, sum(each["passages"] for each in listed["documents"])):
            return
        time.sleep(1)


def _put_room(server: OurServer, uuid: str, messages: list[Json], who: Json = _ANN) -> None:
    lines = [each | who if each["role"] == "user" else each for each in messages]
    server.call("PUT", "/prompt", {"uuid": uuid, "bot": "Sam", "shared": True, "messages": lines})


@main.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--half", type=click.Choice(["first", "last"]), default="first", show_default=True)
@model_option("135M")
def passages(file: Path, half: str, model: str) -> None:
    """The share of questions whose answer is in the prompt, within its own paragraph.

    FILE is xquad.en.json from the GitHub repository google-deepmind/xquad. All its articles are
    the bot's documents. Tune the ranking on the first half, and nothing on the last.
    """
    articles = json.loads(file.read_text())["data"]
    documents = {
        each["title"].replace("_", " "): "\n\n".join(p["context"] for p in each["paragraphs"])
        for each in articles
    }
    middle = len(articles) // 2
    asked = articles[:middle] if half == "first" else articles[middle:]
    questions = [(q, p["context"]) for each in asked for p in each["paragraphs"] for q in p["qas"]]
    print(_CREDIT)
    for name, flags in (("Words alone", ()), ("Words and meaning", _EMBEDDER)):
        with serving(model, 4096, *flags) as server:
            _put_bot(server, documents)
            _put_room(server, "room", [])
            found = 0
            for question, paragraph in questions:
                body = {"query": question["question"]}
                sources = server.call("POST", "/sessions/room/prompt", body).get("sources", [])
                texts = [each["text"] for each in sources if each["text"][-40:] in paragraph]
                found += any(question["answers"][0]["text"] in text for text in texts)
        print(f"{name}: {found / len(questions):.3f} of {len(questions)} questions")


@main.command()
@model_option("360M")
@seed_option
def rooms(model: str, seed: int) -> None:
    """Ask for 50 facts where they were told, long after, and in another room."""
    talk = SmallTalk(seed)
    told = [line for fact in talk.facts for line in talk.telling(fact) + talk.filler()]
    with serving(model, 1024) as server:
        _put_bot(server, {}, memory=_MEMORY)
        recent = talk.filler(30)  # More than the window holds.
        _put_room(server, "the same room", told + recent)
        _put_room(server, "another room", recent)
        for uuid in ("the same room", "another room"):
            right = 0
            for number, fact in enumerate(talk.facts):
                body = {"uuid": uuid, "query": fact.question, "max_length": 32, "seed": number}
                answer = server.call("POST", "/chat", body | _ANN)["text"]
                right += fact.answer.lower() in answer.lower()
                click.echo(f"{fact.question} [{fact.answer}] {answer.strip()!r}", err=True)
                server.call("POST", f"/sessions/{quote(uuid)}/undo")
            print(f"In {uuid}: {right} of {len(talk.facts)} answers are right.")


@main.command()
@model_option("135M")
def timing(model: str) -> None:
    """The time of a prompt preview, with 10 MB of documents and 1,000 rooms of 40 lines."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdeiklmnoprstu", k=rng.randint(3, 9))) for _ in range(30_000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))  # Zipf's law.

    def text(length: int) -> str:
        return " ".join(rng.choices(words, cum_weights=weights, k=length))

    def measure(server: OurServer, name: str) -> None:
        for speaker, lines in (("0-0", 50), ("everywhere", 5000)):
            times, complete = [], 0
            for _ in range(31):
                body, began = {"query": text(10), "speaker": speaker}, time.perf_counter()
                prompt = server.call("POST", f"/sessions/{rng.randrange(1000)}/prompt", body)
                times.append(1000 * (time.perf_counter() - began))
                complete += "sources" in prompt and "recalled_elsewhere" in prompt
            assert complete > len(times) / 2
            first, *rest = times
            print(
                f"{name}, a speaker with {lines} lines: median {statistics.median(rest):.0f} ms, "
                f"worst {max(rest):.0f} ms, the first time {first:.0f} ms"
            )

    documents = {str(n): "\n\n".join(text(72) for _ in range(200)) for n in range(100)}
    print(f"{sum(map(len, documents.values())) / 1e6:.1f} MB of documents")
    with serving(model, 4096, "--no-prefetch") as server:
        _put_bot(server, documents, memory=_MEMORY)
        for room in range(1000):
            speakers = ["everywhere"] * 5 + [f"{room % 100}-{n % 7}" for n in range(35)]
            lines = [{"role": "user", "speaker": each, "content": text(14)} for each in speakers]
            _put_room(server, str(room), lines, {})
        measure(server, "Words alone")
        server.stop()
        flags = ("--no-prefetch", *_EMBEDDER)
        with OurServer(model, server.data, Settings().cache_folder, 4096, 2, *flags) as server:
            while not server.call("GET", "/bots/Sam/documents")["embedded"]:
                time.sleep(0.1)
            _copy_vectors(server.data)
            server.wait_until_idle()
            measure(server, "Words and meaning")


def _copy_vectors(data: Path) -> None:
    """Embedding all passages would take many minutes, and a search is as fast with any vectors."""
    with closing(sqlite3.connect(data / "sessions.db", timeout=60)) as db, db:
        db.execute(
            "INSERT OR IGNORE INTO vectors SELECT library, model, name, vector"
            " FROM (SELECT * FROM vectors LIMIT 1) JOIN messages ON conversation_id = library"
        )


@main.command()
@model_option("135M")
@seed_option
def prefill(model: str, seed: int) -> None:
    """Count the tokens that turns compute beyond their query and what was retrieved."""
    talk = SmallTalk(seed)
    notes = "\n\n".join(fact.statement for fact in talk.facts)
    with serving(model, 2048) as server:
        fields = {"memory": _MEMORY, "timezone": "Europe/Oslo", "settings": {"max_length": 24}}
        _put_bot(server, {"notes": notes}, **fields)
        _put_room(server, "old", [line for fact in talk.facts for line in talk.telling(fact)])
        _put_room(server, "room", talk.filler(20))
        extra, window_starts = [], set()
        for fact in talk.facts[:24]:
            server.wait_until_idle()
            body = {"uuid": "room", "query": fact.question} | _ANN
            preview = server.call("POST", "/sessions/room/prompt", body)
            message = preview["text"].rpartition("<|im_start|>user\n")[2]
            own = message.partition("It is now")[0] + fact.question
            count = len(server.call("POST", "/tokenize", {"content": own})["tokens"])
            reply = server.call("POST", "/chat", body)
            assert reply["sources"] and reply["recalled_elsewhere"]
            extra.append(reply["prompt_tokens"] - reply["cached_tokens"] - count)
            window_starts.add(preview["window_start"])
    print(f"{len(extra)} turns in {len(window_starts)} windows computed at most {max(extra)} more.")


if __name__ == "__main__":
    main()
