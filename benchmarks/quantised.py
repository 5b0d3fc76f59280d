"""GGUF files as people download them: converted and quantised by llama.cpp's own tools."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import llama_cpp as llama

from benchmarks.llama_cpp_source import RELEASE, llama_cpp_source
from sessions.backends.llama_cpp import library
from sessions.config.settings import Settings
from sessions.model_files.source import find_model

FOLDER = Settings().cache_folder / f"benchmarks-{RELEASE}"
"""The files are kept, as making them takes minutes."""


def quantised(hub_id: str, file_type: str = "Q4_K_M") -> Path:
    result = FOLDER / f"{hub_id.split('/')[1]}-{file_type}.gguf"
    if result.exists():
        return result
    print(f"Making {result.name}, once.", file=sys.stderr)
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        converted, partial = Path(scratch, "f16.gguf"), Path(scratch, "quantised.gguf")
        _convert(hub_id, converted, "f16")
        quantise(converted, partial, file_type)
        return partial.replace(result)


def projector(hub_id: str, file_type: str = "Q8_0") -> Path:
    """Not beside its model, where the service would find it unasked."""
    result = FOLDER / "projectors" / f"mmproj-{hub_id.split('/')[1]}-{file_type}.gguf"
    if not result.exists():
        result.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            _convert(hub_id, Path(scratch, result.name), file_type.lower(), "--mmproj")
            Path(scratch, result.name).replace(result)
    return result


def _convert(hub_id: str, target: Path, number_format: str, *flags: str) -> None:
    converter = [sys.executable, llama_cpp_source() / "convert_hf_to_gguf.py"]
    arguments = [find_model(hub_id), "--outtype", number_format, "--outfile", target, *flags]
    run = subprocess.run([*converter, *arguments], capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{run.stderr[-2000:]}\nCould not convert {hub_id}.")


def quantise(source: Path, target: Path, file_type: str) -> None:
    library.initialise()
    params = llama.llama_model_quantize_default_params()
    params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{file_type}")
    if llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), params):
        sys.exit(f"Cannot quantise {source}: {library.failure_reason()}")
