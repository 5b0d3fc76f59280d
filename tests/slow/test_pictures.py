"""SmolVLM on real weights, with llama-server and transformers as oracles."""

import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.quantised import projector, quantised
from tests.support.llama_server import LlamaServer
from tests.support.pictures import SMOLVLM, drawn, encoded
from tests.support.server import Server, computed

pytestmark = pytest.mark.usefixtures("mtmd")

QUESTION = "What colour is the stripe? Answer in one word."
PICTURE = drawn("green", (2048, 512), "rectangle")  # A wide picture has few tiles.


def by_transformers():
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32")
    parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[PICTURE], return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    output = model.generate(**inputs, max_new_tokens=6, do_sample=False)
    return processor.decode(output[0, length:], skip_special_tokens=True).strip(), length


def test_the_answer_is_the_oracles_and_survives_a_restart(tmp_path, cache_dir):
    model, mmproj = quantised(SMOLVLM, "Q8_0"), ("--mmproj", projector(SMOLVLM))
    flags = ["-m", model, *mmproj, "--cache-dir", cache_dir, "--prefill-chunk", 64]
    fields = {"temperature": 0, "max_tokens": 6}
    with Server(tmp_path / "ours", *flags) as server:
        server.put(uuid="a")
        ours = server.chat("a", QUESTION, images=[encoded(PICTURE)], **fields)
        server.stop()
    with Server(tmp_path / "ours", *flags) as server:
        again = server.chat("a", QUESTION, **fields)
    assert "green" in ours["text"].lower() and "green" in again["text"].lower()
    assert computed(again) < 30

    url = {"url": f"data:image/png;base64,{encoded(PICTURE)}"}
    parts = [{"type": "image_url", "image_url": url}, {"type": "text", "text": QUESTION}]
    with LlamaServer(tmp_path / "peer", model, *mmproj, "--threads", 2, context=1024) as peer:
        body = {"messages": [{"role": "user", "content": parts}], **fields}
        theirs = peer._ok(peer.http.post("/v1/chat/completions", json=body))
    text, length = by_transformers()
    assert ours["text"].strip() == theirs["choices"][0]["message"]["content"].strip() == text
    # The template leaves out a space before a picture, and the tiles' line breaks merge otherwise.
    assert abs(ours["prompt_tokens"] - theirs["usage"]["prompt_tokens"]) <= 3
    assert abs(ours["prompt_tokens"] - length) <= 3
