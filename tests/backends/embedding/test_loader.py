"""What is recognised, loaded and declined. tests/slow/test_embeddings.py checks the vectors."""

import json
from pathlib import Path

import numpy as np
import pytest
from gguf import PoolingType

from sessions.backends.embedding.base import Frame
from sessions.backends.embedding.loader import is_embedding_model, load_embedder
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from sessions.model_files.hub.files import model_files
from sessions.model_files.hub.name import HubName
from tests.support.embeddings import CLS, SEP, write_tiny_gguf
from tests.support.tiny_gguf import write_gguf


def load(path, **settings):
    return load_embedder(ModelSettings(model=str(path), threads=1, device="cpu", **settings))


def modules(*kinds, package="sentence_transformers.models"):
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    return [{"type": f"{package}.{k}", "path": p} for k, p in zip(kinds, paths, strict=True)]


def folder_with(folder, files):
    for name, content in ({"config.json": {}} | files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


PLAIN = {"modules.json": modules("Transformer", "Pooling"), "1_Pooling/config.json": {}}
DENSE = PLAIN | {"modules.json": modules("Transformer", "Pooling", "Dense")}
MODEL_CONFIG = "config_sentence_transformers.json"


def test_a_gguf_file_gives_the_same_unit_vectors_in_a_batch_as_alone(tmp_path):
    embedder = load(write_tiny_gguf(tmp_path / "e.gguf"))
    assert (embedder.max_tokens, embedder.dimensions) == (64, 32)
    assert embedder.frame == Frame([CLS], [SEP])
    inputs = [embedder.tokenize(text) for text in ("a", "some words", "x" * 62)]
    together = embedder.embed(inputs)
    alone = np.concatenate([embedder.embed([tokens]) for tokens in inputs])
    np.testing.assert_allclose(together, alone, atol=2e-3)
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), 1, atol=1e-5)
    assert together[0] @ together[1] < 0.99
    embedder.close()


def test_closing_releases_the_file_and_refuses_further_use(tmp_path):
    path = write_tiny_gguf(tmp_path / "e.gguf")
    embedder = load(path)
    assert str(path) in Path("/proc/self/maps").read_text()
    embedder.close()
    embedder.close()
    assert str(path) not in Path("/proc/self/maps").read_text()
    with pytest.raises(RuntimeError, match="closed"):
        embedder.tokenize("a")


@pytest.mark.parametrize(("length", "limit"), [(16, 16), (4096, 64)])
def test_length_only_lowers_the_limit(tmp_path, length, limit):
    embedder = load(write_tiny_gguf(tmp_path / "e.gguf"), length=length)
    assert embedder.max_tokens == limit
    embedder.close()


def test_a_causal_model_takes_a_long_input_in_several_passes(tmp_path):
    path = write_gguf(tmp_path / "e.gguf", "llama", pooling=PoolingType.LAST)
    assert is_embedding_model(path)
    vectors = []
    for batch_size in (64, 512):
        embedder = load(path, batch_size=batch_size, length=512)
        embedder.embed([embedder.tokenize("This must leave nothing in the KV cache.")])
        vectors.append(embedder.embed([embedder.tokenize("One more word. " * 10)]))
        embedder.close()
    np.testing.assert_allclose(*vectors, atol=5e-3)


def test_other_gguf_files_are_declined(tmp_path):
    chat = write_gguf(tmp_path / "chat.gguf", "llama")
    reranker = write_tiny_gguf(tmp_path / "rank.gguf", PoolingType.RANK)
    for path, reason in ((chat, "like a chat model"), (reranker, "it is a reranker")):
        assert not is_embedding_model(path)
        with pytest.raises(StartError, match=f"not an embedding model: {reason}"):
            load(path)
        assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_label_makes_a_classifier_only_without_a_pooling_type(tmp_path):
    like_bge = write_tiny_gguf(tmp_path / "e.gguf", PoolingType.CLS, labels=["LABEL_0"])
    assert is_embedding_model(like_bge)
    embedder = load(like_bge)
    assert embedder.embed([embedder.tokenize("a")]).shape == (1, 32)
    embedder.close()
    classifier = write_tiny_gguf(tmp_path / "c.gguf", None, labels=["LABEL_0"])
    assert not is_embedding_model(classifier)
    with pytest.raises(StartError, match="a classifier"):
        load(classifier)


def test_recognising_gguf_files(tmp_path):
    path = write_tiny_gguf(tmp_path / "e.gguf")
    assert is_embedding_model(path) and is_embedding_model(tmp_path)
    assert is_embedding_model(write_tiny_gguf(tmp_path / "encoder.gguf", pooling=None))
    path.write_bytes(path.read_bytes()[:60])
    assert not is_embedding_model(path)
    assert not is_embedding_model(tmp_path / "missing")


@pytest.mark.parametrize(
    ("files", "is_recognised", "reason"),
    [
        ({"config.json": {"architectures": ["LlamaForCausalLM"]}}, False, "it generates text"),
        ({"config.json": {"architectures": ["BertForSequenceClassification"]}}, False, "reranker"),
        (PLAIN | {MODEL_CONFIG: {"model_type": "CrossEncoder"}}, False, "reranker"),
        (PLAIN | {MODEL_CONFIG: {"model_type": "SparseEncoder"}}, False, "no single dense vector"),
        ({}, False, "has no modules.json"),
        ({"modules.json": {}}, False, "is not a list"),
        ({"modules.json": [{"type": "x", "path": "../x"}]}, False, "outside its folder"),
        ({"modules.json": modules("Transformer", "LSTM", "Pooling")}, True, "Transformer, LSTM"),
        ({"modules.json": modules("Transformer", "Pooling", package="own")}, True, "own.Pooling"),
        ({"modules.json": PLAIN["modules.json"]}, True, "in 1_Pooling, config.json cannot be"),
        (PLAIN | {"1_Pooling/config.json": {"pooling_mode": "median"}}, True, "'median'"),
        (PLAIN | {"sentence_bert_config.json": {"max_seq_length": "8"}}, True, "whole number"),
        (PLAIN | {"sentence_bert_config.json": {"model_args": {"a": 1}}}, True, "sets model_args"),
        (PLAIN | {MODEL_CONFIG: {"default_prompt_name": "query"}}, True, "its default prompt"),
        (DENSE | {"2_Dense/config.json": {"activation_function": "own.F"}}, True, "own.F"),
    ],
)
def test_other_checkpoints_are_declined(tmp_path, files, is_recognised, reason):
    folder = folder_with(tmp_path, files)
    assert is_embedding_model(folder) == is_recognised
    with pytest.raises(StartError, match=reason):
        load(folder)


def test_the_hub_download_has_the_modules_in_one_format():
    needed = ["config.json", "model.safetensors", "modules.json", MODEL_CONFIG]
    needed += ["sentence_bert_config.json", "1_Pooling/config.json", "2_Dense/config.json"]
    needed += ["2_Dense/model.safetensors", "3_Dense/config.json", "3_Dense/pytorch_model.bin"]
    others = ["2_Dense/pytorch_model.bin", "onnx/config.json", "onnx/model.onnx"]
    assert sorted(model_files(HubName("a/b"), needed + others, Path)) == sorted(needed)
