from dataclasses import fields
from pathlib import Path

import pytest
from click.testing import CliRunner

from sessions.cli import with_settings
from sessions.config.loading import load_settings
from sessions.config.settings import Settings
from sessions.errors import StartError


def from_flags(*flags, **variables):
    seen = []
    result = CliRunner().invoke(with_settings(seen.append), flags, env=variables)
    assert result.exit_code == 0, result.output
    return seen[0]


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    file = tmp_path / "sessions.toml"
    file.write_text("port = 1\nslots = 1\nlength = 100\nlegacy = true\n[generation]\ntop_k = 5")
    variables = {"SESSIONS_PORT": "2", "SESSIONS_SLOTS": "2", "SESSIONS_LENGTH": ""}
    assert from_flags("--config", str(file), "--port", "3", "--no-legacy", **variables) == Settings(
        port=3, slots=2, length=100, generation={"top_k": 5}
    )
    assert load_settings(environ={"SESSIONS_CONFIG": str(file)}).port == 1


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("", {}),
        (
            "-m a -a b -c 64 -s 2 -A 3",
            {"model": "a", "model_name": "b", "length": 64, "scale": 2, "ntk_scale": 3},
        ),
        ("--model_name b --ntk-scale 3", {"model_name": "b", "ntk_scale": 3}),
        ("-l a --lora b=c --lora_dir d --lora-dir e", {"lora": ("a", "b=c", "d", "e")}),
        ("--host ::1 --data_dir=~/a_b", {"ip": "::1", "data_dir": Path.home() / "a_b"}),
        ("--tensor-split 3,1 --cache-type Q8_0", {"tensor_split": (3, 1), "cache_type": "q8_0"}),
        ("-r -f --quantize NF4", {"remote": True, "eight": True, "quantize": "nf4"}),
        ("-r True", {"remote": True}),
        ("--remote False", {}),
        ("--no-mmap --mlock --no_kv_offload", {"mmap": False, "mlock": True, "kv_offload": False}),
    ],
)
def test_flags(flags, expected):
    assert from_flags(*flags.split()) == Settings(**expected)


@pytest.mark.parametrize(
    "alias, name, value",
    [
        ("context-length", "length", 64),
        ("kv-cache-type", "cache_type", "q8"),
        ("state-ram", "kv_cache_ram", 100),
        ("state-disk", "kv_cache_disk", 200),
        ("state-writes", "kv_cache_writes", 300),
        ("chunk", "prefill_chunk", 32),
        ("trust-remote-code", "remote", "true"),
    ],
)
def test_an_alias_is_a_flag_a_variable_and_a_key(tmp_path, alias, name, value):
    expected = from_flags(f"--{name}", str(value))
    assert expected != Settings()
    assert from_flags(f"--{alias}", str(value)) == expected
    assert from_flags(**{"SESSIONS_" + alias.upper().replace("-", "_"): str(value)}) == expected
    (file := tmp_path / "a.toml").write_text(f"{alias} = {value!r}")
    assert from_flags("--config", str(file)) == expected


@pytest.mark.parametrize(
    "alias, name", [("read_ahead", "prefetch"), ("draft", "speculative_decoding")]
)
def test_an_alias_of_a_switch_turns_it_off_and_on(alias, name):
    off = {f"SESSIONS_{alias.upper()}": "off"}
    assert from_flags(f"--no-{alias}") == from_flags(**off) == Settings(**{name: False})
    assert from_flags(f"--{alias}", **off) == Settings()


def test_every_setting_is_a_variable_too():
    def text(value):
        return "" if value is None or value == () else str(value)

    variables = {
        f"SESSIONS_{f.name.upper()}": text(getattr(Settings(), f.name))
        for f in fields(Settings)
        if not f.name.startswith("api_key")
    }
    assert load_settings(environ=variables) == Settings()
    variables = {"SESSIONS_LEGACY": "Yes", "SESSIONS_LORA": "a=b, c", "SESSIONS_HOST": "::"}
    assert load_settings(environ=variables) == Settings(legacy=True, lora=("a=b", "c"), ip="::")


