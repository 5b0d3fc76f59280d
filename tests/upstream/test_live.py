"""Following and stopping a turn that runs on a stand-in for vLLM."""

from tests.support.server import eventually
from tests.support.two_keys import TwoKeyServer, answer_on
from tests.support.vllm import Vllm


def test_a_reply_that_is_not_streamed_is_followed_and_stopped(tmp_path, checkpoint):
    with (
        Vllm(checkpoint) as vllm,
        TwoKeyServer(tmp_path, "-m", checkpoint, "--upstream", vllm.url, "--no-prefetch") as server,
    ):
        server.put(uuid="room")
        vllm.faults = [(1, "hang"), (1, "hang")]
        so_far = vllm.tokenizer.decode(vllm.encode(vllm.reply)[:1])
        with server.start("room", query="Gone"):
            pass
        eventually(lambda: vllm.left and not server.live("room")["turns"], 20)
        with server.start("room", query="Hi") as running:
            turn = server.turn("room", lambda turn: turn["text"] == so_far)
            assert server.post("room", "cancel", turn=turn["id"]).json() == {"cancelled": True}
            assert answer_on(running)["finish_reason"] == "cancelled"
        assert server.said("room") == ["Hi", so_far]
