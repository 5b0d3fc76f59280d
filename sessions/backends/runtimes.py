"""The table of back ends. A runtime's library is imported only once its row is used."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from sessions.backends import convert, hardware
from sessions.backends.base import Backend
from sessions.backends.drafted import draft_settings
from sessions.backends.embedding.base import Embedder
from sessions.backends.embedding.modules import read_pipeline
from sessions.backends.exllama.config import supported_config
from sessions.backends.fit import CARD_MARGIN
from sessions.backends.footprint import Footprint
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from sessions.model_files.checkpoint import lora
from sessions.model_files.checkpoint.files import UnsupportedModel, explain_errors, weight_files
from sessions.model_files.source import find_model, on_hub
from sessions.tokenizer import Tokenizer

LLAMA, EXLLAMA, TRANSFORMERS = "llama.cpp", "exllamav2", "transformers"

_torch_loading = threading.Lock()
"""Held during a load on torch, which changes process-wide state such as the default dtype."""


class Candidate(NamedTuple):
    """A checkpoint to look at without loading it. Its weights may not be downloaded."""

    folder: Path
    adapters: Mapping[str, Path]
    settings: ModelSettings
    scratch: Path
    """A folder in which `check` may leave files for `dry_run`."""


@dataclass(frozen=True, kw_only=True)
class Runtime:
    extra: str = ""
    """The extra of chat-sessions that installs it, if it needs one."""
    load: Callable[[Path, Mapping[str, Path], ModelSettings], Backend]
    load_embedder: Callable[[Path, ModelSettings], Embedder] | None = None
    declines_with: type[StartError] = StartError
    """After this error from `load`, another back end may still serve the model."""
    check: Callable[[Candidate], object]
    """Raises `UnsupportedModel` if it cannot serve the checkpoint here."""
    dry_run: Callable[[Candidate], tuple[Tokenizer | None, Footprint]]
    """For a candidate that has passed `check`. Without a tokenizer, the checkpoint's applies."""
    fits: Callable[[Path, ModelSettings], bool]
    """Whether the memory that is free now is enough to run a downloaded model well."""
    has_cuda: Callable[[], bool]

    def why_not(self, candidate: Candidate) -> str | None:
        try:
            self.check(candidate)
        except UnsupportedModel as error:
            return str(error).removesuffix(".")
        return None


def _load_llama(path: Path, adapters: Mapping[str, Path], settings: ModelSettings) -> Backend:
    from sessions.backends.llama_cpp.backend import load

    path, cache = _as_gguf(path, settings), settings.cache_folder
    files = {
        name: convert.adapter_to_gguf(source, path, cache) if source.is_dir() else source
        for name, source in adapters.items()
    }
    return load(path, files, settings, _llama_draft(settings))


def _as_gguf(path: Path, settings: ModelSettings) -> Path:
    if not path.is_dir():
        return path
    return convert.checkpoint_to_gguf(path, settings.cache_folder, settings.convert_to)


def _llama_draft(settings: ModelSettings) -> Path | None:
    if not settings.uses_draft_model:
        return None
    try:
        return _as_gguf(find_draft_model(settings), draft_settings(settings, 0))
    except UnsupportedModel as error:  # As that kind, it would send the target to Transformers.
        raise StartError(f"{error} Give --draft-model a GGUF file.") from None


def find_draft_model(settings: ModelSettings, *, weights: bool = True) -> Path:
    try:
        return find_model(settings.draft_model, weights=weights)
    except StartError as error:
        raise type(error)(str(error).replace("--model", "--draft-model")) from None


def _load_llama_embedder(path: Path, settings: ModelSettings) -> Embedder:
    from sessions.backends.embedding.gguf_file import GgufEmbedder

    return GgufEmbedder(path, settings)


def _check_conversion(candidate: Candidate) -> None:
    """Converts all but the weights, into an outline of the GGUF file."""
    from sessions.backends.convert.checkpoint import write_outline
    from sessions.model_files.hub.cache import complete_model

    folder, adapters, settings, scratch = candidate
    hub_name = on_hub(settings.model)
    has_weights = not hub_name or complete_model(hub_name, weights=True) is not None
    write_outline(folder, scratch / "outline.gguf", settings.convert_to, has_weights=has_weights)
    for adapter in filter(Path.is_dir, adapters.values()):
        with explain_errors(adapter, "convert {} to GGUF"):
            lora.plain_config(adapter)


def _dry_run_llama(candidate: Candidate) -> tuple[Tokenizer, Footprint]:
    from sessions.backends.llama_cpp.dry_run import DryRun

    dry_run = DryRun(candidate.scratch / "outline.gguf", candidate.settings)
    return dry_run.tokenizer, dry_run.footprint()


