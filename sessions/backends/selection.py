"""Chooses which back ends to try for a model."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from sessions.backends import hardware
from sessions.backends.exllama.config import QUANTISATIONS, supported_config
from sessions.backends.runtimes import EXLLAMA, LLAMA, TRANSFORMERS
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from sessions.model_files.checkpoint.files import (
    UnsupportedModel,
    explain_errors,
    quantisation,
    read_json,
)


class Choice(NamedTuple):
    """A back end to try, with the reason to show in the log and in `sessions doctor`."""

    backend: str
    reason: str


def choices(path: Path, settings: ModelSettings) -> list[Choice]:
    """The preferred back end, followed by Transformers if that is a possible fallback."""
    if not path.is_dir():
        if settings.backend not in ("auto", LLAMA):
            raise StartError(f"{path} is a GGUF file, which needs --backend {LLAMA}.")
        return [Choice(LLAMA, "the model is a GGUF file")]
    if settings.backend != "auto":
        return [Choice(settings.backend, "--backend names it")]
    with explain_errors(path):
        method = quantisation(path, read_json(path / "config.json"))
    if method in QUANTISATIONS:
        return [Choice(EXLLAMA, f"the model is quantised with {method.upper()}")]
    fallback = Choice(TRANSFORMERS, "no other back end takes the model")
    if problem := _why_no_cuda(settings):
        return [Choice(LLAMA, f"the converter knows the model, and {problem}"), fallback]
    try:
        supported_config(path)
    except UnsupportedModel:
        return [fallback]
    return [Choice(EXLLAMA, "CUDA works, and it supports the model"), fallback]


def _why_no_cuda(settings: ModelSettings) -> str | None:
    """Importing torch takes seconds, so look for an NVIDIA GPU first."""
    if settings.device == "cpu" or not hardware.has_nvidia_gpu() or not find_spec("torch"):
        return "torch has no CUDA here"
    from sessions.backends.torch_support import cuda_problem

    return cuda_problem()
