"""A bot: one client that works on a few conversations, and keeps a model of them."""

import random
from collections import defaultdict
from itertools import count

from tests.support.soak.client import Client, Request
from tests.support.soak.model import Message, Model
from tests.support.soak.words import new_word


class Bot:
    """Bots with the same `number` are twins: they use the same uuids and idempotency keys."""

    def __init__(self, server, owner, number, seed, hang_up_rate=0.1):
        self.owner = owner
        self.chance = random.Random(f"{seed} {owner} {number}")
        self.client = Client(server, owner, self.chance, hang_up_rate)
        self.counts = self.client.counts
        self.model = Model()
        self.uuids = [f"bot{number}-{letter}" for letter in "abc"]
        self.twin = None
        self.last_word = self.last_response = "none"
        """For the twin, who must not find them."""
        self.acknowledged = defaultdict(list)
        """By uuid, the requests whose idempotency keys the server must still know."""
        self._keys = (f"{number}-{n}" for n in count())

    def text(self):
        words = [new_word(self.chance) for _ in range(self.chance.randint(1, 4))]
        self.last_word = words[0]
        return " ".join(words)

    def unstored_text(self):
        """Long enough for its KV cache to be worth a file."""
        words = [new_word(self.chance) for _ in range(self.chance.choice([1, 17]))]
        self.model.unstored.update(words)
        return " ".join(words)

    def model_name(self):
        return self.chance.choice(["first", "first", "second"])

    def keyed(self, method, path, body=None):
        return Request(method, path, body, next(self._keys))

    def change(self, uuid, request):
        """Send a request with an idempotency key until it is acknowledged."""
        answer = self.client.insist(request)
        self.acknowledged[uuid].append(request)
        return answer

    def get(self, path, expect=(200,)):
        return self.client.insist(Request("GET", path), expect)

    def search(self, word):
        """The uuids of the conversations that hold the word."""
        return {found["uuid"] for found in self.get(f"/sessions?q={word}").body["sessions"]}

    def read(self, uuid):
        """The stored messages, or None if there is no such conversation."""
        answer = self.get(f"/sessions/{uuid}", expect=(200, 404))
        if answer.status == 404:
            return None
        return [Message.from_json(message) for message in answer.body["messages"]]

    def check(self, uuid):
        self.model.check(uuid, self.read(uuid))
