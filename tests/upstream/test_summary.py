"""The rolling summary, written through a stand-in for vLLM."""

from contextlib import closing

from sessions.caller import Caller
from sessions.config.loading import load_settings
from sessions.conversation.setup import Setup
from sessions.conversation.turn_prompts import Query
from sessions.conversation.turns import Turn
from sessions.params.sampling import DEFAULT_PARAMS
from sessions.records import ConversationId, Message
from sessions.service import build_service
from tests.support.memory import INSTRUCTION, lines
from tests.support.server import eventually
from tests.support.vllm import Vllm


def test_a_turn_interrupts_the_summary_which_then_goes_on(tmp_path, checkpoint):
    room, other = ConversationId("room"), ConversationId("other")
    with Vllm(checkpoint) as vllm:
        vllm.faults = [(2, "hang")]
        given = {"model": str(checkpoint), "upstream": vllm.url, "prefetch": False}
        folders = {"data_dir": tmp_path / "data", "cache_dir": tmp_path / "cache"}
        with closing(build_service(load_settings(given | folders, environ={}))) as service:
            service.conversations.put(other, Setup(), Caller())
            memory = {"summary": 60, "instruction": INSTRUCTION}
            service.conversations.put(
                room, Setup(messages=lines(range(16)), memory=memory), Caller()
            )
            eventually(lambda: vllm.seen)
            turn = service.turns.chat(
                Turn(other, Query(Message("user", "Hi")), DEFAULT_PARAMS), Caller()
            )
            next(turn)
            eventually(lambda: vllm.left, 20)
            *_, reply = turn
            assert reply.finished.text == vllm.reply
            assert service.idle_work.wait_until_done(20)
            with service.store.history(room) as history:
                assert history.conversation.next_summary.text.endswith(vllm.reply)
        first, _, resumed = (each["prompt"] for each in vllm.seen[:3])
        assert INSTRUCTION in vllm.tokenizer.decode(first)
        assert resumed == first + vllm.encode(vllm.reply)[:2]
