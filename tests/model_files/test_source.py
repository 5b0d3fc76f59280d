"""What `--model` takes."""

import re
from pathlib import Path

import pytest

from sessions.errors import StartError
from sessions.model_files import gguf_names
from sessions.model_files.hub.files import model_files
from sessions.model_files.hub.name import HubName
from sessions.model_files.source import find_model, model_alias
from tests.support.hub import SHARDS, SMALL, Hub, content_of

SPLIT = ["big-00001-of-00002.gguf", "big-00002-of-00002.gguf"]
INDEX = "model.safetensors.index.json"
UNWANTED = ["README.md", "onnx/model.onnx", "onnx/config.json", "training_args.bin", "a.gguf"]
QUANTISED = [
    "README.md",
    "config.json",
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "a-imatrix-Q8_0.gguf",
    "MTP/m-Q8_0.gguf",
    "m-F16.gguf",
    "m-IQ4_XS.gguf",
    "m-Q4_K_M.gguf",
    "m-Q6_K_L.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q5_K_XL.gguf",
    "m.q8_0.gguf",
    "mmproj-F32.gguf",
    "mtp-m-Q2_K.gguf",
]


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub") as server:
        yield server


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Makes files in the current folder, which is also the home. The hub must not be asked."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(
        "sessions.model_files.hub.download.hub_model", lambda *_: pytest.fail("asked the hub")
    )

    def make(names):
        for name in names:
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_bytes(content_of(name) if name.endswith(".gguf") else b"{}")

    return make


@pytest.mark.parametrize(
    "files, name, expected",
    [
        (["a.gguf"], "a.gguf", "a.gguf"),
        (["a.gguf"], "~/a.gguf", "a.gguf"),
        (["m/config.json", "m/model.safetensors", "m/a.gguf"], "m", "m"),
        (["m/config.json", "m/a.gguf", "m/mmproj-a.gguf"], "m/", "m/a.gguf"),
        (["m/a.gguf", "m/imatrix.gguf"], "m", "m/a.gguf"),
        (["m/a-imatrix.gguf", "m/mmproj.gguf"], "m", "m/a-imatrix.gguf"),
        (["m/a@b:Q4_0.gguf"], "m/a@b:Q4_0.gguf", "m/a@b:Q4_0.gguf"),
        (SPLIT, ".", SPLIT[0]),
        (SPLIT, SPLIT[1], SPLIT[0]),
    ],
)
def test_a_local_model(files, name, expected, here, tmp_path):
    here(files)
    assert find_model(name) == tmp_path / expected


@pytest.mark.parametrize(
    "files, name, reason",
    [
        *(
            ([], name, "does not exist")
            for name in ["", "m", "./m", "../no/m", "~/m", "~nobody-here/m", "m/a.gguf", "a/b/c"]
        ),
        ([], "llama3.2:3b", "OWNER/REPO:Q4_K_M.*`ollama show --modelfile llama3.2:3b`"),
        ([], "llama3.2", "Ollama's registry is not supported"),
        ([], "typo.gguf", "OWNER/REPO:Q4_K_M.$"),
        ([], "m" * 300, "Cannot read"),
        (["models/a.gguf"], "models/typo", "holds no typo"),
        (["m/notes.txt"], "m", "neither a config.json nor"),
        (["m/notes.txt"], "m/notes.txt", "not a GGUF file"),
        (["m/adapter_config.json"], "m", "Give it to --lora"),
        (["a.gguf", "b.gguf"], ".", "several models: a.gguf, b.gguf"),
        (SPLIT[:1], SPLIT[0], f"{SPLIT[1]} is missing"),
    ],
)
def test_a_bad_path_is_not_tried_on_the_hub(files, name, reason, here):
    here(files)
    with pytest.raises(StartError, match=reason):
        find_model(name)


@pytest.mark.parametrize(
    "name, alias",
    [
        ("owner/Model-1.7B", "Model-1.7B"),
        ("owner/repo:q4/model.Q4_0.gguf", "model.Q4_0"),
        ("owner/repo:" + SPLIT[0], "big"),
        ("hf.co/owner/Model-GGUF:Q4_K_M", "Model-GGUF:Q4_K_M"),
        ("owner/Model-exl2@refs/pr/1", "Model-exl2"),
        ("~/models/llama-3.1/", "llama-3.1"),
        ("models/a.gguf", "a"),
        (".", Path.cwd().name),
    ],
)
def test_model_alias(name, alias):
    assert model_alias(name) == alias


