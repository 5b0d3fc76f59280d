"""The further samplers, against llama.cpp's own or against their formulas."""

import ctypes
from collections import Counter

import llama_cpp as llama
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sessions.backends.convert import checkpoint_to_gguf
from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer
from sessions.engine.sampling.sampler import Sampler
from sessions.params.sampling import SAMPLERS, SamplingParams
from tests.support.scripted import ByteTokenizer

PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
BYTES = ByteTokenizer()
SEEDS = st.integers(0, 10**6)


def sampler(prompt=(0,), tokenizer=BYTES, seed=None, **fields):
    return Sampler(SamplingParams(**PLAIN | fields), tokenizer, prompt, seed)


def random_row(seed, size=2000):
    return np.random.default_rng(seed).normal(scale=3, size=size).astype(np.float32)


def dense(ids, logits, size):
    weights = np.zeros(size)
    weights[ids] = np.exp(logits.astype(float) - logits.max())
    return weights / weights.sum()


def ours(sampler, row):
    candidates = sampler.candidates(row.copy())
    return dense(candidates.ids, candidates.logits, row.size)


def apply(row, *samplers):
    """What llama.cpp's samplers leave, and the token that the last one chose."""
    data = np.zeros(row.size, [("id", np.int32), ("logit", np.float32), ("p", np.float32)])
    data["id"], data["logit"] = np.arange(row.size), row
    pointer = data.ctypes.data_as(ctypes.POINTER(llama.llama_token_data))
    array = llama.llama_token_data_array(pointer, row.size, -1, False)
    for each in samplers:
        llama.llama_sampler_apply(each, ctypes.byref(array))
    start = (ctypes.addressof(array.data.contents) - data.ctypes.data) // data.itemsize
    left = data[start : start + array.size]
    return left, int(left["id"][array.selected])


def theirs(row, *samplers):
    left, _ = apply(row, *samplers)
    return dense(left["id"], left["logit"], row.size)


STEPS = {
    "top_k": ({"top_k": 50}, lambda: llama.llama_sampler_init_top_k(50)),
    "top_p": ({"top_p": 0.9}, lambda: llama.llama_sampler_init_top_p(0.9, 1)),
    "min_p": ({"min_p": 0.02}, lambda: llama.llama_sampler_init_min_p(0.02, 1)),
    "typ_p": ({"typical": 0.8}, lambda: llama.llama_sampler_init_typical(0.8, 1)),
    "top_n_sigma": ({"top_n_sigma": 1.5}, lambda: llama.llama_sampler_init_top_n_sigma(1.5)),
    "xtc": ({"xtc_probability": 1}, lambda: llama.llama_sampler_init_xtc(1, 0.1, 1, 0)),
    "temperature": ({"temperature": 0.7}, lambda: llama.llama_sampler_init_temp(0.7)),
}


@given(SEEDS, st.lists(st.sampled_from(list(STEPS)), unique=True))
def test_any_order_of_samplers_gives_llama_cpps_distribution(seed, order):
    all_on = {name: value for fields, _ in STEPS.values() for name, value in fields.items()}
    row = random_row(seed)
    if "top_n_sigma" in order[:-1] and "typ_p" in order:
        order.remove("typ_p")  # llama.cpp's entropy is NaN once a logit is minus infinity.
    expected = theirs(row, *(STEPS[name][1]() for name in order))
    np.testing.assert_allclose(ours(sampler(samplers=order, **all_on), row), expected, atol=1e-4)


@given(SEEDS, st.sampled_from([0, 0.8]), st.sampled_from([0.3, 1.5]), st.sampled_from([0.5, 1, 2]))
def test_dynamic_temperature(seed, temperature, span, exponent):
    mine = sampler(temperature=temperature, dynatemp_range=span, dynatemp_exponent=exponent)
    row, oracle = random_row(seed), llama.llama_sampler_init_temp_ext(temperature, span, exponent)
    np.testing.assert_allclose(ours(mine, row), theirs(row, oracle), atol=1e-4)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("tau, eta", [(5, 0.1), (2, 0.5)])
def test_mirostat_follows_llama_cpp_over_a_reply(version, tau, eta):
    oracle = (
        llama.llama_sampler_init_mirostat(2000, 1, tau, eta, 100)
        if version == 1
        else llama.llama_sampler_init_mirostat_v2(1, tau, eta)
    )
    mine = sampler(mirostat=version, mirostat_tau=tau, mirostat_eta=eta, temperature=0.9, top_k=1)
    sizes = set()
    for step in range(60):
        left, token = apply(row := random_row(step), llama.llama_sampler_init_temp(0.9), oracle)
        candidates = mine.candidates(row)
        assert sorted(candidates.ids) == sorted(left["id"])
        mine.accept(token, candidates)
        sizes.add(left.size)
    assert len(sizes) > 3


@pytest.fixture(scope="module")
def real(checkpoint, cache_dir):
    return LlamaTokenizer(checkpoint_to_gguf(checkpoint, cache_dir, "q8_0"))


