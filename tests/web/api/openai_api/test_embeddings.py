"""/v1/embeddings, on tiny GGUF models."""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import openai
import pytest
from gguf import PoolingType

from tests.support.embeddings import CLS, SEP, VOCABULARY, write_tiny_gguf
from tests.support.hub import Hub
from tests.support.openai_client import connect
from tests.support.server import SCRIPTED, Server, eventually

pytestmark = pytest.mark.slow

HELLO = "Hello, world!"
HELLO_IN_CL100K = [9906, 11, 1917, 0]


@contextmanager
def serving(folder, files, *flags):
    tables = (
        f'[models.{name}]\nmodel = "{file}"\nembedding = true' for name, file in files.items()
    )
    (folder / "config.toml").write_text("\n".join(tables))
    flags += ("--config", folder / "config.toml", "--model-name", "talker", "--threads", 1)
    with Server(folder, *flags, command=SCRIPTED) as server:
        yield server
        assert "A request failed" not in server.log


def embedding_with(server):
    create = connect(server, strict=False).embeddings.create

    def embed(input, model="first", **fields):
        return np.array(
            [each.embedding for each in create(input=input, model=model, **fields).data]
        )

    return embed


@pytest.fixture(scope="module")
def embedding_server(tmp_path_factory, tiktoken_cache):
    """With one embedding model, which answers to any name."""
    folder = tmp_path_factory.mktemp("embeddings")
    with serving(folder, {"first": write_tiny_gguf(folder / "first.gguf")}) as server:
        yield server


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    (folder / "models").mkdir()
    write_tiny_gguf(folder / "models/second.gguf", seed=1)
    files = {
        "first": write_tiny_gguf(folder / "first.gguf"),
        "reranker": write_tiny_gguf(folder / "reranker.gguf", PoolingType.RANK),
    }
    with serving(folder, files, "--models-dir", folder / "models", "--max-loaded", 1) as server:
        yield server


@pytest.fixture(scope="module")
def embed(embedding_server):
    return embedding_with(embedding_server)


def test_the_reply(embedding_server):
    # LiteLLM has sent a null format, and Vercel's SDK sends `user`.
    body = {"input": ["ab", "c"], "encoding_format": None, "user": "u", "model": "unknown"}
    reply = embedding_server.http.post("/v1/embeddings", json=body).json()
    assert openai.types.CreateEmbeddingResponse.model_validate(reply).model == "first"
    assert reply["usage"] == {"prompt_tokens": 7, "total_tokens": 7}
    assert [(each["index"], len(each["embedding"])) for each in reply["data"]] == [(0, 32), (1, 32)]


def test_base64_which_the_sdk_asks_for_has_the_same_values(embed):
    np.testing.assert_array_equal(embed(HELLO), embed([HELLO], encoding_format="float"))


def test_a_long_list_keeps_its_order(embed):
    texts = [f"{number} {'x' * (number % 50)}" for number in range(300)]
    together = embed(texts)
    for index in (0, 49, 123, 299):
        np.testing.assert_allclose(together[index], embed(texts[index])[0], atol=2e-3)


def test_dimensions_truncate_and_normalise(embed):
    start = embed(HELLO)[0, :8]
    np.testing.assert_allclose(embed(HELLO, dimensions=8)[0], start / np.linalg.norm(start), 1e-5)


@pytest.mark.parametrize("model", ["first", "unknown"])
def test_the_models_own_token_ids(embed, model):
    tokens = [CLS, VOCABULARY.index("a"), VOCABULARY.index("##b"), SEP]
    np.testing.assert_array_equal(embed(tokens, model), embed("ab"))
    np.testing.assert_array_equal(embed([tokens, tokens], model), embed(["ab", "ab"]))


@pytest.mark.parametrize("model", ["text-embedding-ada-002", "nomic-embed-text"])
def test_langchains_token_ids_are_decoded(embed, model):
    np.testing.assert_array_equal(embed([HELLO_IN_CL100K], model), embed(HELLO))


