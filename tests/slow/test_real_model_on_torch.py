"""The real model's tests for each back end, on Transformers and on ExLlamaV2's stand-in kernels."""

from inspect import signature

import pytest

from tests.support import MODEL
from tests.support.server import Server
from tests.web import conftest
from tests.web import test_real_model as shared
from tests.web.test_real_model import GREEDY, PERSONA

adapters, server, uuid = shared.adapters, shared.server, conftest.uuid
globals().update(
    (name, test)
    for name, test in vars(shared).items()
    if name.startswith("test_") and "server" in signature(test).parameters
)


@pytest.fixture(scope="module", params=["transformers", "exllamav2"])
def backend(request):
    return request.param


def test_a_conversation_goes_on_under_another_back_end_and_model(tmp_path, cache_dir):
    with Server(
        tmp_path, "-m", MODEL, "-c", 256, "--cache-dir", cache_dir, "--prefill-chunk", 64
    ) as first:
        first.put(uuid="a", messages=[PERSONA])
        reply = first.chat("a", "Hi", **GREEDY)
    with Server(tmp_path, "-m", "openai-community/gpt2", "--prefill-chunk", 64) as second:
        assert "Not using llama.cpp" in second.log
        assert second.get("/health")["context_length"] == 1024
        text = f"{PERSONA['content']}USER: Hi\nASSISTANT:{reply['text']}\nUSER: Bye\nASSISTANT:"
        assert second.get("/sessions/a/prompt", query="Bye")["text"] == text
        assert second.chat("a", "Bye", **GREEDY)["type"] == "transformers"
        assert len(second.said("a")) == 4
        assert second.complete("One, two, three,", **GREEDY)["text"].startswith(" four, five")
