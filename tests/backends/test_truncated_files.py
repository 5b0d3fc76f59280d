"""A file that ends early is named as truncated, by `serve` on every back end and by the doctor."""

import shutil

import gguf
import pytest
from click.testing import CliRunner

from sessions.backends.convert import adapter_to_gguf, checkpoint_to_gguf
from sessions.backends.loader import load_backend
from sessions.cli import main
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from sessions.model_files.headers import check_not_truncated, gguf_size
from tests.support.tiny import build_model


@pytest.fixture
def model_gguf(tiny, cache_dir, tmp_path):
    return shutil.copy(checkpoint_to_gguf(tiny("llama"), cache_dir, "q8_0"), tmp_path / "a.gguf")


@pytest.fixture
def refused(cache_dir):
    def refused(model, reason, *adapters):
        settings = ModelSettings(model=str(model), lora=adapters, cache_dir=cache_dir)
        with pytest.raises(StartError, match=reason) as raised:
            load_backend(settings)
        flags = [f"--lora={adapter}" for adapter in adapters]
        result = CliRunner().invoke(main, ["doctor", "-m", str(model), *flags])
        assert result.exit_code != 0
        assert str(raised.value) in result.output

    return refused


def cut(file, keep):
    file.write_bytes(file.read_bytes()[:keep])


@pytest.mark.parametrize("keep", [0, 3, 20, 5000, -50_000, -40])
def test_a_gguf_model(keep, model_gguf, refused):
    cut(model_gguf, keep)
    refused(model_gguf, "a.gguf is truncated")


def test_the_last_part_of_a_split_model(model_gguf, tmp_path, refused):
    reader = gguf.GGUFReader(model_gguf)
    writer = gguf.GGUFWriter(tmp_path / "split.gguf", "llama", split_max_tensors=15)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, second = sorted(tmp_path.glob("split-*"))
    assert CliRunner().invoke(main, ["doctor", "-m", str(first)]).exit_code == 0
    cut(second, -40)
    refused(first, f"{second.name} is truncated: it has")


@pytest.mark.parametrize("keep", [0, 100, -1])
def test_a_shard(keep, tmp_path, refused):
    folder = build_model(tmp_path, shard_size="200KB")
    shard = sorted(folder.glob("*.safetensors"))[-1]
    cut(shard, keep)
    refused(folder, f"{shard.name} is truncated")


def test_an_exl2_file_beside_a_stale_index(tmp_path, refused):
    folder = build_model(tmp_path, shard_size="200KB")
    file = next(folder.glob("*.safetensors")).rename(folder / "output.safetensors")
    cut(file, -1)
    refused(folder, "output.safetensors is truncated")


def test_adapters(tiny, model_gguf, tmp_path, refused):
    folder = shutil.copytree(tiny("llama").with_name("adapter"), tmp_path / "adapter")
    converted = adapter_to_gguf(folder, model_gguf, tmp_path)
    for adapter, file in [(converted, converted), (folder, folder / "adapter_model.safetensors")]:
        cut(file, -1)
        refused(model_gguf, f"{file.name} is truncated", str(adapter))


def test_a_link_into_the_hubs_cache_names_the_file_to_delete(model_gguf, tmp_path, refused):
    cut(model_gguf, -40)
    (tmp_path / "link.gguf").symlink_to(model_gguf)
    refused(tmp_path / "link.gguf", f"Delete {model_gguf},")


def test_a_git_lfs_pointer(model_gguf, refused):
    model_gguf.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(model_gguf, "git lfs pull")


def test_a_file_that_is_not_loaded_does_not_matter(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / "consolidated.safetensors").write_bytes(b"")
    assert load_backend(ModelSettings(model=str(folder), cache_dir=tmp_path)).kind == "gguf"


def test_real_headers_are_read_to_their_end(llama_cpp_models):
    for name in ("llama-spm", "qwen2", "bert-bge"):
        path = llama_cpp_models / f"ggml-vocab-{name}.gguf"
        with path.open("rb") as file:
            assert 0 <= path.stat().st_size - gguf_size(file) < 32  # There may be padding.


def test_any_damage_to_a_header_gives_at_most_a_start_error(model_gguf):
    whole = model_gguf.read_bytes()
    outcomes = set()
    for at in range(0, gguf.GGUFReader(model_gguf).data_offset, 97):
        model_gguf.write_bytes(whole[:at] + b"\xff" + whole[at + 1 :])
        try:
            outcomes.add(check_not_truncated(model_gguf))
        except StartError:
            outcomes.add(StartError)
    assert outcomes == {None, StartError}
