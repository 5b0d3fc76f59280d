"""What a model's files say of it, without loading it."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sessions.backends.capacity import capacities, context_length
from sessions.backends.embedding.base import token_limit
from sessions.backends.embedding.modules import read_pipeline
from sessions.config.model_tables import ModelConfig
from sessions.errors import StartError
from sessions.model_files import gguf_names
from sessions.model_files.checkpoint.files import InvalidFile, quantisation, read_json, weight_files
from sessions.model_files.headers import DamagedHeader, gguf_parameters
from sessions.model_files.source import local_model, present_model


class Description(NamedTuple):
    """Each is None if it is unknown, as before a download."""

    context: int | None
    """A load may give a GGUF model less, to fit the memory."""
    size: int | None = None
    quantisation: str | None = None
    architecture: str | None = None


def describe(config: ModelConfig) -> Description:
    settings = config.settings
    with suppress(OSError, EOFError, StartError, DamagedHeader, InvalidFile):
        if not settings.upstream and (found := present_model(settings.model, weights=True)):
            path = local_model(found)
            return (_of_checkpoint if path.is_dir() else _of_gguf)(path, config)
    return Description(settings.length or None)


def _of_gguf(path: Path, config: ModelConfig) -> Description:
    with path.open("rb") as file:
        parameters = gguf_parameters(file)
    trained = _number(parameters.get(f"{parameters.get('general.architecture')}.context_length"))
    settings = config.settings
    share, can_share = context_length(settings, trained), settings.flash_attention != "off"
    context = next(capacities(settings, share, trained, can_share=can_share)).context
    return Description(
        token_limit(settings, trained) if config.is_embedding else context,
        sum(path.with_name(part).stat().st_size for part in gguf_names.split_parts(path.name)),
        gguf_names.quantisation(path.name),
        str(parameters.get("general.architecture")),
    )


def _of_checkpoint(folder: Path, config: ModelConfig) -> Description:
    stated = read_json(folder / "config.json")
    trained = _number((stated.get("text_config") or stated).get("max_position_embeddings"))
    context = context_length(config.settings, trained)
    if config.is_embedding:
        context = token_limit(config.settings, trained, read_pipeline(folder).max_tokens)
    method = quantisation(folder, stated) or stated.get("dtype") or stated.get("torch_dtype")
    size = sum(file.stat().st_size for file in weight_files(folder))
    return Description(
        context, size, str(method).upper() if method else None, stated.get("model_type")
    )


def _number(value: object) -> int:
    return value if isinstance(value, int) else 0
