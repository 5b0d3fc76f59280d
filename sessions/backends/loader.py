"""From the settings to a loaded back end."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from sessions.backends import convert
from sessions.backends.base import Backend
from sessions.backends.lookup import find_model
from sessions.errors import StartError
from sessions.settings import DEFAULT_ADAPTER, ModelSettings

log = logging.getLogger(__name__)


def load_backend(settings: ModelSettings) -> Backend:
    adapters = find_adapters(settings.lora)  # First: a typo should not wait for a download.
    path = find_model(settings.model)
    return _load_llama(path, adapters, settings)


def find_adapters(specs: Iterable[str]) -> dict[str, Path]:
    """The paths behind `PATH` and `NAME=PATH`, by name."""
    adapters: dict[str, Path] = {}
    for spec in specs:
        named = None if Path(spec).exists() else re.fullmatch(r"([^=/]+)=(.+)", spec, re.S)
        name, location = named.groups() if named else (DEFAULT_ADAPTER, spec)
        path = Path(os.path.expanduser(location))  # noqa: PTH111 - Path's raises on ~nobody
        if not path.exists():
            raise StartError(
                f"The adapter {path} does not exist. Give --lora a PEFT folder or a GGUF adapter."
            )
        if name in adapters:
            raise StartError(f"Two adapters are named {name!r}. Give each as --lora NAME=PATH.")
        adapters[name] = path
    return adapters


def _load_llama(path: Path, adapters: dict[str, Path], settings: ModelSettings) -> Backend:
    from sessions.backends.llama.backend import LlamaBackend

    cache = settings.cache_folder
    if path.is_dir():
        path = convert.checkpoint_to_gguf(path, cache, settings.convert_to)
    files = {
        name: convert.adapter_to_gguf(source, path, cache) if source.is_dir() else source
        for name, source in adapters.items()
    }
    return LlamaBackend(path, files, settings)
