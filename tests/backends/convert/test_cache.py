"""A conversion happens once, and no accident leaves a wrong file or growing litter."""

import logging
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sessions.backends.convert import cache, checkpoint_to_gguf, writer
from sessions.errors import StartError
from tests.support.tiny import edit_json

CONVERT = """
import logging, sys
from pathlib import Path
from sessions.backends.convert import checkpoint_to_gguf
from sessions.errors import StartError
logging.basicConfig(level="INFO")
{before}
try:
    print(checkpoint_to_gguf(Path(sys.argv[1]), Path(sys.argv[2]), "f16"))
except StartError as error:
    sys.exit(str(error))
{after}
"""
DIE_MIDWAY = """
import os
from sessions.backends.convert import weights
weights._pair_up = lambda *_: os.kill(os.getpid(), 9)
"""
FILL_THE_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"


@pytest.fixture
def start(model, tmp_path):
    def start(before="", after=""):
        script = CONVERT.format(before=before, after=after)
        command = [sys.executable, "-c", script, model, tmp_path / "cache"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return start


@pytest.fixture
def kept(tmp_path):
    return lambda: {file for file in (tmp_path / "cache").glob("*/*/*") if file.name != "lock"}


def test_no_torch_is_imported_and_a_cache_hit_imports_no_converter(start):
    first, second = (set(start(after="print(*sys.modules)").communicate()[0].split()) for _ in "12")
    heavy = {"gguf", "tokenizers", "ml_dtypes", "safetensors", "filelock"}
    assert heavy <= first
    assert not first & {"torch", "transformers"}
    assert "sessions.backends.convert" in second
    assert not second & {*heavy, "rich"}


def test_processes_that_start_together_convert_once(start, kept):
    outputs = [process.communicate() for process in [start(), start(), start()]]
    assert {Path(path.strip()) for path, _ in outputs} == kept()
    assert sum(log.count("Converting the model") for _, log in outputs) == 1


def test_a_killed_conversion_is_done_again(start, kept, model, pristine, convert):
    for _ in range(2):
        process = start(DIE_MIDWAY)
        process.communicate()
        assert process.returncode == -signal.SIGKILL
        assert [file.suffix for file in kept()] == [".partial"]
    result = convert(model)
    assert kept() == {result}
    assert result.read_bytes() == convert(pristine).read_bytes()


def test_a_full_disk_is_one_line(start, kept):
    _, log = start(FILL_THE_DISK).communicate()
    assert "Traceback" not in log
    assert "Make room" in log.splitlines()[-1]
    assert not kept()


def test_an_unwritable_folder_is_one_line(model):
    with pytest.raises(StartError, match="give --cache-dir a writable folder"):
        checkpoint_to_gguf(model, model / "config.json" / "cache", "f16")


def test_a_changed_source_or_converter_replaces_the_result(model, convert, kept, monkeypatch):
    first = convert(model)
    edit_json(model / "config.json", rms_norm_eps=0.5)
    second = convert(model)
    monkeypatch.setattr(cache, "CONVERTER_VERSION", cache.CONVERTER_VERSION + 1)
    third = convert(model)
    assert len({first, second, third}) == 3
    assert kept() == {third}


def test_other_formats_and_sources_are_kept(model, pristine, convert, kept):
    results = {convert(model), convert(model, "q8_0"), convert(pristine)}
    assert kept() == results
    assert len(results) == 3


def test_a_source_that_changes_midway_gives_no_result(model, convert, kept, monkeypatch):
    encode = writer._encode

    def meddle(*arguments):
        edit_json(model / "config.json", note="new")
        return encode(*arguments)

    monkeypatch.setattr(writer, "_encode", meddle)
    with pytest.raises(StartError, match="changed during its conversion"):
        convert(model)
    assert not kept()


def test_a_terminal_gets_a_bar_instead_of_a_log_line(model, convert, capsys, caplog, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with caplog.at_level(logging.INFO):
        convert(model)
    assert "100%" in capsys.readouterr().err
    assert "Converting" not in caplog.text
