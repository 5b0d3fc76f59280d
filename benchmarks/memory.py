"""What a real model remembers with recall and with a summary, and what a turn then computes."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from benchmarks.servers import SAMPLING, Json, OurBot, OurServer
from benchmarks.small_talk import SmallTalk
from sessions.config.settings import Settings

SYSTEM = {"role": "system", "content": "You are Sam, a friendly companion. Answer briefly."}
seed_option = click.option("--seed", default=2, help="Chooses the facts and the small talk.")


def model_option(size: str):
    return click.option("--model", "-m", default=f"HuggingFaceTB/SmolLM2-{size}-Instruct")


@click.group(help=__doc__)
def main() -> None:
    pass


@contextmanager
def serving(model: str, context: int, *flags: object) -> Iterator[OurServer]:
    cache = Settings().cache_folder  # So that the model is converted only once.
    with (
        tempfile.TemporaryDirectory() as data,
        OurServer(model, Path(data), cache, context, 2, "--kv-cache-disk", 0, *flags) as server,
    ):
        yield server


def _append(server: OurServer, bot: OurBot, messages: list[Json]) -> None:
    server.call("POST", f"/sessions/{bot.uuid}/messages", {"messages": messages})


@main.command()
@model_option("360M")
@seed_option
@click.option("--recall", "budgets", multiple=True, default=[512, 0], help="Repeatable.")
@click.option("--quiz", is_flag=True, help="Leave each question and answer in the conversation.")
def facts(model: str, seed: int, budgets: list[int], quiz: bool) -> None:
    """Ask for 50 facts, each 200 lines after it was told. Sampling is on its defaults."""
    with serving(model, 2048) as server:
        for budget in budgets:
            talk = SmallTalk(seed)
            told = [line for fact in talk.facts for line in talk.telling(fact) + talk.filler()]
            bot = OurBot(server, [SYSTEM, *told], memory={"recall": budget})
            right = 0
            for number, fact in enumerate(talk.facts):
                answer = bot.say(fact.question, 40, seed=number, **dict.fromkeys(SAMPLING)).text
                right += fact.answer.lower() in answer.lower()
                click.echo(f"{fact.question} [{fact.answer}] {answer.strip()!r}", err=True)
                if not quiz:  # Small talk takes their place, so that the trials are independent.
                    server.call("POST", f"/sessions/{bot.uuid}/undo")
                _append(server, bot, talk.filler(1 if quiz else 2))
            print(f"Recall of {budget} tokens: {right} of {len(talk.facts)} answers are right.")


@main.command()
@model_option("135M")
@seed_option
def prefill(model: str, seed: int) -> None:
    """Count the tokens that turns compute beyond their query and recalled text, after a pause."""
    talk = SmallTalk(seed)
    told = [line for fact in talk.facts for line in talk.telling(fact)]
    with serving(model, 1024) as server:
        bot = OurBot(server, [SYSTEM, *told], memory={"recall": 128, "summary": 64})
        extra, window_starts = [], set()
        for fact in talk.facts[:40]:
            server.wait_until_idle()
            body = {"uuid": bot.uuid, "query": fact.question, "max_length": 24}
            preview = server.call("POST", f"/sessions/{bot.uuid}/prompt", body)
            message = preview["text"].rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]
            own = len(server.call("POST", "/tokenize", {"content": message})["tokens"])
            reply = server.call("POST", "/chat", body)
            extra.append(reply["prompt_tokens"] - reply["cached_tokens"] - own)
            window_starts.add(preview["window_start"])
        assert server.call("GET", f"/sessions/{bot.uuid}/summary")["text"]
    # The first request's `max_length` is news to the service, and can change the window's start.
    print(f"{len(extra)} turns in {len(window_starts)} windows.")
    print(f"The first computed {extra[0]} more tokens, and the others at most {max(extra[1:])}.")


@main.command()
@model_option("1.7B")
@seed_option
@click.option("--instruction", default="")
def summary(model: str, seed: int, instruction: str) -> None:
    """Tell 3 facts in each of 4 windows, and count those that the rolling summary has kept."""
    talk = SmallTalk(seed)
    with serving(model, 1024, "--no-prefetch") as server:
        bot = OurBot(server, [SYSTEM], memory={"summary": 180, "instruction": instruction})
        path = f"/sessions/{bot.uuid}/summary"
        for count, fact in enumerate(talk.facts[:12], 1):
            _append(server, bot, talk.telling(fact) + talk.filler(2))
            if count % 3 == 0:
                server.wait_until_idle()
                click.echo(server.call("GET", path)["next"], err=True)
        _append(server, bot, talk.filler(8))
        server.wait_until_idle()
        written = server.call("GET", path)["next"]
        messages = server.call("GET", f"/sessions/{bot.uuid}")["messages"]
    covered = {each["content"] for each in messages if each["id"] <= written["through"]}
    told = [fact for fact in talk.facts if fact.statement in covered]
    kept = [fact for fact in told if fact.answer.lower() in written["text"].lower()]
    print("\n".join(fact.statement for fact in told), written["text"], sep="\n\n", end="\n\n")
    print(f"The summary names {len(kept)} of the {len(told)} facts that it covers.")


if __name__ == "__main__":
    main()