@pytest.mark.parametrize(
    "weights, duplicates",
    [
        (["model.safetensors"], ["consolidated.safetensors", "pytorch_model.bin"]),
        ([INDEX, *SHARDS], ["consolidated.safetensors", "model-00001-of-00003.safetensors"]),
        (["pytorch_model.bin"], ["tf_model.h5"]),
        (["output.safetensors"], ["cal_data.safetensors"]),
        ([INDEX, "output-00001-of-00001.safetensors"], []),
    ],
)
def test_only_what_is_needed_is_fetched_and_only_once(weights, duplicates, hub):
    hub.files = [*SMALL, *weights, *duplicates, *UNWANTED]
    folder = hub.find("owner/repo")
    assert hub.downloads() == sorted([*SMALL, *weights])
    assert sorted(file.name for file in Path(folder).iterdir()) == hub.downloads()
    assert hub.find("owner/repo") == folder
    assert hub.requests == []


@pytest.mark.parametrize("parts", [["a[1].gguf"], [f"q8/{part}" for part in SPLIT]])
def test_a_gguf_model_is_fetched_with_all_its_parts(parts, hub):
    hub.files = [*parts, *SMALL, "other.gguf"]
    file = hub.find(f"owner/repo:{parts[-1]}")
    assert Path(file).read_bytes() == content_of(parts[0])
    assert hub.downloads() == parts
    assert hub.find(f"owner/repo:{parts[-1]}") == file
    assert hub.requests == []


@pytest.mark.parametrize(
    "text, expected",
    [
        ("hf.co/o/r:Q4_K_M", HubName("o/r", None, "Q4_K_M")),
        ("https://huggingface.co/o/r", HubName("o/r")),
        ("o/r@4.0bpw", HubName("o/r", "4.0bpw")),
        ("o/r@refs/pr/1:q4/a@b.gguf", HubName("o/r", "refs/pr/1", "q4/a@b.gguf")),
        ("example.org/o/r", None),
        ("o/r@", None),
    ],
)
def test_hub_names(text, expected):
    assert HubName.parse(text) == expected


@pytest.mark.parametrize(
    "tag, without, expected",
    [
        ("Q4_K_M", "", ["m-Q4_K_M.gguf"]),
        ("iq4_xs", "", ["m-IQ4_XS.gguf"]),
        ("Q8_0", "", ["m.q8_0.gguf"]),
        ("F16", "", ["m-F16.gguf"]),
        ("BF16", "", QUANTISED[2:4]),
        ("UD-Q4_K_M", "", ["m-UD-Q4_K_M.gguf"]),
        ("Q5_K_XL", "", ["m-UD-Q5_K_XL.gguf"]),
        ("a-imatrix-Q8_0.gguf", "", ["a-imatrix-Q8_0.gguf"]),
        ("latest", "", ["m-Q4_K_M.gguf"]),
        (None, "", ["m-Q4_K_M.gguf"]),
        (None, "Q4_K_M", ["m.q8_0.gguf"]),
        (None, "Q4_K_M|q8_0", ["a-imatrix-Q8_0.gguf"]),
        (None, "Q4_K_M|q8_0|imatrix", QUANTISED[2:4]),
    ],
)
def test_a_quantisation_selects_a_model(tag, without, expected):
    files = [file for file in QUANTISED if not (without and re.search(without, file))]
    assert model_files(HubName("o/r", gguf=tag), files, fetch=None) == expected


@pytest.mark.parametrize("tag", ["Q6_K", "Q4_XS", "F32", "Q2_K", "Q4.K.M", "("])
def test_part_of_a_word_or_a_companion_file_is_no_match(tag):
    with pytest.raises(StartError, match=r"no GGUF model for .* Choose one of: BF16/m-BF16-00001"):
        model_files(HubName("o/r", gguf=tag), QUANTISED, fetch=None)


def test_a_quantisation_is_fetched_once_and_does_not_become_the_default(hub):
    hub.files = QUANTISED
    for name, file in [("hf.co/owner/repo:q8_0", "m.q8_0.gguf"), ("owner/repo", "m-Q4_K_M.gguf")]:
        path = hub.find(name)
        head = ["MTP/m-Q8_0.gguf"] * ("q8_0" in name)  # The second model uses the same.
        assert hub.downloads() == [*head, file] and Path(path).name == file
        assert hub.find(name) == path
        assert hub.requests == []


def test_a_file_deleted_from_the_cache_is_fetched_again(hub):
    """The error for a truncated file advises this."""
    hub.files = QUANTISED
    Path(hub.find("owner/repo")).resolve().unlink()
    assert Path(hub.find("owner/repo")).read_bytes() == content_of("m-Q4_K_M.gguf")


