import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sessions.engine.base import CacheOwner, Prefix
from tests.support.engine import result, settle, submit
from tests.support.scripted import ScriptedBackend, hashing

pytestmark = pytest.mark.usefixtures("quick_idle")

OWNER = CacheOwner("", "a")
PERSONA = b"You keep the lighthouse. " * 12


@pytest.mark.parametrize("deleted", [False, True])
def test_a_hint_that_waits_for_the_database_holds_up_no_request(start, deleted):
    engine = start(ScriptedBackend())
    entered, unlocked = threading.Event(), threading.Event()

    def hint():
        entered.set()
        assert unlocked.wait(60)
        return [Prefix(list(PERSONA), "")]

    engine.prefetch(OWNER, hint)
    entered.wait()
    assert result(submit(engine)).tokens == 20
    assert not engine.wait_until_idle(0.05)
    if deleted:
        engine.forget(OWNER)
    unlocked.set()
    settle(engine)
    assert result(submit(engine, PERSONA + b"Hi")).cached_tokens == (0 if deleted else len(PERSONA))


def test_a_hint_that_raises_is_logged_and_the_others_are_prefetched(start, caplog):
    engine = start(ScriptedBackend())
    engine.prefetch(OWNER, lambda: [Prefix(list(PERSONA), "")])
    engine.prefetch(CacheOwner("", "broken"), lambda: 1 // 0)
    settle(engine)
    assert "Prefetch failed" in caplog.text
    assert result(submit(engine, PERSONA + b"Hi")).cached_tokens == len(PERSONA)


def test_concurrent_chats_with_prefetch_and_speculative_decoding_get_their_own_text(
    start, cheap_drafts
):
    def model(tokens, adapter):
        """Mostly repeats itself, so that drafts are both accepted and rejected."""
        letter = hashing(tokens, adapter)
        return letter if letter < ord("d") or len(tokens) < 5 else tokens[-5]

    def expected(prompt, length):
        tokens = list(prompt)
        for _ in range(length):
            tokens.append(model(tokens, ""))
        return bytes(tokens[len(prompt) :]).decode()

    engine = start(
        ScriptedBackend(model, slots=4), speculative_decoding=True, prefetch=True, kv_cache_ram=1
    )

    def chat(name):
        chance, owner, history, ends = random.Random(name), CacheOwner("", name), PERSONA, []
        for turn in range(8):
            history += f"{name} {turn}: ".encode()
            ends.append(result(submit(engine, history, source=owner)))
            assert ends[-1].text == expected(history, 20)
            history += ends[-1].text.encode() + b"\nUSER "
            engine.prefetch(owner, lambda tokens=history: [Prefix(list(tokens), "")])
            if chance.random() < 0.2:
                engine.forget(owner)
            elif chance.random() < 0.5:
                settle(engine)
        return ends

    with ThreadPoolExecutor(6) as pool:
        ends = [end for chat_ends in pool.map(chat, "abcdef") for end in chat_ends]
    assert 0 < sum(end.accepted for end in ends) < sum(end.drafted for end in ends)
