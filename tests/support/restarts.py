"""Bots that talk through the service while its llama-server is killed and started again."""

import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support.llama_server import LlamaServer
from tests.support.server import Server, events, eventually, free_port

# A model with random weights says bytes that are no text, on which llama-server may fail.
LETTERS = "root ::= [a-z]{300}"


def hold_conversations_through_kills(folder, model, *, bots, kills):
    """The bots send no idempotency key, and ask again only after an error."""
    port, over, outcomes = free_port(), threading.Event(), []

    def start():
        return LlamaServer(folder / "llama", model, slots=2, port=port)

    def talk(number):
        uuid, heard = server.put(uuid=f"bot{number}", messages=[])["uuid"], []
        while not over.is_set():
            query, stream = f"turn {len(heard)}", bool(number % 2)
            body = {"uuid": uuid, "query": query, "max_length": 100, "grammar": LETTERS}
            response = server.http.post("/chat", json=body | {"stream": stream})
            *deltas, last = (
                events(response) if stream and response.is_success else [response.json()]
            )
            outcomes.append(last.get("error", "answered"))
            if "error" not in last:
                assert not stream or "".join(each["delta"] for each in deltas) == last["text"]
                heard += [query, last["text"]]
        return uuid, heard

    def wait_for_turns():
        goal = outcomes.count("answered") + bots
        eventually(lambda: outcomes.count("answered") >= goal or any(t.done() for t in talks))

    llama = start()
    try:
        with (
            Server(folder, "-m", model, "--upstream", f"127.0.0.1:{port}") as server,
            ThreadPoolExecutor(bots) as pool,
        ):
            talks = [pool.submit(talk, number) for number in range(bots)]
            try:
                for _ in range(kills):
                    wait_for_turns()
                    llama.stop(signal.SIGKILL)
                    llama.http.close()
                    llama = start()
                wait_for_turns()
            finally:
                over.set()
            for uuid, heard in (each.result() for each in talks):
                stored = server.get(f"/sessions/{uuid}")["messages"]
                assert [message["content"] for message in stored[1:]] == heard
    finally:
        llama.stop(signal.SIGKILL)
    counts = Counter(outcomes)
    assert set(counts) <= {"answered", "upstream_failed"}
    return counts