def test_a_revision(hub):
    commit = "b" * 40
    hub.files = ["README.md"]
    hub.branches["4.0bpw"] = (commit, [*SMALL, INDEX, "output.safetensors"])
    folder = hub.find("owner/repo@4.0bpw")
    assert (Path(folder) / "output.safetensors").exists()
    for revision in ("4.0bpw", commit):
        assert hub.find(f"owner/repo@{revision}") == folder
        assert hub.requests == []
    assert "-m owner/repo@BRANCH" in hub.find("owner/repo", status=3)


def test_a_gguf_file_from_hf_hub_download_works_offline(hub):
    hub.files = QUANTISED
    hub.cache("m.q8_0.gguf", QUANTISED[2])
    file = hub.find("owner/repo:Q8_0")
    assert hub.requests == []
    hub.commit = "b" * 40  # The next download leaves the first file in an older snapshot.
    hub.cache("README.md")
    hub.env["HF_HUB_OFFLINE"] = "1"
    for name in ("owner/repo:m.q8_0.gguf", "owner/repo:Q8_0", "owner/repo"):
        assert hub.find(name) == file
    for name in ("owner/repo:BF16", "owner/repo@other:Q8_0"):
        assert "HF_HUB_OFFLINE is set" in hub.find(name, status=3)


def test_a_checkpoint_from_hf_hub_download_works_offline_and_is_completed_online(hub):
    hub.files = [*SMALL, INDEX, *SHARDS]
    hub.cache("config.json", "tokenizer.json", INDEX, SHARDS[0])
    hub.hangs_up = True
    assert "Check the network" in hub.find("owner/repo", status=3)
    folder = hub.find("owner/repo", weights=False)
    hub.hangs_up = False
    hub.cache(SHARDS[1])
    hub.hangs_up = True
    assert hub.find("owner/repo") == folder
    hub.hangs_up = False
    assert hub.find("owner/repo") == folder
    assert hub.downloads() == ["chat_template.jinja", "own.py", "tokenizer_config.json"]


@pytest.mark.parametrize("lost", [SHARDS[1], "chat_template.jinja"])
def test_a_half_finished_download_is_resumed(lost, hub):
    hub.files, hub.failing = [*SMALL, INDEX, *SHARDS], [lost]
    assert "status 410" in hub.find("owner/repo", status=3)
    fetched, hub.failing = hub.downloads(), []
    hub.hangs_up = True
    assert "Check the network" in hub.find("owner/repo", status=3)
    hub.hangs_up = False
    assert (Path(hub.find("owner/repo")) / lost).exists()
    assert sorted(set(fetched) - {lost}) == sorted(set(hub.files) - set(hub.downloads()))


@pytest.mark.parametrize(
    "name, state, env, reason",
    [
        ("owner/typo", {}, {}, "no such model on the hub"),
        ("owner/blocked", {}, {}, "status 403. Check the name"),
        ("owner/repo", {"gated": True}, {}, "it is gated"),
        ("owner/repo", {"hangs_up": True}, {}, "Check the network"),
        ("owner/repo", {}, {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE is set"),
        ("owner/repo", {}, {"HF_HUB_CACHE": f"{__file__}/hub"}, "to a writable folder"),
        ("owner/repo@typo", {}, {}, "owner/repo@typo: it has no such branch"),
        ("owner/repo:b.gguf", {"files": ["a.gguf"]}, {}, "Choose one of: a.gguf"),
        ("owner/repo:main", {}, {}, "-m owner/repo@BRANCH for a branch"),
        ("owner/repo", {"files": ["README.md"]}, {}, "no config.json with weights"),
        ("owner/repo", {"files": [*SMALL, INDEX, SHARDS[0]]}, {}, f"lacks {SHARDS[1]}"),
    ],
)
def test_a_hub_fault_is_one_line(name, state, env, reason, hub):
    vars(hub).update(state)
    hub.env |= env
    assert reason in hub.find(name, status=3)


@pytest.mark.parametrize(
    "model, others, head",
    [
        ("m-Q4_K_M.gguf", ["m-F16.gguf", "mtp-x-F16.gguf", "mtp-x-Q8_0.gguf"], "mtp-x-Q8_0.gguf"),
        ("Q4/m-Q4_0.gguf", ["MTP/m-BF16.gguf", "MTP/m-Q4_0.gguf"], "MTP/m-Q4_0.gguf"),
        ("a-UD-Q4_K_XL.gguf", ["b.gguf", "mtp-a.gguf", "mtp-b.gguf"], "mtp-a.gguf"),
        ("a.gguf", ["b.gguf", "mtp-b.gguf"], None),
        ("a.gguf", ["mmproj-a.gguf"], None),
    ],
)
def test_a_model_finds_its_own_head(model, others, head):
    assert gguf_names.companion(model, [model, *others], gguf_names.MTP_HEAD) == head
