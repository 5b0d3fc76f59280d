"""The draft model's KV cache goes wherever the target's does."""

import pytest

from sessions.backends.capacity import Capacity
from sessions.engine.base import CacheOwner, Prefix
from tests.support.engine import cold, result, settle, submit, text, together
from tests.support.scripted import ScriptedBackend, with_draft

pytestmark = pytest.mark.usefixtures("cheap_drafts", "quick_idle")
OWNER = CacheOwner("", "a")


@pytest.fixture(params=[True, False], ids=["full", "recurrent"])
def pair(request, start):
    """Starts an engine, and returns it with its target and its draft model."""

    def pair(slots=1, capacity=None, **settings):
        target, draft = (
            ScriptedBackend(slots=slots, can_rewind=request.param, capacity=capacity)
            for _ in range(2)
        )
        engine = start(with_draft(target, draft), speculative_decoding=True, **settings)
        return engine, target, draft

    return pair


def prefills(engine, target, draft, prompt, owner=OWNER):
    """The longest chunk that either model computes for a reply, which must use drafts."""
    target.steps.clear(), draft.steps.clear()
    end = result(submit(engine, prompt, source=owner, max_length=12))
    assert end.text == cold(prompt, 12) and end.accepted
    assert not (target.wrong_checkpoints or draft.wrong_checkpoints)
    return max(len(chunk.tokens) for step, _ in target.steps + draft.steps for chunk in step)


def test_neither_model_prefills_after_an_eviction_an_edit_or_a_restart(pair):
    engine, *_ = loaded = pair()
    assert prefills(*loaded, text("a")) > 100
    settle(engine)
    assert prefills(*loaded, text("b"), CacheOwner("", "b")) > 100
    assert prefills(*loaded, text("a") + b"more") < 20
    assert prefills(*loaded, text("a")[:-2] + b"edit") < 20
    engine.close()
    assert prefills(*pair(), text("a")[:-2] + b"edited") < 20


def test_prefetch_fills_both(pair):
    engine, *_ = loaded = pair()
    engine.prefetch(OWNER, lambda: [Prefix(list(text("a")), "")])
    settle(engine)
    assert prefills(*loaded, text("a") + b"query") < 20


def test_forgetting_leaves_nothing_in_either_model_or_on_disk(pair, tmp_path):
    engine, target, draft = loaded = pair()
    prefills(*loaded, text("a"))
    settle(engine)
    assert any(file.is_file() and file.stat().st_size > 600_000 for file in tmp_path.rglob("*"))
    engine.forget(OWNER)
    settle(engine)
    assert target.rewind(0, 1) == draft.rewind(0, 1) == 0
    assert not any(file.is_file() and file.stat().st_size > 1000 for file in tmp_path.rglob("*"))


def test_paused_replies_resume_in_both_within_a_small_shared_cache(pair):
    capacity = Capacity(700, 700, 700, is_shared=True)
    engine, target, draft = pair(slots=2, capacity=capacity, time_slice=0.0001)
    prompts = [text(name, 100) for name in "abcd"]
    asking = [lambda p=p: submit(engine, p, max_length=300) for p in prompts]
    ends = list(map(result, together(target, *asking)))
    assert [end.text for end in ends] == [cold(prompt, 300) for prompt in prompts]
    assert draft.loads and not (target.overflows or draft.overflows)
    assert all(end.accepted > 100 for end in ends)


def test_another_draft_model_does_not_load_this_ones_files(pair, start):
    engine, *_ = loaded = pair()
    prefills(*loaded, text("a"))
    engine.close()
    other = ScriptedBackend()
    other.weights = "others"
    engine = start(with_draft(ScriptedBackend(), other), speculative_decoding=True)
    assert result(submit(engine, text("a"), source=OWNER)).cached_tokens == 0
