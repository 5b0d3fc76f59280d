"""MTP heads and rollbacks, on llama.cpp's real graphs with constructed or random weights."""

import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from sessions.backends.base import Chunk
from sessions.backends.drafted import DraftedBackend
from sessions.backends.fit import CARD_MARGIN
from sessions.backends.llama_cpp.dry_run import DryRun
from sessions.backends.loader import load_backend
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from tests.support import cards
from tests.support.constructed import agreeing
from tests.support.llama_server import LlamaServer
from tests.support.tiny_gguf import TINY, write_gguf, write_with_head

HEADED = replace(TINY, mtp_layers=1, has_head=True)
PROMPT = random.Random(0).choices(range(10, 200), k=300)


def loaded(path, **settings):
    given = {"length": 512, "slots": 2, "threads": 1} | settings
    return closing(load_backend(ModelSettings(model=str(path), **given)))


def guesses(backend, slot, token, count=3):
    rows = []
    for _ in range(count):
        rows.append(backend.guess({slot: token})[0].copy())
        token = int(rows[-1].argmax())
    return np.array(rows)


def speculate(backend, length):
    """Greedy decoding with drafts of three. Returns the tokens, and those drafted and accepted."""
    tokens = [*PROMPT, int(backend.forward([Chunk(0, PROMPT)])[0].argmax())]
    drafted = accepted = 0
    while (left := len(PROMPT) + length - len(tokens)) > 0:
        draft = guesses(backend, 0, tokens[-1]).argmax(axis=1).tolist()[: left - 1]
        [logits] = backend.forward([Chunk(0, [tokens[-1], *draft], 1 + len(draft))])
        sampled = logits.argmax(axis=1).tolist()
        right = next(n for n, token in enumerate([*draft, -1]) if token != sampled[n])
        tokens += sampled[: right + 1]
        assert backend.rewind(0, len(tokens) - 1) == len(tokens) - 1
        drafted, accepted = drafted + len(draft), accepted + right
    return tokens[len(PROMPT) :], drafted, accepted


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.3, 0.8])
def test_llama_server_drafts_and_accepts_as_many_tokens(tmp_path, noise):
    def matrices(name, dimensions):
        values, kind = agreeing(HEADED, noise)(name, dimensions)
        if name == "output.weight":  # llama-server fails on bytes that are not text.
            values[:40] = values[130:] = 0
        return values, kind

    path = write_gguf(tmp_path / "m.gguf", "qwen35", shape=HEADED, matrices=matrices)
    with loaded(path, cpu_kernels=False) as backend:
        tokens, drafted, accepted = speculate(backend, 60)
    flags = ["--spec-type", "draft-mtp", "--spec-draft-n-max", 3, "--spec-draft-p-min", 0]
    with LlamaServer(tmp_path / "peer", path, *flags) as peer:
        body = {"prompt": PROMPT, "n_predict": 60, "temperature": 0, "return_tokens": True}
        reply = peer.http.post("/completion", json=body).json()
    assert tokens == reply["tokens"] and 0 < accepted < drafted
    counts = reply["timings"]["draft_n"], reply["timings"]["draft_n_accepted"]
    assert (drafted, accepted) == pytest.approx(counts, abs=3)  # Rounding may flip one near tie.


@pytest.mark.parametrize("architecture", ["qwen35", "gemma4"])
def test_guesses_do_not_depend_on_chunks_batches_rejections_or_a_restart(tmp_path, architecture):
    path = write_with_head(tmp_path, architecture)
    with loaded(path) as backend:
        backend.forward([Chunk(0, PROMPT)])
        expected = guesses(backend, 0, 7)
        backend.rewind(0, 0)
        for start in range(0, 297, 99):
            backend.forward([Chunk(1, PROMPT[start : start + 99]), Chunk(0, [5] * 9)])
        backend.guess({1: PROMPT[297], 0: 5})
        backend.guess({1: PROMPT[298]})
        backend.forward([Chunk(1, [*PROMPT[297:], 9], 4)])
        assert backend.rewind(1, 300) == 300
        saved = bytes(backend.save(1))
        np.testing.assert_allclose(guesses(backend, 1, 7), expected, atol=0.03)
    with loaded(path) as backend:
        backend.load(0, memoryview(saved))
        assert backend.lag(0) == 0
        np.testing.assert_allclose(guesses(backend, 0, 7), expected, atol=0.03)
        for damaged in (saved[:10], saved[:-30]):
            with pytest.raises(ValueError):
                backend.load(0, memoryview(damaged))
    assert np.abs(expected[0] - expected[1]).max() > 0.5


