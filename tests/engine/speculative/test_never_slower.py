"""The choice of drafts, on a clock that only the scripted forward passes move."""

import random

import pytest

from tests.support.engine import cold, result, submit, text, together
from tests.support.scripted import ScriptedBackend, hashing, with_draft

HARDWARE = {
    "a card": lambda tokens: 1 + 0.01 * tokens,
    "a slow CPU": lambda tokens: max(1, 0.5 + 0.25 * tokens),
    "no gain from batches": lambda tokens: tokens,
    "a cliff": lambda tokens: 1 if tokens <= 3 else 3 + 0.1 * tokens,
}


def agreeing(share):
    def model(tokens, adapter):
        is_right = random.Random(bytes(tokens[-9:])).random() < share
        return hashing(tokens, adapter) if is_right else ord("?")

    return model


@pytest.fixture
def speed_up(start, monkeypatch):
    """Times replies with and without speculative decoding. Each pass varies by a few percent."""
    now = [0.0]
    monkeypatch.setattr("sessions.engine.speculative.costs.clock", lambda: now[0])

    def timed(backend, cost, scale):
        forward, noise = backend.forward, random.Random(0)

        def timed_forward(chunks, *adapter):
            tokens = sum(len(chunk.tokens) for chunk in chunks)
            now[0] += scale * cost(tokens) * noise.uniform(0.97, 1.03)
            return forward(chunks, *adapter)

        backend.forward = timed_forward
        return backend

    def speed_up(hardware, share, streams=1, prompt=b"?", length=600, **cache):
        seconds = []
        for is_on in (False, True):
            backend = target = timed(ScriptedBackend(**cache), HARDWARE[hardware], 1)
            if is_on:
                draft = timed(ScriptedBackend(agreeing(share)), HARDWARE[hardware], 0.1)
                backend = with_draft(target, draft)
            engine = start(backend, speculative_decoding=is_on, kv_cache_disk=0)
            monkeypatch.setattr(engine, "maintain", lambda is_idle: None)
            began, prompts = now[0], [prompt + bytes([n]) for n in range(streams)]
            asking = [lambda p=p, e=engine: submit(e, p, max_length=length) for p in prompts]
            texts = [result(stream).text for stream in together(target, *asking)]
            seconds.append(now[0] - began)
        assert texts[0] == cold(prompts[0], length)
        return seconds[0] / seconds[1]

    return speed_up


@pytest.mark.parametrize("hardware", HARDWARE)
@pytest.mark.parametrize("share, streams", [(0, 1), (0.3, 1), (0.7, 4)])
def test_drafts_that_cannot_pay_cost_under_three_percent(speed_up, hardware, share, streams):
    assert speed_up(hardware, share, streams) > 0.97


@pytest.mark.parametrize(
    "hardware, least", [("a card", 2.1), ("a slow CPU", 1.5), ("a cliff", 1.8)]
)
def test_a_good_draft_model_gains_about_what_the_best_fixed_length_would(speed_up, hardware, least):
    assert speed_up(hardware, 0.8) > least


def test_a_full_batch_drafts_where_that_is_cheap(speed_up):
    assert speed_up("a card", 0.8, streams=4, length=300) > 1.8


@pytest.mark.parametrize("rollback, share, least", [(3, 0.8, 1.8), (0, 0.8, 1.3), (0, 0.3, 0.97)])
def test_recurrent_state(speed_up, rollback, share, least):
    assert speed_up("a card", share, can_rewind=False, rollback=rollback) > least


def test_a_short_reply_does_not_wait_for_the_draft_models_long_prefill(speed_up):
    assert speed_up("a slow CPU", 0.8, prompt=text("long", 3000), length=30) > 0.97
