"""Exits with 0 if `sessions serve` with these flags would use torch, and says why.

A mistake in the flags or in a model counts as no need, and is left for `serve` to report.
"""

import logging
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import click

from sessions.backends import hardware
from sessions.backends.loader import find_adapters
from sessions.backends.runtimes import RUNTIMES, Candidate
from sessions.backends.selection import choices
from sessions.cli import serve
from sessions.cli.options import given_flags
from sessions.config.loading import load_settings
from sessions.config.model_tables import ModelConfig
from sessions.config.settings import Settings
from sessions.errors import SessionsError, StartError
from sessions.model_files.source import find_model
from sessions.models.catalog import offered_models


def reason(arguments: list[str]) -> str | None:
    logging.disable()  # `serve` is about to log the same warnings.
    try:
        models = offered_models(_settings(arguments))
    except (click.ClickException, StartError, SessionsError):
        return None
    finally:
        logging.disable(logging.NOTSET)
    for model in (model for model in models if not model.settings.upstream):
        with suppress(StartError):
            if found := _why_torch(model):
                return found
    return None


def _settings(arguments: list[str]) -> Settings:
    with serve.make_context("serve", arguments, help_option_names=[]) as context:
        return load_settings(given_flags(), context.params["config"])


def _why_torch(model: ModelConfig) -> str | None:
    settings = model.settings
    path = find_model(settings.model, weights=False)
    if not path.is_dir():
        return None
    if model.is_embedding or _is_beyond_llama_cpp(path, settings):
        return f"llama.cpp does not run {model.name}"
    if hardware.has_nvidia_gpu() and settings.device != "cpu" and settings.backend == "auto":
        return f"{model.name} is a checkpoint, and there is an NVIDIA card"
    return None


def _is_beyond_llama_cpp(path: Path, settings: Settings) -> bool:
    first, *fallback = choices(path, settings)
    runtime = RUNTIMES[first.backend]
    if runtime.extra:
        return True
    with tempfile.TemporaryDirectory() as scratch:
        candidate = Candidate(path, find_adapters(settings.lora), settings, Path(scratch))
        return bool(fallback and runtime.why_not(candidate))


if __name__ == "__main__":
    if found := reason(sys.argv[1:]):
        print(f"Installing torch, Transformers and ExLlamaV2, as {found}.")
    sys.exit(0 if found else 1)
