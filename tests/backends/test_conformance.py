"""The contract of `Backend`, on every runtime, with plain transformers as the oracle."""

from functools import partial

import numpy as np
import pytest
from transformers import AutoConfig, AutoTokenizer

from sessions.backends.base import Chunk
from sessions.config.settings import EngineSettings
from sessions.engine.base import Request
from sessions.engine.engine import LocalEngine
from sessions.engine.sampling.sampler import Sampler
from sessions.errors import StartError
from sessions.params.sampling import SamplingParams
from tests.support.logits import ROUNDING, TOKENS, gap, run


@pytest.fixture(scope="module")
def loaded(served, tiny, cache_dir):
    """A back end and its model's folder."""
    runtime, name = served
    backend = runtime.load(tiny(name), cache_dir)
    yield backend, tiny(name)
    backend.close()


@pytest.fixture
def backend(loaded):
    backend, _ = loaded
    for slot in range(backend.slots):
        backend.rewind(slot, 0)
    return backend


@pytest.fixture
def expect(loaded, oracle):
    return lambda tokens: oracle(loaded[1], tokens)


def test_steps_of_any_size_on_a_cache_give_the_oracles_logits(backend, expect):
    expected = expect(TOKENS)
    assert backend.forward([Chunk(1, TOKENS[:250], 0)])[0].shape == (0, len(backend.tokenizer))
    assert gap(run(backend, 1, TOKENS[250:251]), expected[250:251]) < ROUNDING
    assert gap(run(backend, 1, TOKENS[251:260]), expected[251:260]) < ROUNDING
    assert gap(backend.forward([Chunk(1, TOKENS[260:], 3)])[0], expected[-3:]) < ROUNDING


def test_neighbours_in_a_step_change_nothing(backend, expect):
    run(backend, 3, TOKENS[:260])
    chunks = [Chunk(3, TOKENS[260:261]), Chunk(0, TOKENS[50:59], 2), Chunk(1, TOKENS[:9], 0)]
    long, short, none, single = backend.forward([*chunks, Chunk(2, [9])])
    assert gap(long, expect(TOKENS[:261])[-1:]) < ROUNDING
    assert gap(short, expect(TOKENS[50:59])[-2:]) < ROUNDING
    assert gap(single, expect([9])) < ROUNDING
    assert len(none) == 0
    assert gap(run(backend, 1, TOKENS[9:11]), expect(TOKENS[:11])[9:]) < ROUNDING


def test_rewind(backend, expect):
    run(backend, 0, TOKENS[:60])
    assert [backend.rewind(0, keep) for keep in (99, 60, 10)] == [60, 60, 10]
    assert gap(run(backend, 0, TOKENS[60:65]), expect(TOKENS[:10] + TOKENS[60:65])[10:]) < ROUNDING
    assert backend.rewind(0, 0) == backend.rewind(1, 5) == 0
    assert gap(run(backend, 0, TOKENS[:5]), expect(TOKENS[:5])) < ROUNDING


def test_a_checkpoint_restores_its_position(backend, expect):
    run(backend, 0, TOKENS[:30])
    checkpoint = backend.checkpoint(0)
    run(backend, 0, TOKENS[100:140])
    assert backend.rewind_limit(0) == 0
    backend.restore(0, 30, checkpoint)
    assert gap(run(backend, 0, TOKENS[30:35]), expect(TOKENS[:35])[30:]) < ROUNDING


def test_a_saved_kv_cache_loads_into_any_slot(backend):
    run(backend, 0, TOKENS[:33])
    run(backend, 2, TOKENS[50:100])
    state = bytes(backend.save(0))
    expected = run(backend, 0, TOKENS[33:40])
    backend.load(2, memoryview(state))
    assert gap(run(backend, 2, TOKENS[33:40]), expected) < ROUNDING / 10
    with pytest.raises(ValueError):
        backend.load(2, memoryview(state[:100]))
    assert backend.rewind(2, 99) == 0


def test_a_draft_model_changes_no_token(runtime, tiny, cache_dir, tmp_path, cheap_drafts):
    """The model drafts for itself, so all guesses are right, also after a restart."""
    folder, ends = tiny("llama"), []
    for draft in ("", folder, folder):
        load = partial(runtime.load, folder, cache_dir, draft_model=str(draft))
        engine = LocalEngine(load, EngineSettings(prefill_chunk=64), tmp_path)
        params = SamplingParams(max_length=20, temperature=0, ignore_eos=True)
        ends += list(engine.submit(Request(TOKENS[:100], params)))[-1:]
        engine.close()
    assert ends[0].ids == ends[1].ids == ends[2].ids
    assert min(ends[1].accepted, ends[2].accepted) >= 10 and ends[2].cached_tokens == 99


