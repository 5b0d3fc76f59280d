import threading

import pytest

from sessions.engine.base import Request
from sessions.engine.cancellation import Cancellation, CancelReason
from sessions.engine.scheduler import BATCHES_PER_ADAPTER
from sessions.errors import Busy, SessionsError
from sessions.params.sampling import DEFAULT_PARAMS
from tests.support.engine import cold, result, submit, together
from tests.support.scripted import EOS, ByteTokenizer, ScriptedBackend, hashing, reciting


def each_byte(text):
    return [bytes([byte]) for byte in text.encode()]


@pytest.mark.parametrize(
    "pieces, fields, text, reason, stop_text, tokens",
    [
        (["ok ", "END", " N", "OW", " more"], {"stop": ["END NOW"]}, "ok ", "stop", "END NOW", 4),
        (["Hi", "\n", "User", ":"], {"stop": ["\nUser:"]}, "Hi", "stop", "\nUser:", 4),
        (["C", "#"], {"stop": ["###"]}, "C#", "eos", None, 3),
        (["C", "#", "!"], {"stop": ["###"], "max_length": 2}, "C#", "length", None, 2),
        (["a", "b"], {"stop": [""]}, "ab", "eos", None, 3),
        (["xabcd"], {"stop": ["abcd", "bc"]}, "xa", "stop", "bc", 1),
        (["a", "#", "b"], {"stop": [ord("b"), "##"]}, "a#", "stop", "b", 3),
        (each_byte("はい。終わり"), {"stop": ["。終"]}, "はい", "stop", "。終", 12),
        (each_byte("猫🙂"), {}, "猫🙂", "eos", None, 8),
        (each_byte("猫🙂"), {"max_length": 5}, "猫", "length", None, 5),
        (["a", "<|im_start|>", "b"], {}, "ab", "eos", None, 4),
        (["a", "<|im_end|>", "b"], {"stop": ["<|im_end|>"]}, "a", "stop", "<|im_end|>", 2),
        (list("abcde"), {"max_length": 1}, "a", "length", None, 1),
        (list("abcde"), {"max_length": 2}, "ab", "length", None, 2),
        (list("abcde"), {"max_length": -1}, "abcde", "eos", None, 6),
        (list("abcde"), {"max_length": 0}, "abcde", "eos", None, 6),
    ],
)
def test_how_a_reply_ends(start, pieces, fields, text, reason, stop_text, tokens):
    words = [p for p in pieces if isinstance(p, str) and len(p) > 1 and not p.startswith("<|")]
    tokenizer = ByteTokenizer(words)
    script = [tokenizer.ids[p.encode() if isinstance(p, str) else p] for p in pieces]
    engine = start(ScriptedBackend(reciting(script), tokenizer))
    end = result(submit(engine, **fields))
    assert (end.text, end.reason, end.stop_text, end.tokens) == (text, reason, stop_text, tokens)


@pytest.mark.parametrize("max_length", [0, 1000])
def test_a_reply_ends_where_the_context_does(start, max_length):
    end = result(submit(start(ScriptedBackend(context=32)), b"x" * 20, max_length=max_length))
    assert (end.tokens, end.reason) == (12, "length")


def test_deltas_that_are_held_for_a_time_are_joined_and_none_is_lost(start):
    params = DEFAULT_PARAMS.replace(temperature=0, stream=True, max_length=20)
    request = Request(list(b"?"), params, delta_seconds=3600)
    *_, first, rest, end = start(ScriptedBackend()).submit(request)
    assert (first.text, rest.text) == (cold(b"?")[0], cold(b"?")[1:])
    assert [*first.ids, *rest.ids] == end.ids


def test_more_requests_than_slots_are_batched_and_each_gets_its_own_text(start):
    engine = start(backend := ScriptedBackend(slots=4))
    prompts = [b"prompt %d" % n * (n + 1) for n in range(8)]
    streams = together(backend, *(lambda p=prompt: submit(engine, p) for prompt in prompts))
    assert [result(stream).text for stream in streams] == [cold(prompt) for prompt in prompts]
    assert max(len(chunks) for chunks, _ in backend.steps) == 4
    assert len(backend.steps) < 50
    assert len(backend.threads) == 1 and threading.current_thread() not in backend.threads


def test_waiting_requests_start_in_order(start):
    engine = start(backend := ScriptedBackend(slots=1))
    prompts = [bytes([letter]) * (9 - n) for n, letter in enumerate(b"ABCDE")]
    streams = together(backend, *(lambda p=p: submit(engine, p, max_length=1) for p in prompts))
    assert all(result(stream).tokens == 1 for stream in streams)
    assert [bytes(chunks[0].tokens) for chunks, _ in backend.steps] == prompts


def test_a_long_prompt_is_prefilled_in_chunks_beside_a_running_stream(start):
    engine = start(backend := ScriptedBackend())
    long = b"0123456789" * 100
    streams = together(
        backend, lambda: submit(engine, max_length=60), lambda: submit(engine, long, max_length=1)
    )
    assert [result(stream).text for stream in streams] == [cold(b"?", 60), cold(long, 1)]
    reading = [chunks for chunks, _ in backend.steps[1:] if any(len(c.tokens) > 1 for c in chunks)]
    assert all(len(chunks) == 2 for chunks in reading)
    assert max(len(chunk.tokens) for chunks in reading for chunk in chunks) == 64


def test_each_conversation_goes_on_from_its_own_slot(start):
    engine = start(backend := ScriptedBackend(slots=2))
    histories = [b"system: " + name * 30 for name in (b"A", b"B")]
    for turn in range(3):
        for n, history in enumerate(histories):
            backend.steps.clear()
            end = result(submit(engine, history, max_length=1))
            assert end.text == cold(history, 1)
            assert backend.computed == len(history) - end.cached_tokens
            assert not turn or backend.computed == len(b"x more")
            histories[n] = history + end.text.encode() + b" more"