def test_a_rollback_is_offered_only_where_it_is_exact(tmp_path):
    chance, path = random.Random(1), write_with_head(tmp_path, "qwen35")
    with loaded(path, slots=4) as backend, loaded(path, speculative_decoding=False) as cold:
        assert (backend.rollback, cold.rollback) == (3, 0)
        held, rollbacks = [[] for _ in range(4)], 0
        for _ in range(60):
            slots, length = chance.sample(range(4), chance.randint(1, 3)), chance.randint(1, 5)
            lengths = [length + (chance.random() < 0.2) for _ in slots]
            chunks = [
                Chunk(s, chance.sample(PROMPT, n)) for s, n in zip(slots, lengths, strict=True)
            ]
            for chunk, logits in zip(chunks, backend.forward(chunks), strict=True):
                held[chunk.slot] += chunk.tokens
                cold.rewind(0, 0)
                [expected] = cold.forward([Chunk(0, held[chunk.slot])])
                np.testing.assert_allclose(logits, expected, atol=0.03)
            for slot in chance.sample(range(4), 3):
                keep = max(backend.rewind_limit(slot), len(held[slot]) - chance.randint(1, 3), 2)
                rollbacks += keep < len(held[slot])
                del held[slot][keep:]
                assert backend.rewind(slot, keep) == len(held[slot])
    assert rollbacks > 15


def test_a_head_in_a_file_of_its_own(tmp_path, caplog):
    model = write_gguf(tmp_path / "big-Q8_0.gguf", "qwen35", shape=replace(TINY, mtp_layers=1))
    with loaded(model) as backend:
        assert not isinstance(backend, DraftedBackend)
    head = write_gguf(tmp_path / "h.gguf", "qwen35", shape=replace(HEADED, has_trunk=False))
    with loaded(model, draft_model=str(head)) as backend:
        named = speculate(backend, 8)
    head = head.rename(tmp_path / "mtp-big-F16.gguf")
    with loaded(model) as backend:
        assert speculate(backend, 8) == named
    with pytest.raises(StartError, match="is an MTP head"):
        loaded(head)
    write_gguf(head, "qwen35", shape=replace(HEADED, has_trunk=False, width=128))
    with loaded(model) as backend:
        assert not isinstance(backend, DraftedBackend)
    assert "mtp-big-F16.gguf is for a model of another size" in caplog.text


def test_a_missing_draft_model_is_named(tmp_path):
    with pytest.raises(StartError, match=r"nothing\.gguf.*--draft-model"):
        loaded(write_gguf(tmp_path / "m.gguf", "llama"), draft_model="/nothing.gguf")


@pytest.mark.parametrize("drafter", ["qwen35", "gemma4", "model"])
def test_the_plan_counts_the_drafters_memory(tmp_path, drafter):
    shape = replace(TINY, width=256, feed_forward=1024, recurrent_heads=8, state_size=64)
    path = write_with_head(tmp_path, "gemma4" if drafter == "model" else drafter, shape)
    settings = {"draft_model": str(path)} if drafter == "model" else {}
    sizes = []
    for is_on in (False, True):
        with (
            cards.installed(2 * CARD_MARGIN) as used,
            loaded(path, speculative_decoding=is_on, **settings) as backend,
        ):
            assert backend.usage.video == pytest.approx(sum(used()), rel=0.05)
            sizes.append(sum(used()))
    assert sizes[1] > 1.03 * sizes[0]


def test_a_head_gives_way_before_the_model_leaves_the_card(tmp_path):
    architecture, shape = cards.MODELS["27B hybrid"]
    headed = replace(shape, mtp_layers=1, has_head=True)
    path = cards.write_outline(tmp_path / "model.gguf", architecture, headed)
    plans = []
    for size in (24, 17, 16):
        with cards.installed(size * 2**30):
            plans.append(DryRun(path, ModelSettings()).plan())
    assert [(p.has_head, p.rollback) for p in plans] == [(True, 3), (True, 1), (False, 0)]
    assert not any(plan.cpu_weights for plan in plans)
