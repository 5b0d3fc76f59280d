"""Embeddings on a GPU equal those on a CPU, which tests/slow/test_embeddings.py checks."""

import json
from contextlib import closing

import numpy as np
import pytest
import transformers

from sessions.backends.embedding.loader import load_embedder
from sessions.config.settings import ModelSettings
from tests.support.embeddings import TINY_BERT, VOCABULARY, write_tiny_gguf

pytestmark = pytest.mark.gpu


def embed(path, device):
    with closing(load_embedder(ModelSettings(model=str(path), device=device))) as embedder:
        return embedder.embed([embedder.tokenize(text) for text in ("a", "two words", "and more")])


def test_a_checkpoint(tmp_path):
    transformers.BertModel(transformers.BertConfig(**TINY_BERT)).save_pretrained(tmp_path)
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocabulary).save_pretrained(tmp_path)
    paths = {"Transformer": "", "Pooling": "pooling"}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in paths.items()]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "pooling").mkdir()
    (tmp_path / "pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    np.testing.assert_allclose(embed(tmp_path, "cuda"), embed(tmp_path, "cpu"), atol=1e-4)


def test_a_gguf_file(tmp_path):
    pytest.importorskip("llama_cpp")
    write_tiny_gguf(file := tmp_path / "model.gguf")
    np.testing.assert_allclose(embed(file, "cuda"), embed(file, "cpu"), atol=5e-3)