@pytest.mark.parametrize("breakers", [[], ["\n", ":"], ["cat sat", "the"]])
@pytest.mark.parametrize("allowed, last_n", [(2, 4096), (1, 12), (3, 40)])
def test_dry_follows_llama_cpp_over_a_reply(real, breakers, allowed, last_n):
    words = [real.encode(word)[0] for word in (" the", " cat", " sat", " on", "\n", ":")]
    random = np.random.default_rng(allowed)
    phrases = [random.choice(words, 6, p=[0.1, 0.3, 0.25, 0.25, 0.05, 0.05]) for _ in range(3)]
    tokens = np.concatenate([phrases[n] for n in random.integers(3, size=20)]).tolist()
    texts = (ctypes.c_char_p * len(breakers))(*(text.encode() for text in breakers))
    oracle = llama.llama_sampler_init_dry(
        real._vocab, 0.8, 1.75, allowed, last_n, texts, len(texts)
    )
    fields = {"dry_allowed_length": allowed, "dry_penalty_last_n": last_n}
    mine = sampler(tokens[:40], real, dry_multiplier=0.8, dry_sequence_breakers=breakers, **fields)
    lowered = 0
    for at, token in enumerate(tokens):
        if at >= 40:
            row = np.zeros(len(real), np.float32)
            left, _ = apply(row, oracle)
            mine.accept(token, mine.candidates(row))
            np.testing.assert_allclose(row[left["id"]], left["logit"], rtol=1e-4)
            lowered += row.any()
        llama.llama_sampler_accept(oracle, token)
    assert lowered


@given(st.lists(st.integers(0, 5), min_size=1), st.integers(1, 8))
def test_penalties_over_the_prompt_are_llama_cpps(prompt, span):
    fields = {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 0.4}
    oracle, row = llama.llama_sampler_init_penalties(10, span, 1.3, 0.2, 0.4), random_row(span, 10)
    for token in prompt:
        llama.llama_sampler_accept(oracle, token)
    mine = sampler(prompt, repetition_range=span, penalize_prompt=True, **fields)
    np.testing.assert_allclose(ours(mine, row), theirs(row, oracle), atol=1e-6)


@given(SEEDS, st.sampled_from([0.3, 0.9, 0.99]))
def test_tail_free_cuts_where_the_curve_has_flattened(seed, z):
    row = random_row(seed, 300)
    ranked = sorted(dense(range(300), row, 300), reverse=True)
    bends = [abs(a - 2 * b + c) for a, b, c in zip(ranked, ranked[1:], ranked[2:], strict=False)]
    count = next(n for n in range(1, 300) if sum(bends[: n + 1]) / sum(bends) > z)
    assert set(ours(sampler(tfs_z=z), row).nonzero()[0]) == set(np.argsort(-row)[:count])


@given(SEEDS, st.sampled_from([0.05, 0.5, 1]))
def test_top_a_keeps_what_reaches_a_share_of_the_highest_squared(seed, a):
    row = random_row(seed)
    plain = dense(range(row.size), row, row.size)
    assert ((ours(sampler(top_a=a), row) > 0) == (plain >= a * plain.max() ** 2)).all()


@pytest.mark.parametrize("skew", [-1, 1])
def test_skew_bends_the_cumulative_distribution(skew):
    mine, row = sampler(skew=skew, seed=1), np.log(np.array([0.2, 0.5, 0.3], np.float32))
    counts = Counter(mine.draw(mine.candidates(row.copy())) for _ in range(3000))
    expected = np.diff(np.array([0, 0.5, 0.8, 1]) ** np.exp(skew))
    assert [counts[token] / 3000 for token in (1, 2, 0)] == pytest.approx(expected, abs=0.03)


def test_xtc_acts_as_often_as_it_is_told():
    mine, row = sampler(xtc_probability=0.3, seed=1), np.array([2, 1, 0], np.float32)
    acted = sum(ours(mine, row)[0] == 0 for _ in range(1000))
    assert acted == pytest.approx(300, abs=50)


def test_a_sampler_that_is_off_takes_no_step():
    assert sampler()._steps == []


@pytest.mark.filterwarnings("error")
@given(
    st.lists(st.sampled_from([-np.inf, -1e20, 0, 0, 5, 1e20]), max_size=5),
    st.permutations(SAMPLERS),
    st.fixed_dictionaries(
        {},
        optional={
            **dict.fromkeys(("temperature", "dynatemp_range"), st.sampled_from([0, 1e-6, 1e6])),
            **dict.fromkeys(("top_p", "min_p", "top_a"), st.sampled_from([1e-9, 1])),
            **dict.fromkeys(("typical", "tfs_z", "top_n_sigma"), st.just(1e-9)),
            **dict.fromkeys(("skew", "presence_penalty"), st.sampled_from([-100, 100])),
            **dict.fromkeys(("mirostat_eta", "mirostat_tau"), st.sampled_from([0, 100])),
            **dict.fromkeys(("xtc_threshold", "xtc_probability"), st.sampled_from([0, 1])),
            "mirostat": st.integers(0, 2),
            "top_k": st.integers(0, 9),
            "dry_multiplier": st.just(1e6),
            "dry_base": st.just(100),
        },
    ),
)
def test_extreme_settings_still_draw_a_possible_token(others, order, fields):
    row = np.array([1, *others], np.float32)
    mine = sampler([0] * 60, samplers=order, seed=1, **fields)
    assert all(row[mine.draw(mine.candidates(row.copy()))] > -np.inf for _ in range(5))
