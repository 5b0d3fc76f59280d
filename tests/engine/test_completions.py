"""Several completions of one prompt, and logprobs."""

import itertools
import math

import pytest

from sessions.engine.base import Delta, Finished
from sessions.errors import Busy
from tests.support.engine import result, submit
from tests.support.scripted import ScriptedBackend

PROMPT = bytes(range(32, 127)) * 3


def following(tokens, adapter):
    """The next byte has three quarters of the probability, and `!` the rest."""
    return {ord("!"): 0, max(tokens[-1] + 1, 34) % 256: math.log(3)}


def ends(stream):
    events = list(stream)
    finished = sorted((e for e in events if isinstance(e, Finished)), key=lambda e: e.index)
    for end in finished:
        own = [e for e in events if isinstance(e, Delta) and e.index == end.index]
        assert "".join(delta.text for delta in own) == end.text
        assert [each for delta in own for each in delta.logprobs] == end.logprobs
    return finished


@pytest.mark.parametrize("settings", [{}, {"kv_cache_ram": 0, "kv_cache_disk": 0}])
@pytest.mark.parametrize("slots", [1, 4])
def test_completions_share_one_prefill_and_a_seed_fixes_each(start, slots, settings):
    backend = ScriptedBackend(following, slots=slots)
    engine = start(backend, **settings)
    fields = {"temperature": 1, "repetition_penalty": 1, "seed": 3}
    first = ends(submit(engine, PROMPT, n=6, **fields))
    assert backend.computed == len(PROMPT) - 1 + 6 * 20
    assert len({end.text for end in first}) == 6
    assert [e.text for e in ends(submit(engine, PROMPT, n=6, **fields))] == [e.text for e in first]
    assert result(submit(engine, PROMPT, **fields)).text == first[0].text


def test_logprobs_are_the_models_own_whatever_the_samplers_do(start):
    engine = start(ScriptedBackend(following))
    fields = {"logprobs": 2, "logit_bias": {33: 50}, "max_length": 1}
    (scored,) = result(submit(engine, b"a", **fields)).logprobs
    assert (scored.id, scored.logprob) == (ord("!"), pytest.approx(math.log(1 / 4)))
    assert [(scored.text_of(id), math.exp(logprob)) for id, logprob in scored.top] == [
        ("b", pytest.approx(3 / 4)),
        ("!", pytest.approx(1 / 4)),
    ]
    (left,) = result(submit(engine, b"a", post_sampling_probs=True, **fields)).logprobs
    assert left.top == [(33, 0)]


def test_echo_scores_a_prompt_that_is_cached_and_once_for_all_completions(start):
    backend = ScriptedBackend(following)
    engine = start(backend)
    result(submit(engine, prompt := PROMPT[2:90], max_length=1))
    backend.steps.clear()
    for end in ends(submit(engine, prompt, n=3, echo=True, logprobs=0, max_length=2)):
        assert [each.id for each in end.logprobs] == [*prompt, *end.ids]
        first, *rest = (each.logprob for each in end.logprobs[: len(prompt)])
        assert first is None and rest == pytest.approx([math.log(3 / 4)] * len(rest))
    assert backend.computed == len(prompt) - 1 + 3 * 2


@pytest.mark.parametrize("at", [1, 14])
def test_a_step_that_fails_once_spoils_no_completion(start, at):
    backend = ScriptedBackend(slots=3)
    engine, steps = start(backend, speculative_decoding=True), itertools.count(1)

    def fail_once(chunks):
        if next(steps) >= at and len(chunks) > 1:
            backend.before_step = lambda chunks: None
            raise MemoryError

    backend.before_step = fail_once
    fields = {"echo": True, "logprobs": 1, "token_healing": True, "regex": "[a-z]{5}-abab-[a-z]{5}"}
    finished = ends(submit(engine, PROMPT, n=5, **fields))
    (alone,) = ends(submit(engine, PROMPT, **fields))
    assert backend.before_step is not fail_once
    assert [(end.text, end.logprobs) for end in finished] == [(alone.text, alone.logprobs)] * 5


def test_an_engine_that_has_stopped_prepares_nothing(start):
    (engine := start(ScriptedBackend())).close()
    with pytest.raises(Busy):
        submit(engine, regex="(")
