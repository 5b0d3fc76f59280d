"""Playing the scripted rooms, and judging each reply."""

import json
import random
import re
from collections import defaultdict
from collections.abc import Callable
from difflib import SequenceMatcher
from itertools import cycle, product

from benchmarks.replies.bots import OurBot, PeerBot, Said
from benchmarks.replies.script import Errand, Fact, Script, has_value
from benchmarks.servers import Json

CONTEXT = 2048
ROWS = {
    "copied": "facts copied",
    "again": "facts given again",
    "late": "facts copied after 100 turns",
    "changed": "corrected facts",
    "fresh": "small talk that repeats no earlier reply",
    "called": "right tool and arguments",
    "reported": "tool results reported",
    "uncalled": "small talk answered in words, beside tools",
    "recalled": "old facts recalled",
    "corrected": "old corrected facts recalled",
    "clean": "replies without markup or labels",
}
"""Each row is the share of its trials that went right."""

Scores = dict[str, list[bool]]

_RECALL_TOKENS = 256
_CHATTER_LINES = 140  # More than the context holds.
_MARKUP = re.compile(r'</?think>|</?tool|<\|\w|"(name|arguments|parameters)"\s*:')
_SAME_REPLY = 0.8  # The share of two replies' words that match, in order.
_SHORTEST_REPEAT = 4  # Words. "Thank you" may be said twice.


class Rooms:
    """Plays one script with one server's bot, and adds the verdicts to `scores`."""

    def __init__(
        self, script: Script, new_bot: Callable[..., OurBot | PeerBot], log: Callable[[str], None]
    ) -> None:
        self.scores: Scores = defaultdict(list)
        self._script = script
        self._new_bot = new_bot
        self._log = log
        self._people = cycle(script.people)
        speakers = "|".join([script.bot, *script.people, "user", "assistant"])
        self._label = re.compile(rf"^\W*({speakers})\W?:", re.I | re.M)

    def chat(self) -> None:
        """100 turns of facts and small talk, and then new facts and corrections."""
        script = self._script
        self._open()
        small_talk = cycle(script.small_talk)
        for number, fact in enumerate(script.facts):
            self._tell_and_ask("copied", fact, in_context=number % 4 == 3)
            self._make_small_talk(next(small_talk))
            self._make_small_talk(next(small_talk))
            earlier = script.facts[max(number - 1 - number % 2, 0)]
            self._ask_for("again", earlier, context=earlier.told if number % 4 == 0 else "")
            self._make_small_talk(next(small_talk))
        for number, fact in enumerate(script.late_facts):
            self._tell_and_ask("late", fact, in_context=number % 4 == 3)
        for fact in script.corrections:
            name = next(self._people)
            self._bot.hear((name, fact.told), *self._chatter(1, fact), (name, fact.corrected))
            self._ask_for("changed", fact, name)

    def tools(self) -> None:
        script = self._script
        self._open(tools=[{"type": "function", "function": tool} for tool in script.tools])
        for number, errand in enumerate(script.errands):
            said = self._ask(errand.request)
            is_right = [_is_call(call, errand) for call in said.calls] == [True]
            self._judge("called", is_right)
            said = self._report(said, errand.result if is_right else "Wrong request.")
            self._judge("reported", is_right and has_value(said.text, errand.answer))
            if number % 2:
                said = self._ask(script.small_talk[number])
                tries_call = said.calls or _MARKUP.search(said.text)
                self._judge("uncalled", bool(said.text.strip()) and not tries_call)
                self._report(said, "Wrong request.")

    def memory(self) -> None:
        """Facts that have left the context. Each question is undone, so trials are independent."""
        script = self._script
        self._open(recall=_RECALL_TOKENS)
        asked = [("recalled", fact, next(self._people)) for fact in script.old_facts]
        asked += [("corrected", fact, next(self._people)) for fact in script.corrections]
        for _, fact, name in asked:
            self._bot.hear((name, fact.told), *self._chatter(3, fact))
        for _, fact, name in asked[len(script.old_facts) :]:
            self._bot.hear((name, fact.corrected), *self._chatter(3, fact.corrected))
        self._bot.hear(*self._chatter(_CHATTER_LINES, "the rest"))
        for row, fact, name in asked:
            self._ask_for(row, fact, name)
            self._bot.undo()

    def plain(self) -> None:
        """With no setting at all."""
        self._open(brief=False)
        for riddle in self._script.riddles:
            self._ask(riddle)

    def _open(self, tools: list[Json] | None = None, recall: int = 0, brief: bool = True) -> None:
        self._bot = self._new_bot(brief=brief)
        self._bot.open(self._script.persona, tools or [], recall)
        self._replies: list[list[str]] = []

    def _chatter(self, count: int, seed: object) -> list[tuple[str, str]]:
        script, chance = self._script, random.Random(str(seed))
        lines = chance.choices(list(product(script.chatter, script.topics)), k=count)
        return [(chance.choice(script.people), line.format(topic)) for line, topic in lines]

    def _tell_and_ask(self, row: str, fact: Fact, *, in_context: bool) -> None:
        if not in_context:
            self._bot.hear((next(self._people), fact.told))
        self._ask_for(row, fact, context=fact.told if in_context else "")

    def _ask_for(self, row: str, fact: Fact, name: str = "", context: str = "") -> None:
        self._judge(row, fact.is_in(self._ask(fact.question, name, context).text))

    def _make_small_talk(self, line: str) -> None:
        self._ask(line)
        *earlier, words = self._replies
        is_repeat = len(words) >= _SHORTEST_REPEAT and any(
            SequenceMatcher(None, words, other).ratio() >= _SAME_REPLY for other in earlier
        )
        self._judge("fresh", bool(words) and not is_repeat)

    def _ask(self, line: str, name: str = "", context: str = "") -> Said:
        name, text = name or next(self._people), f"{self._script.bot}, {line}"
        self._log(f"{name}: {text}")
        return self._post(self._bot.answer(name, text, context))

    def _report(self, said: Said, result: str) -> Said:
        """Answer the calls. A model may call tools without end, so the second round is the last."""
        for choice in ("auto", "none"):
            if said.calls:
                said = self._post(self._bot.report(said.calls, result, choice))
        return said

    def _post(self, said: Said) -> Said:
        self._log(f"    {said.text!r} {[call['function'] for call in said.calls] or ''}")
        self._replies.append(re.findall(r"\w+", said.text.lower()))
        if said.text.strip():
            self._judge("clean", not (_MARKUP.search(said.text) or self._label.search(said.text)))
        return said

    def _judge(self, row: str, is_right: bool) -> None:
        self.scores[row].append(is_right)
        if not is_right:
            self._log(f"    WRONG: {ROWS[row]}")


def _is_call(call: Json, errand: Errand) -> bool:
    function = call["function"]
    try:
        arguments = json.loads(function["arguments"].lower())
    except ValueError:
        return False
    wanted = json.loads(json.dumps(errand.arguments).lower())
    return function["name"] == errand.tool and arguments == wanted
