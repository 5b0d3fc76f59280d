import random
from itertools import cycle, islice

import pytest

from sessions.engine.scheduler import MAX_SPECULATIVE_BATCH
from sessions.engine.speculative import PromptLookup
from tests.support.engine import result, submit, together
from tests.support.scripted import ScriptedBackend, hashing

PASSAGE = bytes(range(40, 120))
PROMPT = PASSAGE + b"\n" + PASSAGE[:1]


def quoting(tokens, adapter):
    return PASSAGE[(PASSAGE.find(tokens[-1]) + 1) % len(PASSAGE)]


def mostly_quoting(tokens, adapter):
    return {PASSAGE[0] + n: 0 for n in range(4)} | {quoting(tokens, adapter): 3.5}


def test_a_draft_continues_the_latest_of_the_longest_matches():
    rng = random.Random(0)
    for _ in range(500):
        tokens = rng.choices([0, 1, 70_000], k=rng.randrange(1, 60))
        limit = rng.randrange(6)
        matches = [
            (size, end)
            for size in range(2, limit + 2)
            for end in range(size, len(tokens))
            if tokens[end - size : end] == tokens[-size:]
        ]
        size, end = max(matches, default=(1, 0))
        assert PromptLookup().propose(tokens, limit) == tokens[end : end + size - 1]


def test_a_quotation_takes_few_steps_and_ends_exactly(start):
    engine = start(backend := ScriptedBackend(quoting), speculative_decoding=True)
    end = result(submit(engine, PROMPT, max_length=200))
    assert end.text.encode() == bytes(islice(cycle(PASSAGE), 1, 201))
    assert len(backend.steps) < 25
    assert max(len(chunks[0].tokens) for chunks, _ in backend.steps[1:]) == MAX_SPECULATIVE_BATCH


def test_a_stop_inside_a_draft_leaves_the_slot_fit_for_the_next_turn(start):
    engine = start(ScriptedBackend(quoting), speculative_decoding=True)
    end = result(submit(engine, PROMPT, stop=["XY"], max_length=200))
    assert (end.text.encode(), end.tokens) == (PASSAGE[1:48], 49)
    following = result(submit(engine, PROMPT + PASSAGE[1:50] + b"A", max_length=2))
    assert (following.text, following.cached_tokens) == ("BC", len(PROMPT) + 48)


@pytest.mark.parametrize("seed", range(5))
def test_seeded_text_is_the_same_with_and_without(start, seed):
    fields = {
        "seed": seed,
        "temperature": 1,
        "top_p": 1,
        "frequency_penalty": 0.01,
        "max_length": 300,
    }
    backends = ScriptedBackend(mostly_quoting), ScriptedBackend(mostly_quoting)
    drafted, plain = (
        result(submit(start(backend, speculative_decoding=on, kv_cache_disk=0), PROMPT, **fields))
        for backend, on in zip(backends, (True, False), strict=True)
    )
    assert drafted.text == plain.text
    assert len(backends[0].steps) < 0.9 * len(backends[1].steps)


def test_drafts_that_miss_back_off(start):
    def three_letters(tokens, adapter):
        return ord("a") + hashing(tokens, adapter) % 3

    engine = start(backend := ScriptedBackend(three_letters), speculative_decoding=True)
    result(submit(engine, max_length=500))
    assert 500 < backend.computed < 500 * 1.12


@pytest.mark.parametrize("requests, drafts", [(2, True), (4, False)])
def test_a_full_batch_drafts_nothing(start, requests, drafts):
    engine = start(backend := ScriptedBackend(quoting, slots=4), speculative_decoding=True)
    streams = together(backend, *[lambda: submit(engine, PROMPT, max_length=60)] * requests)
    assert len({result(stream).text for stream in streams}) == 1
    together_steps = [chunks for chunks, _ in backend.steps if len(chunks) == requests]
    assert any(chunk.outputs > 1 for chunks in together_steps for chunk in chunks) == drafts


def test_a_model_that_cannot_rewind_drafts_nothing(start):
    engine = start(backend := ScriptedBackend(quoting, can_rewind=False), speculative_decoding=True)
    result(submit(engine, PROMPT, max_length=60))
    assert sum(chunk.outputs for chunks, _ in backend.steps for chunk in chunks) == 60
    assert backend.computed == len(PROMPT) + 59


def test_drafting_ends_when_the_model_stops_rewinding(start):
    engine = start(backend := ScriptedBackend(mostly_quoting), speculative_decoding=True)
    backend.can_rewind = False
    end = result(submit(engine, PROMPT, temperature=1, top_p=1, seed=0, max_length=300))
    assert end.tokens == 300 and backend.computed < 2 * (len(PROMPT) + 300)


def test_a_sliding_window_keeps_drafting(start):
    plain = result(submit(start(ScriptedBackend(mostly_quoting)), PROMPT, max_length=200))
    engine = start(
        ScriptedBackend(mostly_quoting, sliding_window=16),
        speculative_decoding=True,
        kv_cache_disk=0,
    )
    end = result(submit(engine, PROMPT, max_length=200))
    assert end.text == plain.text and end.accepted > 0
