import json
import os
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.tiny import build_adapter, build_model

TOKENS = torch.arange(20)[None]


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval()


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def pickled(folder, shards=1, wrap=False, share_head=False, **config):
    """A checkpoint as older releases of Transformers saved one, and its logits."""
    model = load(build_model(folder, **config))
    if share_head:
        model.lm_head.weight = model.model.embed_tokens.weight
    (folder / "model.safetensors").unlink()
    items, places = list(model.state_dict().items()), {}
    for n in range(shards):
        name = f"pytorch_model-{n + 1:05}-of-{shards:05}.bin" if shards > 1 else "pytorch_model.bin"
        part = dict(items[n * len(items) // shards : (n + 1) * len(items) // shards])
        torch.save({"state_dict": part, "epoch": 3} if wrap else part, folder / name)
        places |= dict.fromkeys(part, name)
    if shards > 1:
        index = {"metadata": {"total_size": 1}, "weight_map": places}
        (folder / "pytorch_model.bin.index.json").write_text("\ufeff" + json.dumps(index))
    return logits(model)


def stored(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def originals(folder):
    return sorted(file.name for file in folder.glob("*.bin*"))


@pytest.mark.parametrize("shards, wrap", [(1, False), (1, True), (3, False)])
@pytest.mark.parametrize(
    "config, has_head",
    [
        ({"tie_word_embeddings": True}, False),
        ({"tie_word_embeddings": False, "share_head": True}, True),
        ({"model_type": "gpt2"}, False),
    ],
)
def test_transformers_loads_the_same_model(run, tmp_path, shards, wrap, config, has_head):
    expected = pickled(tmp_path, shards, wrap, **config)
    run("to-safetensors", "-m", tmp_path, "-d", "--dtype", "KEEP")
    assert not originals(tmp_path) and ("lm_head.weight" in stored(tmp_path)) == has_head
    assert torch.equal(logits(load(tmp_path)), expected)
    assert "nothing to convert" in run("to-safetensors", "-m", tmp_path, "-d")


def test_the_index_has_the_new_names_and_sizes(run, tmp_path):
    pickled(tmp_path, 3, tie_word_embeddings=True)
    run("to-safetensors", "-m", tmp_path, "--dtype", "keep")
    run("to-safetensors", "-m", tmp_path)
    index, tensors = (
        json.loads((tmp_path / "model.safetensors.index.json").read_text()),
        stored(tmp_path),
    )
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float16}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    assert index["weight_map"].keys() == tensors.keys() and len(originals(tmp_path)) == 4
    assert all(name in load_file(tmp_path / file) for name, file in index["weight_map"].items())


def test_an_adapter_gives_the_same_logits(run, tmp_path):
    base = build_model(tmp_path / "base")
    adapter = build_adapter(base, tmp_path / "adapter")
    expected = logits(PeftModel.from_pretrained(load(base), adapter))
    torch.save(stored(adapter), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    run("to-safetensors", "-m", adapter, "-d", "--dtype", "keep")
    assert torch.equal(logits(PeftModel.from_pretrained(load(base), adapter)), expected)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "keep"])
def test_views_and_integers_are_kept_and_a_tie_is_stored_once(run, tmp_path, dtype, zipped):
    whole = torch.arange(16.0).reshape(4, 4)
    floats = {"whole": whole, "top": whole[:2], "bottom": whole[2:], "turned": whole.T}
    floats |= {
        "scalar": torch.tensor(-torch.inf),
        "empty": torch.ones(0),
        "nan": torch.tensor([torch.nan]),
    }
    others = {"ids": torch.tensor([2**40]), "mask": torch.tensor([True])}
    file = tmp_path / "pytorch_model.bin"
    torch.save(floats | others | {"tied": whole}, file, _use_new_zipfile_serialization=zipped)
    run("to-safetensors", "-m", tmp_path, "--dtype", dtype)
    expected = {k: v.to(getattr(torch, dtype, v.dtype)) for k, v in floats.items()} | others
    torch.testing.assert_close(stored(tmp_path), expected, rtol=0, atol=0, equal_nan=True)
    assert (tmp_path / "model.safetensors").stat().st_mode == file.stat().st_mode


def test_an_overflow_in_the_last_shard_is_named_and_nothing_is_deleted(run, tmp_path):
    pickled(tmp_path, 2)
    last = tmp_path / "pytorch_model-00002-of-00002.bin"
    torch.save(torch.load(last) | {"masked_bias": torch.tensor(-1e9)}, last)
    assert "'masked_bias' holds -1e+09" in run("to-safetensors", "-m", tmp_path, "-d", fails=True)
    assert len(originals(tmp_path)) == 3 and not list(tmp_path.glob("model.safetensors*"))
    run("to-safetensors", "-m", tmp_path, "-d", "--dtype", "bfloat16")
    assert {tensor.dtype for tensor in stored(tmp_path).values()} == {torch.bfloat16}


class Trap:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_pickled_code_is_never_run(run, tmp_path):
    torch.save({"a": Trap(tmp_path / "sprung")}, tmp_path / "pytorch_model.bin")
    assert "would run code" in run("to-safetensors", "-m", tmp_path, fails=True)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda f: f.write_bytes(f.read_bytes()[:300]), "Cannot read"),
        (lambda f: f.write_text("version https://git-lfs"), "Cannot read"),
        (lambda f: torch.save({"a": [1]}, f), "'a' in"),
        (
            lambda f: save_file({"b": torch.ones(1)}, f.with_name("model.safetensors")),
            "other weights",
        ),
        (lambda f: f.rename(f.with_name("other.bin")), "has no pytorch_model.bin"),
    ],
)
def test_what_cannot_be_converted_is_left_as_it_is(run, tmp_path, spoil, cause):
    torch.save({"a": torch.ones(99)}, file := tmp_path / "pytorch_model.bin")
    spoil(file)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert cause in run("to-safetensors", "-m", tmp_path, "-d", fails=True)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("shard, cause", [("../a.bin", "beside it"), ("a.bin", "is missing")])
