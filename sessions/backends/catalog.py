"""Listing the models that the settings offer: the default, the tables and --models-dir."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sessions.backends import gguf_names
from sessions.backends.embedding.loader import is_embedding_model
from sessions.backends.model_source import model_alias
from sessions.config.model_tables import ModelConfig, from_table
from sessions.config.settings import Settings
from sessions.errors import StartError

log = logging.getLogger(__name__)


def offered_models(settings: Settings) -> list[ModelConfig]:
    """The default model first. Names differ in more than their case."""
    tables = [from_table(settings, name, table) for name, table in settings.models.items()]
    if path := settings.embedding_model:
        tables.append(from_table(settings, model_alias(path), {"model": path, "embedding": True}))
    by_name: dict[str, ModelConfig] = {}
    for config in tables:
        if by_name.setdefault(config.name.casefold(), config) is not config:
            raise StartError(f"Two models are named {config.name!r}. Give each its own name.")
    for name, file in _in_folder(settings.models_dir) if settings.models_dir else ():
        if name.casefold() not in by_name:  # A table of that name says how to serve it.
            table = {"model": str(file), "embedding": is_embedding_model(file)}
            by_name[name.casefold()] = from_table(settings, name, table)
    default = _default(settings, by_name)
    if default.name.casefold() in by_name and by_name[default.name.casefold()] in tables:
        raise StartError(
            f"The default model and a [models] table are both named {default.name!r}. "
            f"Rename the table, or make it the default with --model {default.name}."
        )
    by_name.pop(default.name.casefold(), None)
    return [default, *by_name.values()]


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


def _in_folder(folder: Path) -> Iterator[tuple[str, Path]]:
    """The GGUF models and checkpoints in `folder`, and the GGUF models one level down."""
    try:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise StartError(f"Cannot read --models-dir {folder}: {error.strerror}.") from None
    for file in gguf_names.models([path.name for path in entries if not path.is_dir()]):
        yield gguf_names.stem(file), folder / file
    for subfolder in filter(Path.is_dir, entries):
        try:
            names = [path.name for path in subfolder.iterdir()]
        except OSError as error:
            log.warning("Skipping %s: %s.", subfolder, error.strerror)
            continue
        files = gguf_names.models(names)
        if "config.json" in names or len(files) == 1:
            yield subfolder.name, subfolder
        else:
            yield from ((gguf_names.stem(file), subfolder / file) for file in files)
