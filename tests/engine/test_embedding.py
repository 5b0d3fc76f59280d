"""Batches, turns and limits of embedding requests, on a fake model."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest

from sessions.backends.embedding.base import Frame
from sessions.engine.embedding import BATCH_SECONDS, EmbeddingEngine
from sessions.engine.thread import EngineThread
from sessions.errors import Busy, ClientDisconnected, SessionsError, TooLarge, Unsupported
from sessions.web.api.openai import cl100k
from sessions.web.api.openai.embedding_inputs import InputReader
from tests.support.server import eventually

pytestmark = pytest.mark.usefixtures("tiktoken_cache")


class FakeEmbedder:
    """An input's vector is its first token."""

    max_tokens = 1000
    frame = Frame([], [])
    dimensions = 1
    batch_size = 100
    is_closed = False

    def __init__(self):
        self.batches = []
        self.during_batch = lambda batch: None

    def tokenize(self, text):
        return [1] * len(text.strip())

    def embed(self, batch):
        self.batches.append(batch)
        self.during_batch(batch)
        return np.array([tokens[:1] for tokens in batch], np.float32)

    def close(self):
        self.is_closed = True


def connected():
    pass


@pytest.fixture
def engine():
    with (
        closing(EngineThread()) as thread,
        closing(EmbeddingEngine(FakeEmbedder(), thread)) as engine,
    ):
        yield engine


def test_batches_are_bounded_and_run_on_the_engine_thread(engine):
    threads = set()
    engine.embedder.during_batch = lambda batch: threads.add(threading.current_thread().name)
    tokens = [[number] * (1 + number % 150) for number in range(500)]
    assert engine.embed(tokens, "a", connected)[:, 0].tolist() == list(range(500))
    assert threads == {"engine"}
    for batch in engine.embedder.batches:
        assert len(batch) == 1 or len(batch) * max(map(len, batch)) <= 100


@pytest.mark.parametrize(("tokens_in_time", "settles_at"), [(10.5, 10), (70.5, 64)])
def test_the_batch_size_follows_the_models_speed(engine, monkeypatch, tokens_in_time, settles_at):
    class Clock:
        def monotonic():
            return sum(map(len, engine.embedder.batches)) * BATCH_SECONDS / tokens_in_time

    monkeypatch.setattr("sessions.engine.embedding.time", Clock)
    engine.embed([[1]] * 500, "a", connected)
    assert len(engine.embedder.batches[4]) == settles_at


def test_a_second_key_does_not_wait_behind_the_first_keys_requests(engine):
    gate = threading.Event()
    engine.embedder.during_batch = lambda batch: gate.wait()
    waiting = engine._jobs
    with ThreadPoolExecutor(4) as pool:
        for _ in range(3):
            pool.submit(engine.embed, [[1] * 100] * 5, "a", connected)
        eventually(lambda: waiting.count("a") == 3)
        pool.submit(engine.embed, [[2]], "b", connected)
        eventually(lambda: waiting.count("b"))
        gate.set()
    assert [batch[0][0] for batch in engine.embedder.batches] == [1, 2] + [1] * 14


def test_a_disconnect_ends_the_work_after_the_running_batch(engine):
    gate = threading.Event()
    engine.embedder.during_batch = lambda batch: gate.wait()

    def raise_if_dropped():
        if engine.embedder.batches:
            raise ClientDisconnected

    with pytest.raises(ClientDisconnected):
        engine.embed([[1] * 100] * 5, "a", raise_if_dropped)
    gate.set()
    engine.embed([[2]], "a", connected)
    assert [batch[0][0] for batch in engine.embedder.batches] == [1, 2]


def test_a_failed_batch_fails_only_its_request(engine):
    engine.embedder.during_batch = lambda batch: 1 / batch[0][0]
    with pytest.raises(ZeroDivisionError):
        engine.embed([[0]], "a", connected)
    assert engine.embed([[3]], "a", connected).tolist() == [[3]]


def test_closing_frees_the_model_and_refuses_requests(engine):
    engine.close()
    assert engine.embedder.is_closed
    with pytest.raises(Busy, match="stopping"):
        engine.embed([[1]], "a", connected)


def test_a_request_goes_on_during_the_grace_period_only(engine):
    engine.stop(600)
    assert len(engine.embed([[1]], "a", connected)) == 1
    engine.embedder.during_batch = lambda batch: engine.stop()
    with pytest.raises(Busy, match="stopping"):
        engine.embed([[1] * 100] * 5, "a", connected)
    assert len(engine.embedder.batches) == 2


def test_a_vector_that_is_not_a_number_is_an_error(engine):
    with pytest.raises(SessionsError, match="not finite"):
        engine.embed([[float("nan")]], "a", connected)


@pytest.mark.parametrize(
    ("text", "limit"),
    [("x" * 1000, "1000000 tokens"), ("x".ljust(60_000), "16000000 characters")],
    ids=["tokens", "characters"],
)
def test_tokenizing_stops_at_the_limit_for_a_request(text, limit):
    texts = iter([text] * 2048)
    with pytest.raises(TooLarge, match=limit):
        InputReader(FakeEmbedder(), connected, truncates=False).from_texts(texts)
    assert len(list(texts)) > 1000


def test_cl100k_drops_a_character_that_was_cut():
    tokens = [6600, 2448, 24352, 28584]
    assert cl100k.decode(tokens) == "Grüße 🙂"
    assert cl100k.decode([127, *tokens]) == "Grüße 🙂"  # 127 is the first byte of "ü".


def test_a_server_that_cannot_get_cl100k_says_what_to_do(monkeypatch):
    monkeypatch.setattr("tiktoken.get_encoding", Mock(side_effect=ConnectionError))
    with pytest.raises(Unsupported, match="TIKTOKEN_CACHE_DIR"):
        cl100k.decode([0])
