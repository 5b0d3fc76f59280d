"""Listing the offered models: the default, the tables, --models-dir and the pulled ones."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sessions.backends.embedding.loader import is_embedding_model
from sessions.config.model_tables import ModelConfig, from_table
from sessions.config.settings import Settings
from sessions.errors import StartError
from sessions.model_files import gguf_names
from sessions.model_files.pulled import PulledModels
from sessions.model_files.source import model_alias, present_model

log = logging.getLogger(__name__)

_FOLDER_LEVELS = 2  # LM Studio has PUBLISHER/MODEL/FILE.gguf.


def offered_models(settings: Settings) -> list[ModelConfig]:
    """The default model comes first. No two names differ only in letter case."""
    tables = [recognised(from_table(settings, *each)) for each in settings.models.items()]
    if path := settings.embedding_model:
        tables.append(from_table(settings, model_alias(path), {"model": path, "embedding": True}))
    by_name: dict[str, ModelConfig] = {}
    for config in tables:
        if by_name.setdefault(config.name.casefold(), config) is not config:
            raise StartError(f"Two models are named {config.name!r}. Give each its own name.")
    if settings.models_dir:
        # Absolute, because a relative path would be taken for a hub id once its file is gone.
        for key, config in _from_folder(settings, settings.models_dir.absolute()).items():
            by_name.setdefault(key, config)  # A table of that name says how to serve it.
    for name, path in PulledModels(settings.data_folder).paths().items():
        by_name.setdefault(name.casefold(), pulled_config(settings, name, path))
    default = _default(settings, by_name)
    if default.name.casefold() in by_name and by_name[default.name.casefold()] in tables:
        raise StartError(
            f"The default model and a [models] table are both named {default.name!r}. "
            f"Rename the table, or make it the default with --model {default.name}."
        )
    by_name.pop(default.name.casefold(), None)
    return [default, *by_name.values()]


def pulled_config(settings: Settings, name: str, path: str) -> ModelConfig:
    return from_table(settings, name, {"model": path, "embedding": is_embedding_model(Path(path))})


def recognised(config: ModelConfig) -> ModelConfig:
    """As an embedding model, if its files are here and say so."""
    path = None if config.states_kind else present_model(config.settings.model, weights=False)
    if path and is_embedding_model(path):
        return config._replace(is_embedding=True, states_kind=True)
    return config


def _default(settings: Settings, others: dict[str, ModelConfig]) -> ModelConfig:
    """--model may name one of the `others`, which is then taken out."""
    is_path = os.path.exists(settings.model)  # noqa: PTH110 - Path raises on a very long name.
    if is_path or not (named := others.pop(settings.model.casefold(), None)):
        name = settings.model_name or model_alias(settings.model)
        return ModelConfig(replace(settings, model_name=name, models={}))
    if named.is_embedding:
        raise StartError(f"{named.name} is an embedding model, so it cannot be the default.")
    if settings.lora:
        raise StartError(f"The adapters of {named.name} belong in its table. Leave out --lora.")
    if named.settings.template == Settings.template:
        return ModelConfig(replace(named.settings, template=settings.template))
    return named


def _from_folder(settings: Settings, folder: Path) -> dict[str, ModelConfig]:
    """By name in lower case. An odd entry gets a warning, and does not stop the service."""
    found: dict[str, ModelConfig] = {}
    for name, path in _in_folder(folder):
        key = name.strip().casefold()
        try:
            if key in found:
                raise StartError(f"{found[key].settings.model} has the same name.")
            if not (os.path.isfile(path) or _is_folder(path)):  # noqa: PTH113
                raise StartError("It is no file that can be read.")
            table = {"model": str(path), "embedding": is_embedding_model(path)}
            found[key] = from_table(settings, name, table)
        except StartError as error:
            log.warning("Skipping %r. %s", str(path), error)
    return found


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 - Path raises on a link into a forbidden folder.


def _in_folder(folder: Path) -> Iterator[tuple[str, Path]]:
    """The GGUF models and checkpoints in `folder` and its subfolders, each with its name."""
    try:
        files, subfolders = _listing(folder)
    except OSError as error:
        raise StartError(f"Cannot read --models-dir {folder}: {error.strerror}.") from None
    yield from ((gguf_names.stem(file), folder / file) for file in gguf_names.models(files))
    for subfolder in subfolders:
        yield from _in_subfolder(subfolder, _FOLDER_LEVELS)


def _in_subfolder(folder: Path, levels: int) -> Iterator[tuple[str, Path]]:
    """A folder's only model has the folder's name."""
    try:
        files, subfolders = _listing(folder)
    except OSError as error:
        log.warning("Skipping %s: %s.", folder, error.strerror)
        return
    if "config.json" in files:
        yield folder.name, folder
        return
    models = gguf_names.models(files)
    for file in models:
        yield folder.name if len(models) == 1 else gguf_names.stem(file), folder / file
    for subfolder in subfolders if levels > 1 and not models else ():
        yield from _in_subfolder(subfolder, levels - 1)


def _listing(folder: Path) -> tuple[list[str], list[Path]]:
    """The names of its files, and its subfolders. Hidden ones are left out."""
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    subfolders = list(filter(_is_folder, entries))
    return [path.name for path in entries if not _is_folder(path)], subfolders