def test_an_index_names_only_its_own_folders_files(run, tmp_path, shard, cause):
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    assert cause in run("to-safetensors", "-m", tmp_path, "-d", fails=True)


def test_a_write_that_goes_wrong_is_caught_by_the_comparison(run, tmp_path, monkeypatch):
    torch.save({"a": torch.ones(9)}, tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(
        "sessions.model_tools.to_safetensors.save_file",
        lambda tensors, *rest: save_file({"a": tensors["a"] * 2}, *rest),
    )
    assert "did not read back" in run("to-safetensors", "-m", tmp_path, "-d", fails=True)
    assert [file.name for file in tmp_path.iterdir()] == ["pytorch_model.bin"]


@pytest.mark.parametrize(
    "step, at", [("replace", 2), ("replace", 4), *(("unlink", n) for n in (2, 3, 4))]
)
def test_a_run_that_is_interrupted_anywhere_can_be_repeated(run, tmp_path, monkeypatch, step, at):
    expected, real, calls = pickled(tmp_path, 3, tie_word_embeddings=True), getattr(Path, step), []

    def interrupted(*args, **options):
        calls.append(args)
        if len(calls) == at:
            raise KeyboardInterrupt
        return real(*args, **options)

    monkeypatch.setattr(Path, step, interrupted)
    for fails in (True, False):
        run("to-safetensors", "-m", tmp_path, "-d", "--dtype", "keep", fails=fails)
    assert not originals(tmp_path) and torch.equal(logits(load(tmp_path)), expected)


def test_nothing_stays_of_a_write_that_was_killed(run, tmp_path, monkeypatch):
    def killed(tensors, path, metadata):
        path.with_name(".tmpA1b2C3").touch()  # As safetensors names its own.
        raise KeyboardInterrupt

    torch.save({"a": torch.ones(9)}, tmp_path / "pytorch_model.bin")
    with monkeypatch.context() as patch:
        patch.setattr("sessions.model_tools.to_safetensors.save_file", killed)
        patch.setattr("shutil.rmtree", lambda *_, **__: None)
        run("to-safetensors", "-m", tmp_path, fails=True)
    run("to-safetensors", "-m", tmp_path, "-d")
    assert [file.name for file in tmp_path.iterdir()] == ["model.safetensors"]


def test_a_path_may_start_with_a_tilde(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    torch.save({"a": torch.ones(9)}, tmp_path / "pytorch_model.bin")
    assert f"{tmp_path}/model.safetensors has passed" in run("to-safetensors", "-m", "~/")
    assert "is not a folder" in run("to-safetensors", "-m", "~no-such-user/a", fails=True)