def test_a_shared_persona_is_copied_and_its_holder_kept(start):
    engine = start(ScriptedBackend(slots=2))
    first, second = b"persona " + b"A" * 50, b"persona B"
    cached = [result(submit(engine, prompt, max_length=1)) for prompt in (first, second, first)]
    assert [end.cached_tokens for end in cached] == [0, len(b"persona "), len(first) - 1]
    assert cached[1].text == cold(second, 1)


@pytest.mark.parametrize("can_rewind", [True, False])
def test_conversations_that_alternate_on_one_slot_never_see_each_other(start, can_rewind):
    engine = start(ScriptedBackend(slots=1, can_rewind=can_rewind))
    for prompt in [b"same start, A", b"same start, B", b"same start, A", b"same start, A", b"s"]:
        assert result(submit(engine, prompt)).text == cold(prompt)


def test_a_kv_cache_is_never_reused_under_another_adapter(start):
    engine = start(ScriptedBackend(slots=1, adapters=["a", "b"]))
    for adapter in ("a", "b", ""):
        end = result(submit(engine, b"one prompt", lora=adapter))
        assert (end.text, end.cached_tokens) == (cold(b"one prompt", adapter=adapter), 0)


def test_adapters_take_turns_of_many_steps(start):
    engine = start(backend := ScriptedBackend(adapters=["a", "b"]))
    length, names = 3 * BATCHES_PER_ADAPTER, ["a", "b", ""]
    streams = together(
        backend, *(lambda n=name: submit(engine, lora=n, max_length=length) for name in names)
    )
    assert [result(s).text for s in streams] == [cold(b"?", length, name) for name in names]
    used = [adapter for _, adapter in backend.steps]
    assert used[::BATCHES_PER_ADAPTER] == names * 3


@pytest.mark.parametrize("fault", [RuntimeError("out of memory"), {0: float("nan")}])
def test_a_failing_request_fails_alone(start, fault):
    def model(tokens, adapter):
        if tokens[0] != ord("!") or len(tokens) < 5:
            return hashing(tokens, adapter)
        if isinstance(fault, Exception):
            raise fault
        return fault

    engine = start(backend := ScriptedBackend(model))
    first, bad, last = together(
        backend, *(lambda p=prompt: submit(engine, p) for prompt in (b"A", b"!", b"B"))
    )
    with pytest.raises(SessionsError, match="Generation failed"):
        result(bad)
    assert [result(first).text, result(last).text] == [cold(b"A"), cold(b"B")]
    assert result(submit(engine, b"C")).text == cold(b"C")


@pytest.mark.parametrize(
    "is_too_large",
    [
        pytest.param(lambda chunks: len(chunks) > 1, id="two-sequences"),
        pytest.param(lambda chunks: len(chunks) > 2, id="three-sequences"),
        pytest.param(lambda chunks: sum(len(c.tokens) for c in chunks) > 50, id="many-tokens"),
    ],
)
def test_a_fault_of_large_batches_leads_to_smaller_ones(start, caplog, is_too_large):
    engine = start(backend := ScriptedBackend(), speculative_decoding=True)
    queued = threading.Event()

    def run_out_of_memory(chunks):
        queued.wait()
        if is_too_large(chunks):
            raise RuntimeError("out of memory")

    backend.before_step = run_out_of_memory
    prompts = [bytes([letter]) * 500 for letter in b"ABCD"]
    streams = [submit(engine, prompt, max_length=50) for prompt in prompts]
    queued.set()
    assert [result(stream).text for stream in streams] == [cold(prompt, 50) for prompt in prompts]
    assert backend.computed < 2 * 4 * 550
    assert 1 <= caplog.text.count("out of memory. Retrying with smaller batches") <= 4


def test_a_request_that_fails_at_any_batch_size_leaves_the_batches_large(start):
    def model(tokens, adapter):
        return 1 // 0 if tokens[0] == ord("!") else hashing(tokens, adapter)

    engine = start(backend := ScriptedBackend(model))
    with pytest.raises(SessionsError, match="Generation failed"):
        result(submit(engine, b"!" * 400))
    result(submit(engine, b"A" * 400, max_length=1))
    assert len(backend.steps[-1][0][0].tokens) == 400


def test_a_back_end_that_cannot_go_on_ends_the_engine_and_leaves_nobody_waiting(start):
    engine = start(backend := ScriptedBackend())
    backend.rewind = lambda slot, keep: 1 // 0
    with pytest.raises(Busy):
        result(submit(engine))
    assert engine.wait() and isinstance(engine.failure, ZeroDivisionError)


def test_an_abandoned_request_ends_before_the_next_step(start):
    engine = start(backend := ScriptedBackend(slots=1))
    end = result(
        submit(engine, cancellation=Cancellation(lambda: len(backend.steps) == 3), max_length=0)
    )
    assert (end.reason, end.text, len(backend.steps)) == ("cancelled", cold(b"?", 3), 3)


def test_a_request_cancelled_while_it_waits_never_runs(start):
    engine = start(backend := ScriptedBackend(slots=1))
    (cancelled := Cancellation()).cancel(CancelReason.REQUESTED)
    *_, last = together(
        backend,
        lambda: submit(engine, b"A"),
        lambda: submit(engine, b"B", cancelled),
        lambda: submit(engine, b"C"),
    )
    assert result(last).text == cold(b"C")
    assert backend.computed == 40


def test_nothing_is_streamed_unless_asked(start):
    engine = start(ScriptedBackend(reciting([*b"hello", EOS])))
    assert [event.text for event in submit(engine, stream=False)] == ["hello"]