def _llama_fits(path: Path, settings: ModelSettings) -> bool:
    from sessions.backends.llama_cpp.allocation import planning
    from sessions.backends.llama_cpp.dry_run import DryRun

    file, draft = _as_gguf(path, settings), _llama_draft(settings)
    with planning:
        return DryRun(file, settings, draft).fits()


def _llama_has_cuda() -> bool:
    from sessions.backends.llama_cpp.library import gpu_support

    return bool(gpu_support())


def _load_exllama(path: Path, adapters: Mapping[str, Path], settings: ModelSettings) -> Backend:
    from sessions.backends.exllama.backend import ExLlamaBackend

    with _torch_loading:
        return ExLlamaBackend(path, adapters, settings)


def exllama_problem() -> str | None:
    """Why ExLlamaV2 cannot run on this machine, whatever the model."""
    if missing := _not_installed(EXLLAMA):
        return missing
    from sessions.backends.exllama.library import problem

    return problem()


def _check_exllama(candidate: Candidate) -> None:
    supported_config(candidate.folder)
    if problem := exllama_problem():
        raise UnsupportedModel(problem)


def _dry_run_exllama(candidate: Candidate) -> tuple[None, Footprint]:
    from sessions.backends.exllama.footprint import estimate

    return None, estimate(candidate.folder, candidate.settings, _stored_bytes(candidate))


def _load_transformers(
    path: Path, adapters: Mapping[str, Path], settings: ModelSettings
) -> Backend:
    from sessions.backends.transformers.backend import TransformersBackend

    with _torch_loading:
        return TransformersBackend(path, adapters, settings)


def _load_transformers_embedder(path: Path, settings: ModelSettings) -> Embedder:
    pipeline = read_pipeline(path)  # Before the slow import, so that it declines at once.
    from sessions.backends.embedding.checkpoint import CheckpointEmbedder

    with _torch_loading:
        return CheckpointEmbedder(pipeline, settings)


def _check_transformers(candidate: Candidate) -> None:
    if missing := _not_installed(TRANSFORMERS):
        raise UnsupportedModel(missing)


def _dry_run_transformers(candidate: Candidate) -> tuple[None, Footprint]:
    from sessions.backends.transformers.footprint import estimate

    return None, estimate(candidate.folder, candidate.settings, _stored_bytes(candidate))


def _torch_fits(backend: str, path: Path, settings: ModelSettings) -> bool:
    from sessions.backends.torch_support import free_video_memory

    with _torch_loading:
        _, footprint = RUNTIMES[backend].dry_run(Candidate(path, {}, settings, Path()))
        if footprint.ram or not _torch_has_cuda():
            return footprint.total <= hardware.free_memory()
        return footprint.total + CARD_MARGIN <= free_video_memory()


def _torch_has_cuda() -> bool:
    from sessions.backends.torch_support import cuda_problem

    return not cuda_problem()


def _not_installed(package: str) -> str | None:
    if find_spec("torch") and find_spec(package):
        return None
    return f"it is not installed; install chat-sessions with the extra [{package}]"


def _stored_bytes(candidate: Candidate) -> int | None:
    from sessions.model_files.hub.preview import weight_bytes

    hub_name = on_hub(candidate.settings.model)
    if hub_name and (listed := weight_bytes(hub_name, candidate.folder)):
        return listed
    return sum(file.stat().st_size for file in weight_files(candidate.folder)) or None


RUNTIMES = {
    LLAMA: Runtime(
        load=_load_llama,
        load_embedder=_load_llama_embedder,
        declines_with=UnsupportedModel,  # Any other error means broken files.
        check=_check_conversion,
        dry_run=_dry_run_llama,
        fits=_llama_fits,
        has_cuda=_llama_has_cuda,
    ),
    EXLLAMA: Runtime(
        extra=EXLLAMA,
        load=_load_exllama,
        check=_check_exllama,
        dry_run=_dry_run_exllama,
        fits=partial(_torch_fits, EXLLAMA),
        has_cuda=_torch_has_cuda,
    ),
    TRANSFORMERS: Runtime(
        extra=TRANSFORMERS,
        load=_load_transformers,
        load_embedder=_load_transformers_embedder,
        check=_check_transformers,
        dry_run=_dry_run_transformers,
        fits=partial(_torch_fits, TRANSFORMERS),
        has_cuda=_torch_has_cuda,
    ),
}


@contextmanager
def using(backend: str) -> Iterator[Runtime]:
    """Yield the back end's row, and explain a missing package."""
    runtime = RUNTIMES[backend]
    try:
        yield runtime
    except ModuleNotFoundError as error:
        extra = f" with the extra [{runtime.extra}]" if runtime.extra else ""
        raise StartError(
            f"The back end {backend} needs the package {error.name}. "
            f"Run `make install`, or install chat-sessions{extra}."
        ) from None
