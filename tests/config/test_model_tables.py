"""The models that a configuration offers."""

import os
from datetime import timedelta

import pytest

from sessions.config.loading import load_settings
from sessions.errors import StartError
from sessions.models.catalog import offered_models


@pytest.fixture
def offered(tmp_path):
    def offered(text, **flags):
        (file := tmp_path / "a.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        configs = offered_models(load_settings(flags, str(file), environ={}))
        return {config.name: config.settings for config in configs}

    return offered


def test_a_table_inherits_the_machines_settings_but_not_the_default_models(offered, caplog):
    models = offered(
        """
        model = "small.gguf"
        lora = "adapter"
        rope_base = 5
        remote = true
        threads = 3
        unload_after = "10m"
        generation = {temperature = 0.1, top_k = 3, lora = "default"}
        models.short = "short.gguf"
        [models."Qwen2.5-7B"]
        Model = "big.gguf"
        context-length = "4096"
        unload_after = "never"
        generation.TOP_K = 5
        [models.far]
        model = "tokenizer"
        upstream = "127.0.0.1:1/v1"
        """
    )
    assert list(models) == ["small", "short", "Qwen2.5-7B", "far"]
    big = models["Qwen2.5-7B"]
    assert (big.model, big.length, big.threads, big.idle_time) == ("big.gguf", 4096, 3, None)
    assert (big.lora, big.rope_base, big.remote) == ((), 0, False)
    assert big.generation == {"temperature": 0.1, "top_k": 5}
    assert models["short"].idle_time == timedelta(minutes=10)
    assert models["far"].upstream == "http://127.0.0.1:1" and not caplog.text


def test_the_default_can_be_a_table(offered):
    models = offered(
        '[models.a]\nmodel = "a.gguf"\n[models.b]\nmodel = "x"\nlength = 99', model="B"
    )
    assert list(models) == ["b", "a"] and models["b"].length == 99


def test_a_folder_offers_each_model_once(offered, tmp_path):
    names = """
    one.gguf split-00001-of-00002.gguf split-00002-of-00002.gguf mmproj-one.gguf notes.txt
    checkpoint/config.json repo/only.gguf two/a-Q4.gguf two/a-Q8.gguf lora/adapter_config.json
    .hidden/config.json default.gguf tuned.gguf maker/studio-GGUF/studio-Q4_K_M.gguf
    maker/x/y/z.gguf cook-IQ4_XS-imatrix.gguf imatrix.gguf repo/MTP/draft.gguf
    """
    for name in names.split():
        (file := tmp_path / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("{}")
    folder = tmp_path / "models"
    text = '[models.tuned]\nmodel = "elsewhere"'
    models = offered(text, models_dir=str(folder), model=str(folder / "default.gguf"))
    assert (
        " ".join(models)
        == "default tuned one split cook-IQ4_XS-imatrix checkpoint studio-GGUF repo a-Q4 a-Q8"
    )
    assert models["split"].model == str(folder / "split-00001-of-00002.gguf")
    assert models["tuned"].model == "elsewhere"


def test_odd_entries_of_a_folder_are_skipped(offered, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "models").mkdir()
    (folder / "mac").mkdir()
    for name in ("a", "a ", "two\nlines", "x" * 201, "mac/q4", "mac/._q4"):
        (folder / f"{name}.gguf").write_text("{}")
    (folder / "gone.gguf").symlink_to("nowhere")
    os.mkfifo(folder / "pipe.gguf")
    models = offered("", models_dir="models", model="default")
    assert list(models) == ["default", "a", "mac"] and caplog.text.count("Skipping") == 5
    assert models["mac"].model == str(folder / "mac/q4.gguf")


@pytest.mark.parametrize(
    "text, problem",
    [
        ("[models.a]\nlength = 99", r"\[models.a\] needs `model`"),
        ('[models.a]\nmodel = "x"\nlenght = 9', "unknown key 'lenght'. Did you mean length"),
        ('[models.a]\nmodel = "x"\nport = 9', "setting of the whole service"),
        ('[models.a]\nmodel = "x"\nslots = "many"', r"slots in \[models.a\] should be"),
        ('[models.a]\nmodel = "x"\nunload_after = "soon"', "such as 10m"),
        ('[models.a]\nmodel = "x"\ngeneration.top_k = "x"', r"In \[models.a\]: .* top_k"),
        ('[models.qwen2.5]\nmodel = "x"', r'\[models."qwen2.5"\]'),
        ('models = {a = "x", A = "y"}', "Two models are named"),
        ('model = "dir/a.gguf"\nmodels.a = "x"', "both named 'a'"),
        ("models.a = 3", "should be a table"),
        ('generation.model = "a"', "Use --model"),
        ('models_dir = "/nowhere"', "Cannot read --models-dir"),
    ],
)
def test_a_mistake_is_named(offered, text, problem):
    with pytest.raises(StartError, match=problem):
        offered(text)


@pytest.mark.parametrize(
    "typed, seconds",
    [("10m", 600), ("10 Mins", 600), ("1.5h", 5400), (300, 300), ("off", None), (-1, None)],
)
def test_the_idle_time_is_read_as_people_type_it(typed, seconds):
    idle_time = load_settings({"unload_after": typed}, environ={}).idle_time
    assert idle_time == (seconds and timedelta(seconds=seconds))


@pytest.mark.parametrize(
    "top, own, expected",
    [
        ({"max_length": 9}, {"max_tokens": 5}, {"max_length": 5}),
        ({"TYPICAL_P": 0.5}, {"typical": 0.7}, {"typical": 0.7}),
        ({"regex": "a+"}, {"choices": ["b"]}, {"choices": ["b"]}),
        ({"regex": "a+"}, {"top_k": 1}, {"regex": "a+", "top_k": 1}),
        ({"stop_conditions": ["END", 7], "logit_bias": {"5": 1}}, {}, {"stop": ["END"]}),
        ({"stop": [7]}, {"stop": [9]}, {"stop": [9]}),
    ],
)
def test_a_tables_generation_wins_and_token_ids_stay_with_their_model(top, own, expected):
    given = {"generation": top, "models": {"b": {"model": "b.gguf", "generation": own}}}
    default, other = offered_models(load_settings(given, environ={}))
    assert (default.settings.generation, other.settings.generation) == (top, expected)
