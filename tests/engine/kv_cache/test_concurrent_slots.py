"""llama.cpp's slots share one pool of cells, so a batch in one can disturb another's checkpoint."""

import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from sessions.backends.base import Chunk
from sessions.backends.loader import load_backend
from sessions.config.settings import EngineSettings, ModelSettings
from sessions.engine.base import CacheOwner
from sessions.engine.engine import LocalEngine
from tests.support.engine import result, submit
from tests.support.tiny_gguf import write_gguf, write_with_head

PERSONA = random.Random(0).choices(range(40, 100), k=200)
REPETITIVE = {"logit_bias": {40: 30.0, 41: 29.5}, "repetition_penalty": 1}
"""Makes replies repeat the prompt's tokens, so that drafts are both accepted and rejected."""


def cold_logprob(backend, tokens):
    """The logprob of the last token, with nothing cached."""
    backend.rewind(0, 0)
    before = tokens[:-1]
    for start in range(0, len(before), backend.batch_size):
        [[logits]] = backend.forward([Chunk(0, before[start : start + backend.batch_size])])
    return logits[tokens[-1]] - np.logaddexp.reduce(logits)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", [None, "itself", "head"])
@pytest.mark.parametrize("architecture", ["qwen35", "gemma4"])
def test_concurrent_edits_and_forks_get_a_cold_runs_logprobs(
    tmp_path, architecture, drafter, cheap_drafts, caplog
):
    path = write_gguf(tmp_path / "model.gguf", architecture)
    plain = ModelSettings(
        model=str(path), length=1024, slots=3, batch_size=128, threads=1, flash_attention="on"
    )
    model = replace(plain, draft_model=str(path)) if drafter == "itself" else plain
    if drafter == "head":
        model = replace(plain, model=str(write_with_head(tmp_path / "headed", architecture)))
        plain = replace(model, speculative_decoding=False)
    settings = EngineSettings(cache_dir=tmp_path, prefill_chunk=32, kv_cache_ram=4)
    chance = random.Random(3)
    histories = {}
    ends = []

    def take_turn(engine, name):
        history = histories.get(chance.choice([name, name, name, "a"]), PERSONA)
        kept = history[: len(history) - chance.choice([0, 0, 2, 9, 40])]
        prompt = kept + chance.choices(range(40, 44), k=chance.randint(1, 60))
        stream = submit(
            engine,
            prompt,
            source=CacheOwner("", name),
            checkpoints=[len(prompt) - 2, len(kept), len(PERSONA)],
            max_length=chance.randint(1, 30),
            logprobs=0,
            temperature=1,
            seed=len(ends),
            **REPETITIVE,
        )
        return name, prompt, stream

    with (
        closing(LocalEngine(lambda: load_backend(model), settings, tmp_path / "state")) as engine,
        closing(load_backend(plain)) as cold,
    ):
        for _ in range(8):
            turns = [take_turn(engine, name) for name in chance.sample("abcde", 3)]
            for name, prompt, stream in turns:
                ends.append(end := result(stream))
                histories[name] = [*prompt, *end.ids]
                expected = cold_logprob(cold, histories[name])
                assert end.logprobs[-1].logprob == pytest.approx(expected, abs=0.005)
    assert all(end.cached_tokens for end in ends[3:])
    assert 0 < sum(end.accepted for end in ends) < sum(end.drafted for end in ends)
    assert "failed" not in caplog.text and "refused" not in caplog.text
