"""The lines of the scripted rooms. A language model wrote them.

Defaults are tuned on `tuning.toml`. The figures in the docs come from `held-out.toml`.
"""

import re
import tomllib
from pathlib import Path

from pydantic import BaseModel

from benchmarks.servers import Json

HALVES = ("tuning", "held-out")


class Fact(BaseModel):
    """Something that the bot is told, and then asked for."""

    told: str
    question: str
    answer: str
    corrected: str = ""
    """A later line that replaces the value `outdated` by `answer`."""
    outdated: str = ""

    def is_in(self, reply: str) -> bool:
        """A reply that names both values of a corrected fact is wrong."""
        return has_value(reply, self.answer) and not has_value(reply, self.outdated)


class Errand(BaseModel):
    """A request that takes one tool call, and a value in the call's result that answers it."""

    request: str
    tool: str
    arguments: Json
    result: str
    answer: str


class Script(BaseModel):
    """One half of the lines."""

    bot: str
    persona: str
    people: list[str]
    small_talk: list[str]
    riddles: list[str]
    """Asked with no setting at all, so that a model which thinks by default does."""
    facts: list[Fact]
    late_facts: list[Fact]
    old_facts: list[Fact]
    corrections: list[Fact]
    chatter: list[str]
    """Lines between the people, each with `{}` for one of `topics`."""
    topics: list[str]
    tools: list[Json]
    errands: list[Errand]


def read_script(half: str) -> Script:
    return Script(**tomllib.loads(Path(__file__).with_name(f"{half}.toml").read_text()))


def has_value(reply: str, value: str) -> bool:
    """`value` lists its spellings between bars. 11:11 is not in 11:111, nor 4 in 4.5."""
    spellings = "|".join(map(re.escape, value.split("|")))
    return bool(value and re.search(rf"(?<!\w)(?:{spellings})(?![\d]|[.:]\d)", reply, re.I))
