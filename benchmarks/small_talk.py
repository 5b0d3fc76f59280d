"""Generated conversations in which a user mentions facts about their life, among small talk."""

import random
from itertools import product
from typing import NamedTuple

from benchmarks.servers import Json

_NAMES = "Biscuit Marlowe Tamsin Orville Juniper Casimir Wilbur Odette Barnaby Thea Lucian Pepper"
_PLACES = "Lisbon Glasgow Tallinn Nairobi Osaka Denver Palermo Krakow Quebec Valencia Hobart Cusco"
_COLOURS = "purple orange turquoise yellow crimson silver maroon beige pink green"
_JOBS = "plumber dentist pilot baker florist translator geologist tailor midwife locksmith"
_FOODS = "lasagne goulash paella ramen falafel risotto tacos dumplings moussaka pancakes"
_RELATIVES = "sister brother mother father aunt uncle cousin niece grandmother neighbour"

# Subjects, values, two ways to tell the fact, and the question. Each relative has three facts.
_KINDS = [
    (
        "cat dog parrot rabbit hamster tortoise goldfish pony ferret gecko",
        _NAMES,
        ["We finally got a {} and named it {}.", "By the way, my {} is called {}."],
        "What is my {}'s name?",
    ),
    (
        _RELATIVES,
        _PLACES,
        ["My {} moved to {} last spring.", "I just phoned my {}, who lives in {}."],
        "Which city does my {} live in?",
    ),
    (
        "car bicycle sofa tent umbrella suitcase kettle raincoat kayak guitar",
        _COLOURS,
        ["I bought a new {} today, a {} one.", "I still love my {}, even though it is {}."],
        "What colour is my {}?",
    ),
    (
        _RELATIVES,
        _JOBS,
        ["My {} works as a {} these days.", "Did I mention that my {} is a {}?"],
        "What is my {}'s job?",
    ),
    (
        _RELATIVES,
        _FOODS,
        ["My {} would eat {} every day.", "Nothing makes my {} happier than {} for dinner."],
        "What food does my {} like best?",
    ),
]
_REMARKS = [
    "I spent the whole {time} on {topic}.",
    "Do you have any tips about {topic}?",
    "Someone at work kept talking about {topic} this {time}.",
    "I am not sure that I like {topic} any more.",
    "What is the best way to get better at {topic}?",
]
_RESPONSES = [
    "That sounds like a full {time}. A little {topic} each week goes a long way.",
    "Many people feel that way about {topic}. Start small, and see how it goes.",
    "I would give {topic} another {time} before you decide.",
]
_TOPICS = "gardening chess running painting baking knitting swimming reading cleaning singing"
_TIMES = "morning afternoon evening weekend"
_ACKNOWLEDGEMENTS = ["Good to know!", "How nice.", "Thanks for telling me.", "Oh, really?"]


class Fact(NamedTuple):
    statement: str
    question: str
    answer: str


class SmallTalk:
    """A seeded source of 50 facts, and of exchanges that hold none."""

    def __init__(self, seed: int) -> None:
        self._random = chance = random.Random(seed)
        self.facts = []
        for subjects, values, statements, question in _KINDS:
            for subject, value in zip(
                subjects.split(), chance.sample(values.split(), 10), strict=True
            ):
                statement = chance.choice(statements).format(subject, value)
                self.facts.append(Fact(statement, question.format(subject), value))
        chance.shuffle(self.facts)

    def telling(self, fact: Fact) -> list[Json]:
        return _exchange(fact.statement, self._random.choice(_ACKNOWLEDGEMENTS))

    def filler(self, exchanges: int = 1) -> list[Json]:
        messages = []
        for _ in range(exchanges):
            topic, time = self._random.choice(list(product(_TOPICS.split(), _TIMES.split())))
            texts = (self._random.choice(each) for each in (_REMARKS, _RESPONSES))
            messages += _exchange(*(text.format(topic=topic, time=time) for text in texts))
        return messages


def _exchange(query: str, reply: str) -> list[Json]:
    return [{"role": "user", "content": query}, {"role": "assistant", "content": reply}]
