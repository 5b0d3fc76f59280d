import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from sessions.cli import main
from sessions.config.loading import load_settings
from tests.support.kernels import share_kernels
from tests.support.server import ROOT, Server, environment, eventually
from tests.support.tiny import build_adapter, build_model


def install(folder, *flags):
    return CliRunner().invoke(
        main, ["service", "install", "--unit-dir", str(folder), *map(str, flags)]
    )


def analyze(*arguments):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze: apt-get install systemd")
    run = subprocess.run(["systemd-analyze", *map(str, arguments)], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout + run.stderr


def commands(unit_text, setting):
    lines = re.findall(rf"^{setting}=\+?(.*)", unit_text, re.M)
    return [shlex.split(line.replace("%%", "%")) for line in lines]


def run_commands(unit_text, setting, **variables):
    for command in commands(unit_text, setting):
        subprocess.run(command, env=environment(**variables), check=True)


def assert_hardened(unit):
    exposure = re.search(
        r"exposure level .*: ([\d.]+)", analyze("security", "--offline=true", unit)
    )
    assert float(exposure[1]) <= 2.1
    settings = re.findall(r"^\w.*", unit.read_text(), re.M)
    assert "DeviceAllow=char-nvidia* rw" in settings
    assert not re.search("PrivateDevices|MemoryDenyWrite|ProcSubset|@resources", "".join(settings))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sessions.service", "sessions-user.service"])
def test_the_shipped_units_verify(tmp_path, name):
    text = (ROOT / "systemd" / name).read_text()
    (unit := tmp_path / name).write_text(re.sub(r"(?<=ExecStart=)\S+", sys.executable, text))
    assert analyze("verify", unit) == ""
    if "user" not in name:
        assert_hardened(unit)


def test_the_example_configuration_loads():
    assert load_settings(file=str(ROOT / "systemd/sessions.toml"), environ={}).port == 8013


@pytest.mark.slow
@pytest.mark.parametrize("user", [[], ["--user"]])
def test_an_installed_unit_verifies_and_its_command_serves(tmp_path, monkeypatch, user):
    monkeypatch.chdir(tmp_path)
    build_adapter(build_model(tmp_path / "my 100% model"), tmp_path / "tuned")
    (tmp_path / "keys").write_text("secret-and-long\n")
    flags = [
        "-m",
        "my 100% model",
        "-l",
        "a=tuned",
        "--api-key-file",
        "keys",
        "--no-draft",
        "--port",
        0,
    ]
    result = install(
        tmp_path, *user, *flags, "--data-dir", "data", "--generation", '{"max_length": 2}'
    )
    assert "restart sessions" in result.output
    unit = tmp_path / "sessions.service"
    text = unit.read_text()
    assert analyze("verify", unit) == ""
    assert "secret-and-long" not in text
    if not user:
        assert_hardened(unit)
        assert f"BindPaths={tmp_path}/data" in text
    # Run the unit's commands as systemd would, but as this user and with a folder for /run.
    text = text.replace("/run/sessions-", f"{tmp_path}/copy-").replace(" -o sessions", "")
    [command] = commands(text, "ExecStart")
    assert "--device=cpu" not in command
    share_kernels(tmp_path / "run/cache")
    run_commands(text, "ExecStartPre")
    with Server(tmp_path / "run", command=command, cwd="/") as server:
        server.http.headers["Authorization"] = "Bearer secret-and-long"
        assert server.complete("a", lora="a", ignore_eos=True)["tokens"] == 2
        (tmp_path / "keys").write_text("another-secret\n")
        run_commands(text, "ExecReload", MAINPID=server.process.pid)
        eventually(lambda: server.http.get("/sessions").status_code == 401)
    run_commands(text, "ExecStopPost")
    assert not (tmp_path / "copy-api-key").exists()


def test_it_never_overwrites_silently_or_writes_a_key(tmp_path):
    assert [install(tmp_path, "--device", "cpu").exit_code for _ in range(2)] == [0, 0]
    assert "--force" in install(tmp_path, "--device", "cuda").output
    text = (tmp_path / "sessions.service").read_text()
    assert "--device=cpu" in text and "key" not in text
    assert install(tmp_path, "--device", "cuda", "--force").exit_code == 0
    assert "--api-key-file" in install(tmp_path, "--api-key", "secret-and-long", "--force").output


def test_a_gpu_is_pinned_unless_the_device_was_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr("sessions.cli.install_service.device_in_use", lambda settings: "cuda")
    for flags, expected in (([], "--device=cuda"), (["--device", "auto"], "--device=auto")):
        install(tmp_path, "--force", *flags)
        assert expected in (tmp_path / "sessions.service").read_text()


@pytest.mark.parametrize("model", ["/nowhere/a.gguf", "a.gguf", "models/a.gguf", "~/nowhere/a"])
def test_a_model_that_does_not_exist_is_refused(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    result = install(tmp_path, "--device", "cpu", "-m", model)
    assert result.exit_code == 4 and not (tmp_path / "sessions.service").exists()


@pytest.mark.parametrize("user", [[], ["--user"]])
def test_a_named_unit_shares_no_folder_with_another(tmp_path, user):
    (tmp_path / "keys").write_text("secret-and-long")
    flags = [*user, "--device", "cpu", "--api-key-file", tmp_path / "keys"]
    assert "restart sessions-big" in install(tmp_path, *flags, "--name", "big").output
    text = (tmp_path / "sessions-big.service").read_text()
    assert not re.search(r"(Directory=|%C/|/run/)sessions(?!-big)", text)
    own = r"--data-dir=\S+/sessions-big" if user else "User=sessions\n.*StateDirectory=sessions-big"
    assert re.search(own, text, re.S)
    assert "--name should" in install(tmp_path, *flags, "--name", "../x").output


def test_variables_and_a_files_relative_paths_reach_the_unit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.toml").write_text('data_dir = "chats"\ndevice = "cpu"')
    monkeypatch.setenv("SESSIONS_CONFIG", "a.toml")
    monkeypatch.setenv("SESSIONS_SLOTS", "2")
    assert install(tmp_path, "--user").exit_code == 0
    flags = f"serve --slots=2 --data-dir={tmp_path}/chats --config={tmp_path}/a.toml\n"
    assert flags in (tmp_path / "sessions.service").read_text()
    monkeypatch.setenv("SESSIONS_API_KEY", "secret-and-long")
    assert "--api-key-file" in install(tmp_path, "--user", "--force").output


def test_the_files_of_tables_and_of_a_models_folder_reach_the_service(tmp_path, monkeypatch):
    monkeypatch.setattr("sessions.cli.install_service._HIDDEN_FOLDERS", [tmp_path])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for name in ("models/a.gguf", "b.gguf", "linked.gguf", "key"):
        (tmp_path / name).write_text("GGUF")
    for name in ("linked.gguf", "gone.gguf"):
        (tmp_path / "models" / name).symlink_to(tmp_path / name)
    table = {"model": f"{tmp_path}/b.gguf", "upstream": "localhost:1"}

    def install_with(**more):
        models = json.dumps({"b": table | more})
        flags = ["-m", "a", "--models-dir", "models", "--models", models, "--device", "cpu"]
        return install(tmp_path, *flags).output

    assert "absolute path: key" in install_with(upstream_key_file="key")
    table["upstream_key_file"] = f"{tmp_path}/key"
    assert "Anyone can read a unit" in install_with(upstream_key="secret")
    assert "Wrote" in install_with()
    text = (tmp_path / "sessions.service").read_text()
    mounted = re.findall(rf"BindReadOnlyPaths={tmp_path}/(.*)", text)
    assert mounted == ["b.gguf", "key", "linked.gguf", "models"]
    assert f"--models-dir={tmp_path}/models" in text and "--model=a " in text


@pytest.mark.parametrize("variable, folder", [("CUDA_HOME", ""), ("PATH", "bin")])
def test_the_unit_names_this_shells_cuda_toolkit(tmp_path, monkeypatch, variable, folder):
    toolkit = tmp_path / "my cuda"
    (toolkit / "bin").mkdir(parents=True)
    (toolkit / "bin/nvcc").touch(0o755)
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(toolkit / folder))
    assert install(tmp_path, "--device", "cpu").exit_code == 0
    unit = (tmp_path / "sessions.service").read_text()
    assert [f"CUDA_HOME={toolkit}"] in commands(unit, "Environment")


def test_the_unit_keeps_this_shells_cards_and_a_user_unit_its_downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HF_HOME", "/big disk/hf")
    for user in (["--user"], []):
        install(tmp_path, "--device", "cpu", "--force", *user)
        variables = commands((tmp_path / "sessions.service").read_text(), "Environment")
        assert ["CUDA_VISIBLE_DEVICES="] in variables
        assert (["HF_HOME=/big disk/hf"] in variables) == bool(user)


@pytest.mark.slow
def test_a_hidden_configuration_is_copied_at_each_reload_and_a_colon_stays_in_its_path(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("sessions.cli.install_service._HIDDEN_FOLDERS", [tmp_path])
    (model := tmp_path / "a:q4.gguf").write_text("GGUF")
    (config := tmp_path / "a.toml").write_text("slots = 1")
    install(tmp_path, "--device", "cpu", "--config", config, "-m", model)
    assert analyze("verify", tmp_path / "sessions.service") == ""
    text = (tmp_path / "sessions.service").read_text()
    text = text.replace("/run/sessions.", f"{tmp_path}/copy.").replace(" -o sessions", "")
    assert f"--config={tmp_path}/copy.toml" in commands(text, "ExecStart")[0]
    (tmp_path / "saved").write_text("slots = 2")
    (tmp_path / "saved").replace(config)
    copy, signal = commands(text, "ExecReload")
    subprocess.run(copy, check=True)
    assert (tmp_path / "copy.toml").read_text() == "slots = 2" and "HUP" in signal[-1]