def test_a_path_with_a_comma_stays_one_path(tmp_path):
    (path := tmp_path / "r=8,alpha=16").mkdir()
    assert from_flags("-l", f"{path}", "-l", f"a={path}").lora == (f"{path}", f"a={path}")


def test_a_file_is_read_as_people_save_it(tmp_path):
    text = (
        'Port = "80"\r\nmodel-name = 7\r\nlora = "a"\r\nflash_attention = true\r\nslots = 2.0\r\n'
    )
    (file := tmp_path / "a.toml").write_bytes(text.encode("utf-8-sig"))
    assert load_settings(file=str(file), environ={}) == Settings(
        port=80, model_name="7", lora=("a",), flash_attention="on", slots=2
    )


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("prot = 1", "unknown key 'prot'. Did you mean port"),
        ("port = 70000", "port in .* should be less than or equal to 65535, not 70000"),
        ("slots = true", "slots in .* should be a number"),
        ("scale = inf", "scale in .* should be a number"),
        ("length = 3", "length in .* at least 16"),
        ('device = "tpu"', "'auto', 'cpu' or 'cuda'"),
        ('tensor_split = "3,x"', "tensor_split in .* valid number"),
        ("[generation]\ntop_p = 2", "top_p should be less"),
        ("[generation]\ntemprature = 1", "unknown field 'temprature'"),
        ('expire_after = "6m"', "expire_after in .* such as 30d"),
        ("expire_after = 30", "expire_after in .* such as 30d"),
        ("api_key = []", "An API key should be"),
        ("api_key = false", "api_key in .* valid string.$"),
        ('api_key = "a-long-name-of-mine="', "An API key should be"),
        ('api_key = "ann = 0123456789ab"', "An API key should be"),
        ('api_key = ""', "An API key should be"),
        ('api_key = ["a=0123456789ab", "b=0123456789ab"]', "also another name's"),
        ('api_key = ["0123456789ab", "ba9876543210"]', "Name them apart.*default=KEY"),
        ("port =", "not valid TOML"),
    ],
)
def test_a_bad_setting_is_named_with_its_source(tmp_path, text, complaint):
    (file := tmp_path / "a.toml").write_text(text)
    with pytest.raises(StartError, match=complaint):
        load_settings(file=str(file), environ={})


@pytest.mark.parametrize(
    "text, hours", [("30d", 720), ("2 Weeks", 336), ("90min", 1.5), ("1.5h", 1.5), ("Never", None)]
)
def test_lengths_of_time(text, hours):
    expiry = from_flags("--expire-after", text).expiry
    assert (expiry and expiry.total_seconds() / 3600) == hours


def test_keys_come_whole_from_a_flag_a_file_or_a_credential(tmp_path):
    text = "# ours\r\nann = 0123456789==\r\n\r\nanother-key-here\r\n"
    (file := tmp_path / "api-key").write_bytes(text.encode("utf-8-sig"))
    keys = ("default=with,a,comma", "ann=0123456789==", "another-key-here")
    assert from_flags("--api-key", keys[0], "--api-key-file", str(file)).api_key == keys
    assert from_flags(CREDENTIALS_DIRECTORY=str(tmp_path)).api_key == keys[1:]
    assert from_flags(SESSIONS_API_KEY=" ".join(keys)).api_key == keys
    file.write_text("\n")
    for mistake in (
        {"API_KEY_FILE": str(file)},
        {"API_KEY_FILE": ""},
        {"API_KEY": ""},
        {"API_KEYS": keys[0]},
    ):
        with pytest.raises(StartError):
            load_settings(environ={f"SESSIONS_{name}": value for name, value in mistake.items()})


def test_a_clients_key_alone_does_not_start_an_open_service():
    key = "0123456789ab"
    for mistake in (key, ""):
        with pytest.raises(StartError, match="SESSIONS_KEY is a client's key") as raised:
            load_settings(environ={"SESSIONS_KEY": mistake})
        assert key not in str(raised.value)
    assert from_flags("--api-key", key, SESSIONS_KEY=key).api_key == (key,)
    assert from_flags(SESSIONS_API_KEY=key, SESSIONS_KEY="another").api_key == (key,)
