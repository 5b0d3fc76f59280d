"""A malformed checkpoint gets a one-line error, and a bug of ours is not blamed on the files."""

import json

import pytest

from sessions.backends.convert.architecture import Architecture
from sessions.backends.convert.tokenizer import SourceTokenizer
from sessions.backends.convert.weights import checkpoint_tensors
from sessions.backends.exllama.config import supported_config
from sessions.backends.loader import load_tokenizer
from sessions.backends.selection import choices
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from sessions.model_files.checkpoint import tokenizer_files
from sessions.model_files.checkpoint.files import InvalidFile, explain_errors, read_json
from tests.support.tiny import build_tokenizer, edit_json

TOKEN = {"content": "<|im_end|>", "special": True, "lstrip": False}
ROPE = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
FILES = {
    "config.json": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "tokenizer_class": None,
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
        "sliding_window": None,
        "layer_types": ["full_attention"],
        "quantization_config": None,
        "rope_parameters": ROPE | {"full_attention": None},
        "text_config": None,
    },
    "generation_config.json": {"eos_token_id": [1]},
    "tokenizer_config.json": {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": TOKEN,
        "pad_token": TOKEN,
        "added_tokens_decoder": {"481": TOKEN},
        "extra_special_tokens": [TOKEN],
        "chat_template": [{"name": "default", "template": "{{ messages }}"}],
    },
}
ODD_VALUES = [None, True, -1, 0.5, "text", [[]], {"key": {}}]


@pytest.fixture
def folder(tmp_path):
    build_tokenizer(tmp_path)
    for name, content in FILES.items():
        (tmp_path / name).write_text(json.dumps(content))
    return tmp_path


def check_convertible(folder):
    with explain_errors(folder):
        config = read_json(folder / "config.json")
        SourceTokenizer(folder, config, Architecture(config).vocabulary_size)


def tokenizer_of(folder):
    return load_tokenizer(ModelSettings(model=str(folder)))


def choose_backend(folder):
    return choices(folder, ModelSettings(device="cpu"))


READERS = [check_convertible, supported_config, tokenizer_of, choose_backend]


def mutations(node):
    """Copies of a JSON value in which one member is removed or replaced by an odd value."""
    if isinstance(node, list) and node:
        for first in [*ODD_VALUES, *mutations(node[0])]:
            yield [first, *node[1:]]
    elif isinstance(node, dict) and len(node) < 50:  # Skip the entries of the vocabulary.
        for key, value in node.items():
            yield {other: kept for other, kept in node.items() if other != key}
            for replacement in [*ODD_VALUES, *mutations(value)]:
                yield node | {key: replacement}


@pytest.mark.parametrize("name", [*FILES, "tokenizer.json"])
def test_a_field_of_any_type_is_accepted_or_refused_in_one_line(folder, name):
    for read in READERS:
        read(folder)
    refusals = []
    for content in mutations(json.loads((folder / name).read_text())):
        (folder / name).write_text(json.dumps(content))
        for read in READERS:
            try:
                read(folder)
            except StartError as error:
                refusals.append(str(error))
    assert all(str(folder) in line and "\n" not in line for line in refusals)
    assert refusals or name == "generation_config.json"  # Unusable end tokens are ignored.


@pytest.mark.parametrize(
    "name, changes, reason",
    [
        ("config.json", {"text_config": {"vocab_size": "9"}}, "text_config.vocab_size cannot be"),
        ("tokenizer.json", {"model": ...}, "in tokenizer.json, model is missing"),
        ("tokenizer_config.json", {"eos_token": {}}, "eos_token.content is missing"),
        ("tokenizer_config.json", {"chat_template": "\ud800"}, "is not valid Unicode"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"x": TOKEN}}, "has the id 'x'"),
    ],
)
def test_the_error_names_the_field(folder, name, changes, reason):
    edit_json(folder / name, **changes)
    with pytest.raises(StartError, match=f"{reason}.*Repair its files"):
        tokenizer_of(folder)


def test_a_shard_index_needs_its_weight_map(folder):
    (folder / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(InvalidFile, match="weight_map is missing"):
        checkpoint_tensors(folder)


@pytest.mark.parametrize("read", [check_convertible, tokenizer_of])
@pytest.mark.parametrize("kind", [AttributeError, KeyError, TypeError, ValueError])
def test_our_own_exception_is_not_reported_as_a_broken_file(folder, monkeypatch, read, kind):
    def bug(*_, **__):
        raise kind("a bug")

    monkeypatch.setattr(tokenizer_files, "AddedToken", bug)
    with pytest.raises(kind, match="a bug"):
        read(folder)