def test_an_openai_name_means_openais_ids_even_if_they_look_like_ours(embed):
    np.testing.assert_array_equal(embed([CLS, 64, SEP], "text-embedding-3-small"), embed("#a$"))


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({}, "input", "is required"),
        ({"input": []}, "input", "empty list"),
        ({"input": ""}, "input[0]", "is empty"),
        ({"input": [[1], []]}, "input[1]", "is empty"),
        ({"input": ["a", [1]]}, "input", "should be a text"),
        ({"input": [1, True]}, "input", "should be a text"),
        ({"input": [[1.5]]}, "input", "should be a text"),
        ({"input": 7}, "input", "should be a text"),
        ({"input": ["a"] * 2049}, "input", "the limit is 2048"),
        ({"input": "a", "dimensions": 33}, "dimensions", "at most 32"),
        ({"input": "a", "dimensions": 0}, "dimensions", "greater than"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
        ({"input": "a", "model": "talker"}, "model", "is a chat model"),
        ({"input": [CLS, 999, SEP], "model": "first"}, "input[0]", "the model's vocabulary"),
        ({"input": [[1], [-1]]}, "input[1]", "cl100k_base"),
        ({"input": [10**30]}, "input[0]", "cl100k_base"),
        ({"input": [[11, 13]], "model": "first"}, "input[0]", "check_embedding_ctx_length=False"),
        ({"input": [[11, 13]], "model": "gpt-4o"}, "input[0]", "another model's vocabulary"),
    ],
)
def test_bad_requests(embedding_server, body, param, words):
    response = embedding_server.http.post("/v1/embeddings", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"]


@pytest.mark.parametrize(
    ("fits", "too_long", "size"),
    [
        ("x" * 62, "x" * 63, "65 tokens"),
        ("x", "x" * 70_000, "over 65536 characters"),
        ([64], [264] * 63, "65 tokens"),
        ([64], [264] * 70_000, "70000 token ids"),
    ],
    ids=["text", "huge text", "ids", "huge ids"],
)
def test_an_input_that_is_too_long_is_named(embed, fits, too_long, size):
    with pytest.raises(
        openai.BadRequestError, match=rf"input\[1\] has {size}.* 64 tokens"
    ) as error:
        embed([fits, too_long], "unknown")
    assert (error.value.code, error.value.param) == ("context_length_exceeded", "input[1]")


def test_a_model_from_the_folder_loads_beside_the_chat_model(several):
    embed = embedding_with(several)
    assert not np.allclose(embed(HELLO, "second"), embed(HELLO), atol=0.05)
    assert {"first", "second"} <= {each["id"] for each in several.get("/v1/models")["data"]}
    assert "Unloaded talker" not in several.log


def test_a_model_is_unloaded_by_hand_and_loads_again(embedding_server, embed):
    before = embed(HELLO)
    reply = embedding_server.http.post("/models/unload", json={"model": "first"}).json()
    assert (reply["type"], reply["status"]["value"]) == ("embedding", "unloaded")
    assert "first.gguf" not in Path(f"/proc/{embedding_server.worker_pid}/maps").read_text()
    np.testing.assert_array_equal(embed(HELLO), before)


def test_a_model_that_cannot_load_fails_only_its_own_requests(several):
    embed = embedding_with(several)
    with pytest.raises(openai.APIStatusError, match="it is a reranker"):
        embed(HELLO, "reranker")
    assert embed(HELLO).shape == (1, 32)


def test_with_truncate_a_long_input_is_its_start(embed):
    start = embed("a" * 62)[0]
    texts = ["a" * 62 + " b", "a" * 62 + " c" * 50_000, "b"]
    *cut, short = embed(texts, extra_body={"truncate": True})
    np.testing.assert_allclose([*cut, short], [start, start, embed("b")[0]], atol=1e-3)


def test_a_tables_model_is_recognised_here_or_once_it_is_downloaded(tmp_path):
    file = write_tiny_gguf(tmp_path / "e.gguf")
    tables = json.dumps({"here": str(file), "far": "owner/repo"})
    with Hub(tmp_path / "hub") as hub:
        hub.files, hub.contents = ["e-F32.gguf"], {"e-F32.gguf": file.read_bytes()}
        variables = {name: hub.env[name] for name in ("HF_ENDPOINT", "HF_HOME", "no_proxy")}
        variables |= {"HF_HUB_OFFLINE": 0, "HF_HUB_CACHE": tmp_path / "hub"}
        with Server(tmp_path, "--models", tables, command=SCRIPTED, **variables) as server:
            eventually(lambda: server.get("/v1/models")["data"][2]["type"] == "embedding")
            embed = embedding_with(server)
            np.testing.assert_allclose(embed("a", "here"), embed("a", "far"))
