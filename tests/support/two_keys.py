"""A server with two API keys, and turns that run beside a test."""

import json

from tests.support.server import Server, eventually, response_on

ANN = {"Authorization": "Bearer secret-of-ann"}
BOB = {"Authorization": "Bearer secret-of-bob"}
ENDLESS = {"query": "FOREVER", "max_length": 0}


class TwoKeyServer(Server):
    """Its requests are Ann's, unless they have the headers `BOB`."""

    def __init__(self, folder, *flags, **options):
        keys = ["--api-key", "ann=secret-of-ann", "--api-key", "bob=secret-of-bob"]
        super().__init__(folder, *keys, *flags, **options)
        self.http.headers.update(ANN)

    def send(self, path, body, method="POST", headers=None):
        return super().send(path, body, method, ANN | (headers or {}))

    def post(self, uuid, action, key=None, **body):
        return self.http.post(f"/sessions/{uuid}/{action}", json=body, headers=keyed_by(key))

    def live(self, uuid=None, headers=None, **params):
        return self._ok(self.http.get("/live", params={"uuid": uuid, **params}, headers=headers))

    def turn(self, uuid, until, index=0):
        """The turn at this place in the queue, once `until` holds for it."""
        return eventually(
            lambda: next(filter(until, self.live(uuid)["turns"][index : index + 1]), None), 20
        )

    def start(self, uuid, key=None, path="/chat", **body):
        """Send a turn, and return its socket once the server lists it."""
        place = len(self.live(uuid)["turns"])
        connection = self.send(path, {"uuid": uuid, **body}, headers=keyed_by(key))
        self.turn(uuid, lambda turn: place or turn["text"] or turn["reasoning"], place)
        return connection

    def wait_for_queue(self, count):
        eventually(lambda: f"sessions_waiting {count}.0" in self.http.get("/metrics").text, 20)


def keyed_by(key):
    return {"Idempotency-Key": key} if key else {}


def answer_on(connection):
    return json.load(response_on(connection))
