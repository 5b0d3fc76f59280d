"""The time to the first text in conversations with a picture, beside llama-server."""

import random
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from operator import methodcaller
from statistics import median

from benchmarks.chat_peers import ChatServer
from benchmarks.harness import Harness
from benchmarks.quantised import projector, quantised
from benchmarks.results import Result
from benchmarks.servers import SAMPLING, Json, OurServer
from tests.support.pictures import SMOLVLM, drawn, encoded

_LENGTH = 8
_PAUSE_SECONDS = 5
_ROWS = (
    "First text with a new picture",
    "… of the next turn",
    "… after a restart",
    "… 5 s after a picture was appended",
)


class _Ours:
    def __init__(self, server: OurServer) -> None:
        self.server, self._uuid = server, server.bot([]).uuid

    def append(self, picture: str) -> None:
        body = {"messages": [{"role": "user", "images": [picture]}]}
        self.server.call("POST", f"/sessions/{self._uuid}/messages", body)

    def say(self, query: str, *images: str) -> float:
        body = {"uuid": self._uuid, "query": query, "images": images, "max_length": _LENGTH}
        began, text_of = time.perf_counter(), methodcaller("get", "delta")
        return self.server.stream("/chat", body | SAMPLING, text_of, began)[1][0]

    def restart(self) -> float:
        """Returns the seconds that count towards the next turn."""
        self.server.stop()
        self.server.start()
        return 0


class _Peer:
    def __init__(self, server: ChatServer) -> None:
        self.server, self._messages = server, list[Json]()

    def append(self, picture: str) -> None:
        self._messages.append({"role": "user", "content": [_part(picture)]})

    def say(self, query: str, *images: str) -> float:
        parts = [*map(_part, images), {"type": "text", "text": query}]
        self._messages.append({"role": "user", "content": parts})
        body = {"messages": self._messages, "max_tokens": _LENGTH, "id_slot": 0} | SAMPLING
        text, arrivals, _ = self.server.stream(
            "/v1/chat/completions", body, _delta_of, time.perf_counter()
        )
        self._messages.append({"role": "assistant", "content": text})
        return arrivals[0]

    def restart(self) -> float:
        if saves := self.server.saves_slots:
            self.server.call("POST", "/slots/0?action=save", {"filename": "slot"})
        self.server.stop()
        self.server.start()
        began = time.perf_counter()
        if saves:
            self.server.call("POST", "/slots/0?action=restore", {"filename": "slot"})
        return time.perf_counter() - began


def pictures(harness: Harness) -> Iterator[Result]:
    harness = harness.with_model(quantised(SMOLVLM, "Q8_0"))
    flags = ("--mmproj", projector(SMOLVLM))
    peer = partial(ChatServer, harness.peer, harness.gguf, 4096, 4, *flags)
    servers = [harness.ours(4096, 4, *flags), peer(), peer("--slot-save-path", harness.folder())]
    clients = [_Ours, _Peer, _Peer]
    seeds = count()
    times: list[list[list[float]]] = [[] for _ in servers]
    with ExitStack() as running:
        for server in servers:
            running.enter_context(server)
        for round in range(harness.long_rounds):
            photos = [_photo(next(seeds)) for _ in range(2)]
            for side in sorted(range(len(servers)), reverse=bool(round % 2)):
                times[side].append(_measure(partial(clients[side], servers[side]), *photos))
    for row, name in enumerate(_ROWS):
        ours, *peers = ([1000 * each[row] for each in side] for side in times)
        ratios = [[b / a for a, b in zip(ours, side, strict=True)] for side in peers]
        yield Result(name, "ms", [*map(median, [ours, *peers])], ratios).with_best_peer()


def _measure(new_client: partial, photo: str, appended: str) -> list[float]:
    client = new_client()
    client.server.wait_until_idle()
    first = client.say("What is in this picture?", photo)
    client.server.wait_until_idle()
    following = client.say("Which colour is it?")
    client.server.wait_until_idle()
    restarted = client.restart() + client.say("And what is behind it?")
    client = new_client()
    client.append(appended)
    time.sleep(_PAUSE_SECONDS)
    times = [first, following, restarted, client.say("What is in this picture?")]
    client.server.wait_until_idle()
    return times


def _photo(seed: int) -> str:
    colour = tuple(random.Random(seed).randbytes(3))
    return f"data:image/jpeg;base64,{encoded(drawn(colour, (1280, 960)), 'JPEG')}"


def _part(picture: str) -> Json:
    return {"type": "image_url", "image_url": {"url": picture}}


def _delta_of(event: Json) -> str | None:
    return next((choice["delta"].get("content") for choice in event.get("choices", ())), None)