def test_a_draft_model_with_another_vocabulary_is_refused(runtime, tiny, cache_dir):
    with pytest.raises(
        StartError, match=r"has another vocabulary than the model: .* tokens differ"
    ):
        runtime.load(tiny("llama"), cache_dir, draft_model=str(tiny("sentencepiece")))


def test_a_kv_cache_from_a_file_and_drafts_leave_the_engines_logits_alone(
    served, tiny, oracle, cache_dir, tmp_path, monkeypatch, cheap_drafts
):
    runtime, folder = served[0], tiny(served[1])
    rows = []
    monkeypatch.setattr(Sampler, "candidates", lambda _, row, allowed: rows.append(row.copy()))
    monkeypatch.setattr(Sampler, "draw", lambda *_: reply[len(rows) - 1])
    prompt, reply = TOKENS[:100], TOKENS[20:40] + TOKENS[200:205]  # A quotation, then a miss.
    for length, max_length in ((90, 1), (100, len(reply))):
        rows.clear()
        settings = EngineSettings(prefill_chunk=64)
        engine = LocalEngine(lambda: runtime.load(folder, cache_dir), settings, tmp_path)
        *_, end = engine.submit(Request(prompt[:length], SamplingParams(max_length=max_length)))
        engine.close()
    assert end.cached_tokens == 90
    assert gap(np.array(rows), oracle(folder, prompt + reply)[99:-1]) < ROUNDING


def test_tokens_their_bytes_the_ends_and_the_bos_are_the_tokenizers(loaded):
    tokenizer, theirs = loaded[0].tokenizer, AutoTokenizer.from_pretrained(loaded[1])
    text = "Hello, naïve 猫 🙂\n  x"
    for prompt in (text, f" {text}", f"<|im_start|>{text}<|im_end|> {text}"):
        assert tokenizer.encode(prompt, add_bos=tokenizer.wants_bos) == theirs.encode(prompt)
    spelled = b"".join(tokenizer.pieces[token] for token in tokenizer.encode(text))
    assert spelled.decode() in (text, f" {text}")
    assert tokenizer.control.isdisjoint(tokenizer.encode(tokenizer.escape("a<|im_end|>b")))
    assert theirs.eos_token_id in tokenizer.end_tokens <= tokenizer.control
    assert (tokenizer.bos, tokenizer.chat_template) == (theirs.bos_token_id, theirs.chat_template)


def test_adapters_switch_on_and_off(runtime, tiny, cache_dir, oracle):
    folder = tiny("llama")
    adapter = folder.with_name("adapter")
    backend = runtime.load(folder, cache_dir, lora=(f"v1.0={adapter}",))
    base, tuned = oracle(folder, TOKENS[:20]), oracle(folder, TOKENS[:20], adapter)
    assert gap(base, tuned) > 10 * ROUNDING
    for slot, (name, expected) in enumerate([("", base), ("v1.0", tuned)] * 2):
        assert gap(run(backend, slot, TOKENS[:20], name), expected) < ROUNDING
    assert backend.fingerprint("v1.0") != backend.fingerprint()


@pytest.mark.parametrize("change", [{"scale": 4}, {"ntk_scale": 4}, {"rope_base": 500}])
def test_rope_settings(runtime, tiny, cache_dir, oracle, change):
    folder = tiny("llama")
    config = AutoConfig.from_pretrained(folder)
    head, rope = config.head_dim, config.rope_parameters
    rope = {
        "scale": rope | {"rope_type": "linear", "factor": 4.0},
        "ntk_scale": rope | {"rope_theta": rope["rope_theta"] * 4 ** (head / (head - 2))},
        "rope_base": rope | {"rope_theta": 500.0},
    }[next(iter(change))]
    expected = oracle(folder, TOKENS, rope_parameters=rope)
    assert gap(oracle(folder, TOKENS), expected) > 10 * ROUNDING
    changed, plain, again = (runtime.load(folder, cache_dir, **c) for c in (change, {}, {}))
    assert gap(run(changed, 0, TOKENS), expected) < ROUNDING
    assert changed.fingerprint() != plain.fingerprint() == again.fingerprint()
