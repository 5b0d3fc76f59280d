from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from sessions.engine.base import Request
from sessions.engine.sampling.filters import top_indexes
from sessions.engine.sampling.penalties import Dry
from sessions.engine.sampling.sampler import Sampler
from sessions.errors import InvalidRequest
from sessions.params.sampling import SamplingParams
from tests.support.scripted import EOS, IM_END, ByteTokenizer

TOKENIZER = ByteTokenizer()
PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}


class Picker(Sampler):
    def pick(self, row):
        return self.draw(self.candidates(row))


def sampler(prompt=(0,), **fields):
    request = Request(prompt, SamplingParams(**PLAIN | fields))
    return Picker(request.params, TOKENIZER, prompt, request.seed)


def logits(scores):
    row = np.full(len(TOKENIZER), -1000, np.float32)
    row[list(scores)] = list(scores.values())
    return row


def probabilities(sampler, row):
    candidates, dense = sampler.candidates(row.copy()), np.zeros(row.size)
    dense[candidates.ids] = candidates.probabilities()
    return dense


@given(
    seed=st.integers(0, 10**6),
    size=st.sampled_from([300, 49152]),
    temperature=st.sampled_from([0.3, 1.0, 1.7]),
    top_k=st.sampled_from([0, 1, 40, 299]),
    top_p=st.sampled_from([0.3, 0.9, 1.0]),
    min_p=st.sampled_from([0, 0.05]),
    typical=st.sampled_from([0, 0.6]),
    penalty=st.sampled_from([1.0, 1.15, 0.8]),
)
def test_the_distribution_is_that_of_transformers(
    seed, size, temperature, top_k, top_p, min_p, typical, penalty
):
    random = np.random.default_rng(seed)
    row = random.normal(scale=4, size=size).astype(np.float32)
    prompt = random.integers(256, size=100).tolist()
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        top_k and transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        min_p and transformers.MinPLogitsWarper(min_p),
        typical and transformers.TypicalLogitsWarper(typical),
    ]
    scores = torch.tensor(row, dtype=torch.float64)[None]
    for step in filter(None, steps):
        scores = step(torch.tensor([prompt]), scores)
    ours = sampler(
        prompt,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        typical=typical,
        repetition_penalty=penalty,
    )
    np.testing.assert_allclose(probabilities(ours, row), scores.softmax(-1)[0], atol=1e-5)


@given(st.integers(0, 10**6), st.integers(1, 60000), st.integers(1, 300), st.booleans())
def test_top_indexes_equals_a_full_sort(seed, size, k, with_ties):
    scores = np.random.default_rng(seed).normal(size=size)
    if with_ties:
        scores = np.where(scores < 3, -np.inf, scores.round(1))
    assert top_indexes(scores, k).tolist() == np.argsort(-scores, kind="stable")[:k].tolist()


def test_draws_follow_the_distribution():
    picker, row = sampler(seed=1), logits({1: np.log(0.7), 2: np.log(0.2), 3: np.log(0.1)})
    counts = Counter(picker.pick(row.copy()) for _ in range(3000))
    assert [counts[token] / 3000 for token in (1, 2, 3)] == pytest.approx([0.7, 0.2, 0.1], abs=0.03)


@pytest.mark.parametrize("off", [{"top_k": 0}, {"top_k": -1}, {"top_p": 0}, {"typical": 1}])
def test_a_filter_that_is_off_lets_four_equal_tokens_through(off):
    row = logits(dict.fromkeys([1, 2, 3, 4], 0))
    assert {sampler(seed=seed, **off).pick(row.copy()) for seed in range(100)} == {1, 2, 3, 4}


def test_seeds_repeat_and_minus_one_does_not():
    def draws(seed):
        picker = sampler(seed=seed)
        return [picker.pick(np.zeros(256, np.float32)) for _ in range(20)]

    assert draws(0) == draws(0)
    assert len({tuple(draws(seed)) for seed in (0, 2, -2, -1, -1)}) == 5


@pytest.mark.parametrize("token", [EOS, IM_END])
def test_control_tokens_are_exempt_from_penalties(token):
    picker = sampler([token] * 10, temperature=0, repetition_penalty=1.5, presence_penalty=2)
    assert [picker.pick(logits({token: 5, 7: 4})) for _ in range(2)] == [token, token]


@given(st.lists(st.integers(0, 5), min_size=1), st.lists(st.integers(0, 5)), st.integers(-1, 6))
def test_penalties_cover_their_range(prompt, reply, span):
    fields = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 2}
    picker = sampler(prompt, repetition_range=span, **fields)
    for token in reply:
        assert picker.pick(logits({token: 900})) == token
    row = logits(dict.fromkeys(range(6), 8))
    picker.candidates(row)
    recent = (prompt + reply)[-span:] if span > 0 else prompt + reply
    assert row[:6].tolist() == [
        (4 if token in recent else 8) - 0.5 * (token in reply) - 0.25 * reply.count(token)
        for token in range(6)
    ]


@pytest.mark.parametrize(
    "fields, expected",
    [
        ({}, EOS),
        ({"ignore_eos": True}, 1),
        ({"ignore_eos": True, "logit_bias": {EOS: 100}}, 1),
        ({"logit_bias": {2: 2.5}}, 2),
        ({"logit_bias": {EOS: False, 1: False}}, 2),
        ({"logit_bias": {EOS: 0.0}}, EOS),
        ({"temperature": 1e-300}, EOS),
    ],
)
def test_bias_and_bans(fields, expected):
    assert sampler(**{"temperature": 0} | fields).pick(logits({EOS: 3, 1: 2, 2: 1})) == expected


def test_banning_every_token_is_an_error():
    with pytest.raises(InvalidRequest, match="every token"):
        sampler(logit_bias=dict.fromkeys(range(len(TOKENIZER)), False)).pick(logits({1: 0}))


@given(st.lists(st.sampled_from(b"ab\n"), min_size=1, max_size=40), st.data())
def test_dry_is_the_same_whether_tokens_come_in_the_prompt_or_one_by_one(tokens, data):
    params = SamplingParams(dry_multiplier=1, dry_allowed_length=1, dry_sequence_breakers=["b\n"])
    rows = []
    for cut in (0, data.draw(st.integers(1, len(tokens)))):
        dry = Dry(params, TOKENIZER, tokens[:cut])
        for token in tokens[cut:]:
            dry.add(token)
        rows.append(np.zeros(len(TOKENIZER), np.float32))
        dry.apply(rows[-1])
    np.testing.assert_array_equal(*rows)
