"""Embeddings against the reference implementations: sentence-transformers and llama-server."""

import json
import signal
import weakref
from contextlib import closing

import numpy as np
import openai
import psutil
import pytest
import torch
import transformers
from gguf import PoolingType
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from sessions.backends.embedding.loader import is_embedding_model, load_embedder
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from sessions.model_files.source import find_model
from tests.support.embeddings import MINILM, TINY_BERT, VOCABULARY, convert_bert
from tests.support.llama_server import LlamaServer
from tests.support.openai_client import connect
from tests.support.server import SCRIPTED, Server, eventually, response_on
from tests.support.tiny_gguf import write_gguf

SHORT_TEXTS = ["a", "Two Words", "  A longer text, with MORE in it!\n", "one [SEP] two"]
TEXTS = [*SHORT_TEXTS, "Ünïcödé, 日本語 and 🙂", "def f(x):\n\treturn x", "The ferry leaves. " * 60]
ARCHITECTURES = {
    "bert": TINY_BERT,
    "roberta": TINY_BERT | {"pad_token_id": 0},
    "mpnet": TINY_BERT,
    "qwen3": TINY_BERT | {"num_key_value_heads": 2, "head_dim": 16},
    "t5": {"vocab_size": len(VOCABULARY), "d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1},
}


def load(path):
    return closing(load_embedder(ModelSettings(model=str(path), threads=1, device="cpu")))


def embed(path, texts):
    with load(path) as embedder:
        return embedder.embed([embedder.tokenize(text) for text in texts])


def build(folder, pooling="mean", head=(), architecture="bert", **options):
    """Save a tiny random checkpoint as sentence-transformers does."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **ARCHITECTURES[architecture])
    transformers.AutoModel.from_config(config).save_pretrained(folder / "base")
    vocab = {token: index for index, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocab, do_lower_case=False).save_pretrained(folder / "base")
    chain = [modules.Transformer(str(folder / "base"), max_seq_length=48)]
    chain += [modules.Pooling(32, pooling), *head]
    SentenceTransformer(modules=chain, device="cpu", **options).save(
        str(folder / "model"), create_model_card=False
    )
    return folder / "model"


def assert_matches_reference(folder):
    expected = SentenceTransformer(str(folder), device="cpu").encode(SHORT_TEXTS)
    np.testing.assert_allclose(embed(folder, SHORT_TEXTS), expected, atol=1e-5)


@pytest.fixture(scope="module")
def minilm():
    return find_model(MINILM)


@pytest.fixture(scope="module")
def reference(minilm):
    return SentenceTransformer(str(minilm), device="cpu")


@pytest.fixture(scope="module")
def minilm_gguf(minilm, tmp_path_factory):
    return convert_bert(minilm, tmp_path_factory.mktemp("gguf") / "minilm.gguf")


def test_the_real_checkpoint(minilm, reference):
    assert is_embedding_model(minilm)
    with load(MINILM) as embedder:
        assert (embedder.max_tokens, embedder.dimensions) == (reference.max_seq_length, 384)
        vectors = embedder.embed([embedder.tokenize(text) for text in TEXTS])
        weights = weakref.ref(next(embedder._model.parameters()))
    np.testing.assert_allclose(vectors, reference.encode(TEXTS), atol=1e-5)
    assert weights() is None


@pytest.mark.usefixtures("tiktoken_cache")
def test_the_server_with_the_real_model_a_disconnect_and_a_shutdown(tmp_path, reference):
    with Server(tmp_path, "--embedding-model", MINILM, "--threads", 1, command=SCRIPTED) as server:
        create = connect(server, strict=False).embeddings.create
        worker = psutil.Process(server.worker_pid)

        def large_request():
            """It takes minutes, and is being computed when this returns."""
            before = worker.cpu_times().user
            connection = server.send("/v1/embeddings", {"input": TEXTS[-1:] * 2000})
            eventually(lambda: worker.cpu_times().user > before + 2)
            return connection

        vectors = [each.embedding for each in create(input=TEXTS, model="any").data]
        np.testing.assert_allclose(vectors, reference.encode(TEXTS), atol=1e-5)
        with large_request():
            [hello] = create(input=[[9906, 11, 1917, 0]], model="text-embedding-ada-002").data
            assert server.complete("Hi")["text"]
            assert server.log.count("POST /v1/embeddings") == 2
        np.testing.assert_allclose(hello.embedding, reference.encode("Hello, world!"), atol=1e-5)
        eventually(lambda: "POST /v1/embeddings 400" in server.log)
        with large_request() as connection:
            server.stop(signal.SIGINT)
            assert response_on(connection).status == 503
        assert "Traceback" not in server.log


def test_without_an_embedding_model_the_error_says_how_to_get_one(tmp_path):
    with (
        Server(tmp_path, command=SCRIPTED) as server,
        pytest.raises(openai.NotFoundError, match="--embedding-model"),
    ):
        connect(server).embeddings.create(input="Hello", model="text-embedding-3-small")


def test_the_real_weights_as_gguf(minilm_gguf, reference):
    np.testing.assert_allclose(embed(minilm_gguf, TEXTS), reference.encode(TEXTS), atol=1e-3)


@pytest.mark.parametrize("kind", ["mean", "cls", "causal"])
def test_gguf_files_against_llama_server(kind, minilm, minilm_gguf, tmp_path):
    path, texts = minilm_gguf, TEXTS
    if kind == "cls":
        path = convert_bert(minilm, tmp_path / "cls.gguf", PoolingType.CLS)
    elif kind == "causal":
        path = write_gguf(tmp_path / "last.gguf", "llama", pooling=PoolingType.LAST)
        texts = TEXTS[:-1]
    with LlamaServer(tmp_path, path, "--embeddings") as peer:
        reply = peer.http.post("/v1/embeddings", json={"input": texts}).json()
    expected = [entry["embedding"] for entry in reply["data"]]
    np.testing.assert_allclose(embed(path, texts), expected, atol=2e-3)


@pytest.mark.parametrize("pooling", [*modules.Pooling.POOLING_MODES, ("mean", "cls")], ids=str)
def test_pooling_modes(pooling, tmp_path):
    assert_matches_reference(build(tmp_path, pooling))


@pytest.mark.parametrize(
    ("architecture", "pooling"),
    [("roberta", "cls"), ("mpnet", "mean"), ("qwen3", "lasttoken"), ("t5", "mean")],
)
def test_architectures(architecture, pooling, tmp_path):
    assert_matches_reference(build(tmp_path, pooling, architecture=architecture))


def test_dense_layers_a_default_prompt_and_truncation(tmp_path):
    head = [
        modules.Dense(32, 24),
        modules.Dense(24, 24, bias=False, activation_function=None, use_residual=True),
        modules.Dense(24, 16, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
    ]
    prompt = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    assert_matches_reference(build(tmp_path, head=head, truncate_dim=12, **prompt))


def test_the_files_of_older_releases(tmp_path):
    dense = modules.Dense(64, 8)
    folder = build(tmp_path, ("cls", "max"), [dense])
    (folder / "2_Dense/model.safetensors").unlink()
    torch.save(dense.state_dict(), folder / "2_Dense/pytorch_model.bin")
    flags = {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
    pooling = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": False, **flags}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    options = {"max_seq_length": 40, "do_lower_case": True}
    (folder / "sentence_bert_config.json").write_text(json.dumps(options))
    assert_matches_reference(folder)
    with load(folder) as embedder:
        assert embedder.max_tokens == 40
        assert embedder.tokenize("ABC") == embedder.tokenize("abc")


def test_the_limit_leaves_room_for_robertas_position_offset(tmp_path):
    folder = build(tmp_path, architecture="roberta")
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 64}')
    with load(folder) as embedder:
        assert embedder.max_tokens == 63
        assert embedder.embed([[5] * 63]).shape == (1, 32)


def test_modules_that_do_not_fit_together_are_declined(tmp_path):
    with pytest.raises(StartError, match="cannot load"):
        load(build(tmp_path, head=[modules.Dense(31, 8)]))
