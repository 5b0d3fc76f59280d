"""Loads the back end, or only the tokenizer, that the settings ask for."""

import gc
import logging
import os
import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from pathlib import Path

from sessions.backends.base import Backend
from sessions.backends.drafted import DraftedBackend, check_vocabulary, draft_settings
from sessions.backends.runtimes import RUNTIMES, find_draft_model, using
from sessions.backends.selection import Choice, choices
from sessions.config.settings import DEFAULT_ADAPTER, ModelSettings
from sessions.errors import StartError
from sessions.model_files.checkpoint.files import UnsupportedModel, count, explain_errors, read_json
from sessions.model_files.headers import check_not_truncated
from sessions.model_files.source import find_model, on_hub
from sessions.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def load_backend(settings: ModelSettings) -> Backend:
    """Load the model, with its draft model if it has one."""
    if not settings.uses_draft_model:
        return _load_preferred(settings)
    if not on_hub(settings.draft_model):  # Report a typo before a long download.
        find_draft_model(settings)
    target = _load_preferred(settings)
    if isinstance(target, DraftedBackend):  # llama.cpp plans and loads the two together.
        return target
    with ExitStack() as undo:
        undo.callback(target.close)
        own = draft_settings(settings, target.capacity.context)
        if find_draft_model(settings).is_dir():
            own = replace(own, backend=settings.backend)
        draft = _load_preferred(own)
        undo.callback(draft.close)
        check_vocabulary(target.tokenizer, draft.tokenizer, settings.draft_model)
        backend = DraftedBackend(target, draft, len(draft.tokenizer))
        backend.usage = target.usage.plus(draft.usage)
        undo.pop_all()
        return backend


def _load_preferred(settings: ModelSettings) -> Backend:
    """Load the preferred back end, falling back to Transformers where that can help."""
    # Check the adapters first, so that a typo is reported before a long download.
    adapters = find_adapters(settings.lora)
    for adapter in adapters.values():
        check_not_truncated(adapter)
    path = find_model(settings.model)
    if path.is_dir():  # A GGUF model is checked too, but only once it fails to load.
        check_not_truncated(path)
    first, *fallback = choices(path, settings)
    try:
        return _load(first, path, adapters, settings)
    except StartError as error:
        if not (fallback and isinstance(error, RUNTIMES[first.backend].declines_with)):
            raise
        log.info("Not using %s: %s", first.backend, error)
    gc.collect()  # The failed attempt may still hold video memory.
    return _load(fallback[0], path, adapters, settings)


def fits_in_free_memory(settings: ModelSettings) -> bool:
    """A downloaded model that cannot be estimated counts as fitting. Its load has the error."""
    with suppress(StartError):
        path = find_model(settings.model)
        for backend, _ in choices(path, settings):
            with suppress(UnsupportedModel), using(backend) as runtime:
                return runtime.fits(path, settings)
    return True


def load_tokenizer(settings: ModelSettings) -> Tokenizer:
    """Load only the tokenizer, without downloading or loading weights."""
    path = find_model(settings.model, weights=False)
    if path.is_file():
        from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer

        return LlamaTokenizer(path)
    if not path.is_dir():
        raise StartError(
            f"The tokenizer of {settings.model} is inside a GGUF file that is not downloaded. "
            "Give --model a copy of the file, or the hub id of the model that it was made from."
        )
    return checkpoint_tokenizer(path)


def checkpoint_tokenizer(path: Path) -> Tokenizer:
    from sessions.model_files.checkpoint.tokenizer import CheckpointTokenizer
    from sessions.model_files.checkpoint.tokenizer_files import TokenizerFiles

    with explain_errors(path, "take the tokenizer from {}"):
        config = read_json(path / "config.json")
        config |= config.get("text_config") or {}
        source = TokenizerFiles(path, config)
        size = count(config, "vocab_size", source.tokenizer.get_vocab_size())
        return CheckpointTokenizer(source, size, config.get("max_position_embeddings") or 0)


def find_adapters(specs: Iterable[str]) -> dict[str, Path]:
    """Map adapter names to paths, given `--lora` values of the form `PATH` or `NAME=PATH`."""
    adapters: dict[str, Path] = {}
    for spec in specs:
        name, location = _name_and_location(spec)
        # Path.expanduser raises on an unknown user.
        path = Path(os.path.expanduser(location))  # noqa: PTH111
        if not path.exists():
            raise StartError(
                f"The adapter {path} does not exist. Give --lora a PEFT folder or a GGUF adapter."
            )
        if name in adapters:
            raise StartError(f"Two adapters are named {name!r}. Give each as --lora NAME=PATH.")
        adapters[name] = path
    return adapters


def adapter_names(specs: Iterable[str]) -> frozenset[str]:
    """The keys of `find_adapters`, whether or not the files exist."""
    return frozenset(_name_and_location(spec)[0] for spec in specs)


def _name_and_location(spec: str) -> tuple[str, str]:
    named = None if Path(spec).exists() else re.fullmatch(r"([^=/]+)=(.+)", spec, re.S)
    return (named[1], named[2]) if named else (DEFAULT_ADAPTER, spec)


def _load(
    choice: Choice, path: Path, adapters: dict[str, Path], settings: ModelSettings
) -> Backend:
    with using(choice.backend) as runtime:
        backend = runtime.load(path, adapters, settings)
    log.info("Back end: %s, as %s.", *choice)
    _warn_of_unused(choice.backend, settings)
    return backend


def _warn_of_unused(backend: str, settings: ModelSettings) -> None:
    """Warn about each changed setting that only another back end uses."""
    for setting in fields(ModelSettings):
        used_by = setting.metadata["backend"]
        is_set = getattr(settings, setting.name) != setting.default
        if is_set and used_by not in (None, backend):
            flag = setting.name.replace("_", "-")
            log.warning("--%s has no effect here: it is for --backend %s.", flag, used_by)
