import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import MODEL
from tests.support.server import Server
from tests.support.tiny import CHATML, build_adapter, build_model, build_tokenizer, edit_json

TOKENS = torch.arange(30)[None]
TIED = {"tie_word_embeddings": True}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32").eval()


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    base = build_model(folder / "base", dtype="bfloat16", **TIED)
    return base, build_adapter(base, folder / "adapter")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "config, lora",
    [
        (TIED, {}),
        (TIED, {"target_modules": ["q_proj", "lm_head"]}),
        ({"model_type": "qwen2"}, {"use_dora": True, "use_rslora": True}),
        ({"model_type": "gpt2"}, {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
        ({"model_type": "gpt_neox"}, {"target_modules": ["query_key_value"]}),
    ],
)
def test_the_merged_logits_are_those_of_base_and_adapter(run, tmp_path, config, lora):
    base, out = build_model(tmp_path / "base", **config), tmp_path / "a/out"
    adapter = build_adapter(base, tmp_path / "adapter", **lora)
    run("merge-lora", "-m", base, "-l", adapter, "-o", out)
    expected = logits(PeftModel.from_pretrained(load(base), adapter))
    torch.testing.assert_close(logits(load(out)), expected, atol=1e-3, rtol=0)
    assert (logits(load(base)) - expected).abs().max() > 0.1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_brings_its_new_tokens_and_its_template(run, tmp_path):
    base, adapter, out = (
        build_model(tmp_path / "base", **TIED),
        tmp_path / "adapter",
        tmp_path / "out",
    )
    tokenizer, model = AutoTokenizer.from_pretrained(base), load(base)
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = "{{ messages[0].content }}<new>"
    model.resize_token_embeddings(len(tokenizer))
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    tuned = get_peft_model(model, config).eval()
    for weight in (weight for weight in tuned.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    tuned.save_pretrained(adapter)
    tokenizer.save_pretrained(adapter)
    run("merge-lora", "-m", base, "-l", adapter, "-o", out)
    torch.testing.assert_close(logits(load(out)), logits(tuned), atol=1e-3, rtol=0)
    merged = AutoTokenizer.from_pretrained(out)
    assert (len(merged), merged.chat_template) == (len(tokenizer), tokenizer.chat_template)


def test_the_default_output_keeps_the_number_format_and_is_served(run, pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("merge-lora", "-m", pair[0], "-l", pair[1])
    tensors = load_file(tmp_path / "out/model.safetensors")
    assert {t.dtype for t in tensors.values()} == {
        torch.bfloat16
    } and "lm_head.weight" not in tensors
    assert AutoTokenizer.from_pretrained("out").chat_template == CHATML
    with Server(tmp_path / "data", "-m", "out", "--prefill-chunk", 64, cwd=tmp_path) as server:
        server.put(uuid="a")
        assert server.chat("a", "Hi", max_length=3, ignore_eos=True)["tokens"] == 3


def test_a_folder_with_anything_in_it_is_refused(run, pair, tmp_path):
    (tmp_path / "notes").touch()
    assert "not an empty" in run(
        "merge-lora", "-m", pair[0], "-l", pair[1], "-o", tmp_path, fails=True
    )


@pytest.mark.parametrize(
    "other", [{"hidden_size": 32}, {"num_hidden_layers": 1}, {"model_type": "gpt2"}]
)
def test_a_base_of_another_shape_is_refused_even_by_force(run, pair, tmp_path, other):
    words = (
        "merge-lora",
        "-m",
        build_model(tmp_path / "b", **other),
        "-l",
        pair[1],
        "-o",
        tmp_path / "o",
    )
    assert "trained on" in run(*words, "--force", fails=True)
    assert not (tmp_path / "o").exists()


def test_a_base_of_the_same_shape_is_told_by_its_weights(run, pair, tmp_path):
    other, copy = (
        build_model(tmp_path / "base", seed=1, **TIED),
        shutil.copytree(pair[0], tmp_path / "copy"),
    )
    assert "--force" in run(
        "merge-lora", "-m", other, "-l", pair[1], "-o", tmp_path / "o", fails=True
    )
    run("merge-lora", "-m", other, "-l", pair[1], "-o", tmp_path / "o", "--force")
    run("merge-lora", "-m", copy, "-l", pair[1], "-o", tmp_path / "p")
    assert json.loads((tmp_path / "p/config.json").read_text())["tie_word_embeddings"]


def test_a_base_on_the_hub_is_told_by_its_name(run, pair, tmp_path, checkpoint):
    adapter = shutil.copytree(pair[1], tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="HuggingFaceTB/SmolLM2-135M")
    assert "--force" in run(
        "merge-lora", "-m", MODEL, "-l", adapter, "-o", tmp_path / "o", fails=True
    )


@pytest.mark.parametrize("remote", [["-r"], ["-r", "True"]])
def test_the_adapters_older_template_beats_the_bases_file(run, pair, tmp_path, remote):
    base, adapter = (shutil.copytree(folder, tmp_path / folder.name) for folder in pair)
    (base / "chat_template.jinja").write_text(CHATML)
    (base / "tokenization_own.py").touch()
    build_tokenizer(adapter, chat_template="{{ messages[0].content }}")
    run("merge-lora", "-m", base, "-l", adapter, *remote, "-o", out := tmp_path / "out")
    assert AutoTokenizer.from_pretrained(out).chat_template == "{{ messages[0].content }}"
    assert (out / "tokenization_own.py").is_file()


def test_further_templates_are_kept(run, pair, tmp_path):
    base = shutil.copytree(pair[0], tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = {"default": CHATML, "tool_use": "tools"}
    tokenizer.save_pretrained(base)
    run("merge-lora", "-m", base, "-l", pair[1], "-o", tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tokenizer.chat_template
