"""A converted model has transformers' token ids, special tokens and chat template."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer, Qwen2Tokenizer
from transformers.integrations.gguf import read_gguf_metadata

from sessions.backends.convert import UnsupportedModel, checkpoint_to_gguf
from sessions.backends.convert.probes import PROBES
from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer
from tests.support.tiny import CHATML, QWEN2, TEXT, TOKENIZERS, build_model, edit_json

TEXTS = [*PROBES, TEXT, "<|im_start|>user\nHi<|im_end|> there<|im_end|>the end", "a</s>b <s> c"]
AS_SAVED = {"tokenizer_class": "PreTrainedTokenizerFast"}
FIRST = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
METASPACE = {"normalizer": None, "pre_tokenizer": FIRST}
NO_PREFIX = {"normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}}
SENTENCEPIECE = {"tokenizer": "sentencepiece"}
MISTRAL = SENTENCEPIECE | {"model_type": "mistral", "sliding_window": None}


def assert_same_ids(file, folder, texts=TEXTS):
    tokenizer, reference = LlamaTokenizer(file), AutoTokenizer.from_pretrained(folder)
    for text in texts:
        assert tokenizer.encode(text, add_bos=tokenizer.wants_bos) == reference.encode(text), text
    assert (tokenizer.bos, tokenizer.eos) == (reference.bos_token_id, reference.eos_token_id)


@pytest.mark.parametrize(
    "options, settings, spec",
    [
        *(pytest.param({"tokenizer": kind}, {}, {}, id=kind) for kind in TOKENIZERS),
        pytest.param(SENTENCEPIECE, {"legacy": True}, {}, id="legacy"),
        pytest.param(SENTENCEPIECE, {"add_prefix_space": False}, {}, id="no-prefix-space"),
        pytest.param(SENTENCEPIECE, {"bos_token": ..., "eos_token": ...}, {}, id="class-defaults"),
        pytest.param(SENTENCEPIECE, {"add_bos_token": False}, {}, id="post-processor-decides"),
        pytest.param(SENTENCEPIECE, {"add_bos_token": True}, {"post_processor": None}, id="no-bos"),
        pytest.param(SENTENCEPIECE, {"tokenizer_class": ...}, {}, id="no-class"),
        pytest.param(SENTENCEPIECE, AS_SAVED, {}, id="prepending-normalizer"),
        pytest.param(SENTENCEPIECE, AS_SAVED, NO_PREFIX, id="replacing-normalizer"),
        pytest.param(SENTENCEPIECE, AS_SAVED, METASPACE, id="metaspace"),
        pytest.param(MISTRAL, {}, {}, id="mistral-is-not-rebuilt"),
        pytest.param(MISTRAL, {"legacy": True}, METASPACE, id="mistral-ignores-legacy"),
        pytest.param({"tokenizer": "gpt-2"}, {"tokenizer_class": "GPT2Tokenizer"}, {}, id="gpt2"),
        pytest.param(
            {"tokenizer": "llama-bpe"}, {"tokenizer_class": "LlamaTokenizerFast"}, {}, id="misnamed"
        ),
        pytest.param(QWEN2, {"bos_token": None, "eos_token": ...}, {}, id="qwen2-defaults"),
        pytest.param(QWEN2, {"tokenizer_class": "LlamaTokenizerFast"}, {}, id="r1-distill"),
        pytest.param({}, {"bos_token": None}, {}, id="no-bos-token"),
        pytest.param({}, {"eos_token": {"__type": "AddedToken", "content": "<|im_end|>"}}, {}),
    ],
)
def test_ids_equal_those_of_transformers(options, settings, spec, tmp_path, convert):
    folder = build_model(tmp_path / "model", **options)
    edit_json(folder / "tokenizer_config.json", **settings)
    edit_json(folder / "tokenizer.json", **spec)
    assert_same_ids(convert(folder), folder)


def test_llama3_as_older_libraries_saved_it(tmp_path, convert):
    folder = build_model(tmp_path / "model", "llama-bpe")
    bpe = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    del bpe["ignore_merges"]
    bpe["merges"] = [" ".join(pair) for pair in bpe["merges"][:-20]]  # So that the option matters.
    edit_json(folder / "tokenizer.json", model=bpe)
    assert_same_ids(convert(folder), folder)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "added_tokens.json"])
def test_tokens_added_outside_tokenizer_json(file, tmp_path, convert):
    folder = build_model(tmp_path / "model", padding=4)
    free = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    if file == "added_tokens.json":
        (folder / file).write_text(json.dumps({"<tool>": free}))
    else:
        edit_json(
            folder / file, added_tokens_decoder={free: {"content": "<tool>", "special": False}}
        )
    assert LlamaTokenizer(convert(folder)).encode("<tool>") == [free]
    assert_same_ids(convert(folder), folder, ["a <tool> b<tool>"])


def test_a_token_that_normalising_could_forge_is_unsupported(tmp_path, convert):
    folder = build_model(tmp_path / "model", **QWEN2, padding=1)
    free = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    token = {"content": "[THINK]", "special": False, "normalized": False}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={free: token})
    with pytest.raises(UnsupportedModel, match="THIN\u212a"):
        convert(folder)


def test_qwens_real_vocabulary(llama_cpp_models, tmp_path, convert):
    fields, _ = read_gguf_metadata(
        str(llama_cpp_models / "ggml-vocab-qwen2.gguf"),
        ("tokenizer.ggml.tokens", "tokenizer.ggml.merges"),
    )
    tokens = fields["tokenizer.ggml.tokens"]
    vocabulary = {text: i for i, text in enumerate(tokens[: tokens.index("<|endoftext|>")])}
    merges = [tuple(merge.split(" ")) for merge in fields["tokenizer.ggml.merges"]]
    original = Qwen2Tokenizer(
        vocabulary, merges, extra_special_tokens=["<|im_start|>", "<|im_end|>"]
    )
    original.add_tokens([AddedToken(t, normalized=False) for t in ("<tool_call>", "<think>")])
    folder = build_model(tmp_path / "model", **QWEN2, vocab_size=len(tokens), hidden_size=8)
    original.save_pretrained(folder)
    samples = (
        (llama_cpp_models / "ggml-vocab-qwen2.gguf.inp")
        .read_text()
        .split("\n__ggml_vocab_test__\n")
    )
    decomposed = "Vie\u0323\u0302t \u1112\u1161\u11ab \u212b \u0958 <think>\u0338"
    assert_same_ids(convert(folder), folder, [*TEXTS, *samples, decomposed])
    assert vocabulary["</s>"] not in LlamaTokenizer(convert(folder)).end_tokens


def test_every_end_token_ends_a_reply(model, convert):
    edit_json(model / "generation_config.json", eos_token_id=[300, 301, 302, 303, 304])
    tokenizer = LlamaTokenizer(convert(model))
    assert tokenizer.end_tokens == {300, 301, 302, 303, 304, *tokenizer.encode("<|im_end|>")}


@pytest.mark.parametrize(
    "in_settings, in_file, expected",
    [
        pytest.param(CHATML, None, CHATML, id="text"),
        pytest.param(CHATML, "é {{ x }}\n", "é {{ x }}\n", id="the-file-wins"),
        pytest.param(
            [{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}],
            None,
            "D",
            id="list",
        ),
        pytest.param(None, None, None, id="none"),
    ],
)
def test_the_chat_template(in_settings, in_file, expected, model, convert):
    edit_json(model / "tokenizer_config.json", chat_template=in_settings)
    if in_file:
        (model / "chat_template.jinja").write_text(in_file, encoding="utf-8")
    assert LlamaTokenizer(convert(model)).chat_template == expected


@pytest.fixture(scope="module")
def real_tokenizer(checkpoint, cache_dir):
    return LlamaTokenizer(checkpoint_to_gguf(checkpoint, cache_dir, "q8_0"))


@pytest.fixture(scope="module")
def as_trained(checkpoint):
    return Tokenizer.from_file(str(checkpoint / "tokenizer.json"))


@given(
    st.lists(st.sampled_from([*" \n\t'.,-1²éß你🙂", "the", "'s", "<|im_end|>", "42"])).map("".join)
)
def test_the_real_model_tokenises_as_it_was_trained(real_tokenizer, as_trained, text):
    assert real_tokenizer.encode(text) == as_trained.encode(text).ids


def test_the_real_models_special_tokens(real_tokenizer, reference_tokenizer):
    assert not real_tokenizer.wants_bos
    assert real_tokenizer.eos == reference_tokenizer.eos_token_id
    assert real_tokenizer.chat_template == reference_tokenizer.chat_template
