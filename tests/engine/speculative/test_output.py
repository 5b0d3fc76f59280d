"""Whatever drafts and whatever the model's cache, the output is that of plain decoding."""

import random
from collections import Counter
from itertools import cycle, islice

import numpy as np
import pytest

from sessions.engine.kv_cache.key import pack_tokens
from sessions.engine.speculative.drafts import MAX_DRAFT
from sessions.engine.speculative.lookup import longest_match
from tests.support.engine import result, submit, together
from tests.support.scripted import ByteTokenizer, ScriptedBackend, hashing, with_draft

pytestmark = pytest.mark.usefixtures("cheap_drafts")

PASSAGE = bytes(range(40, 120))
PROMPT = PASSAGE + b"\n" + PASSAGE[:1]
CACHES = {
    "full": {},
    "sliding": {"sliding_window": 16},
    "recurrent": {"can_rewind": False},
    "rollback": {"can_rewind": False, "rollback": 3},
}
FEATURES = {
    "plain": {},
    "stop": {"stop": ["XY", "pq"]},
    "regex": {"regex": "[(-w]{9}fixed text[(-w]{30}the end"},
    "adapter": {"lora": "a"},
    "logprobs": {"logprobs": 3},
    "sampled": {"temperature": 1, "top_p": 1, "seed": 1, "frequency_penalty": 0.01},
    "xtc and dry": {"temperature": 1, "seed": 2, "xtc_probability": 0.1, "dry_multiplier": 0.01},
}


def quoting(tokens, adapter):
    return PASSAGE[(PASSAGE.find(tokens[-1]) + 1) % len(PASSAGE)]


def mostly_quoting(tokens, adapter):
    """Where it strays depends on all that is in its slot."""
    stray = hashing(tokens, adapter)
    return {quoting(tokens, adapter): 3.5, stray - 50: 4 if stray < ord("e") else 1}


def test_the_latest_of_the_longest_matches_is_found():
    rng = random.Random(0)
    for _ in range(500):
        tokens = rng.choices([0, 1, 70_000], [9, 1, 1], k=rng.randrange(1, 60))
        matches = [
            (size, end)
            for size in range(2, 17)
            for end in range(size, len(tokens))
            if tokens[end - size : end] == tokens[-size:]
        ]
        assert longest_match(pack_tokens(tokens))[::-1] == max(
            matches, default=(0, len(tokens) - 1)
        )


@pytest.mark.parametrize("cache", CACHES.values(), ids=CACHES)
def test_a_quotation_takes_few_steps_and_ends_exactly(start, cache):
    engine = start(backend := ScriptedBackend(quoting, **cache), speculative_decoding=True)
    end = result(submit(engine, PROMPT, max_length=200))
    assert end.text.encode() == bytes(islice(cycle(PASSAGE), 1, 201))
    assert len(backend.steps) < 25
    assert max(len(chunks[0].tokens) for chunks, _ in backend.steps[2:]) == MAX_DRAFT + 1


def test_a_stop_inside_a_draft_leaves_the_slot_fit_for_the_next_turn(start):
    engine = start(ScriptedBackend(quoting), speculative_decoding=True)
    end = result(submit(engine, PROMPT, stop=["XY"], max_length=200))
    assert (end.text.encode(), end.tokens) == (PASSAGE[1:48], 49)
    following = result(submit(engine, PROMPT + PASSAGE[1:50] + b"A", max_length=2))
    assert (following.text, following.cached_tokens) == ("BC", len(PROMPT) + 48)


@pytest.mark.parametrize("draft", [None, *CACHES.values()], ids=["lookup", *CACHES])
@pytest.mark.parametrize("cache", CACHES.values(), ids=CACHES)
def test_every_feature_gives_the_same_alone_and_in_one_batch(start, cache, draft, caplog):
    backend = target = ScriptedBackend(mostly_quoting, slots=8, adapters="a", **cache)
    if draft is not None:
        backend = with_draft(target, model := ScriptedBackend(quoting, slots=8, **draft))
    drafting = start(backend, speculative_decoding=True, kv_cache_disk=0)
    plain = start(ScriptedBackend(mostly_quoting, adapters="a"), kv_cache_disk=0)
    asking = [
        lambda e=drafting, f=f: submit(e, PROMPT, max_length=60, **f) for f in FEATURES.values()
    ]
    streams = together(target, *asking)
    for ask, in_batch in zip(asking, list(map(result, streams)), strict=True):
        alone, expected = result(ask()), result(ask(plain))
        for end in (alone, in_batch):
            assert (end.ids, end.text, end.reason) == (expected.ids, expected.text, expected.reason)
            assert end.logprobs == expected.logprobs
        assert alone.accepted > 0
    assert not target.wrong_checkpoints and "failed" not in caplog.text
    assert draft is None or (model.computed and not model.wrong_checkpoints)


def test_the_distribution_is_the_models_whatever_the_draft_model_prefers(start):
    chances = np.array([[0.6, 0.3, 0.1], [0.2, 0.2, 0.6], [0.45, 0.1, 0.45]])

    def chain(tokens, adapter):
        return dict(enumerate(np.log(chances[tokens[-1]])))

    backend = with_draft(ScriptedBackend(chain), ScriptedBackend(lambda tokens, adapter: 0))
    engine, pairs, accepted = start(backend, speculative_decoding=True), Counter(), 0
    for seed in range(30):
        end = result(submit(engine, [0], temperature=1, top_p=1, seed=seed, max_length=100))
        pairs.update(zip([0, *end.ids], end.ids, strict=False))
        accepted += end.accepted
    seen = np.array([[pairs[a, b] for b in range(3)] for a in range(3)])
    expected = chances * seen.sum(axis=1, keepdims=True)
    assert accepted > 600
    assert ((seen - expected) ** 2 / expected).sum() < 22.5  # χ², 6 degrees of freedom, p = 0.001.


@pytest.mark.parametrize("larger", ["target", "draft"])
def test_vocabularies_may_differ_in_their_padding(start, larger):
    def padding_first(tokens, adapter):
        return {len(ByteTokenizer()): 9, ord("a"): 1}

    def letter(tokens, adapter):
        assert max(tokens) < len(ByteTokenizer())
        return ord("a")

    padded = ScriptedBackend(padding_first, ByteTokenizer(["pad"]))
    pair = [padded, ScriptedBackend(letter)][:: 1 if larger == "target" else -1]
    engine = start(with_draft(*pair), speculative_decoding=True)
    end = result(submit(engine, logit_bias={259: -1.0}))
    assert end.text == ("pad" if larger == "target" else "a") * 20 and end.drafted


def test_a_recurrent_model_without_checkpoints_drafts_only_what_it_can_take_back(start):
    backend = ScriptedBackend(mostly_quoting, can_rewind=False, rollback=2)
    engine = start(backend, speculative_decoding=True, checkpoint_ram=0)
    end = result(submit(engine, PROMPT, max_length=100))
    assert 0 < end.accepted < end.drafted
    assert backend.computed == len(PROMPT) + 99 + end.drafted - end.accepted


def test_a_draft_model_that_fails_costs_no_reply(start, caplog):
    def fails_later(tokens, adapter):
        assert len(tokens) < 20
        return hashing(tokens, adapter)

    backend = with_draft(ScriptedBackend(), ScriptedBackend(fails_later))
    expected = result(submit(start(ScriptedBackend()), max_length=40))
    end = result(submit(start(backend, speculative_decoding=True), max_length=40))
    assert end.text == expected.text and end.accepted
    assert caplog.text.count("The draft model failed") == 1
