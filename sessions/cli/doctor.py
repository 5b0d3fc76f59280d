"""The report of `sessions doctor`: packages, devices and the choice of back end."""

import platform
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec

from sessions.backends import hardware
from sessions.backends.checkpoint.files import UnsupportedModel
from sessions.backends.loader import load_tokenizer
from sessions.backends.model_source import find_model
from sessions.backends.selection import EXLLAMA, LLAMA, choices
from sessions.config.settings import ModelSettings, UpstreamSettings

_PACKAGES = (
    "chat-sessions llama-cpp-python torch transformers peft bitsandbytes exllamav2 flash-attn"
)


def report(settings: UpstreamSettings) -> Iterator[str]:
    """Yield the report line by line, so that the first lines show even if a later check fails."""
    yield "Installed"
    yield f"  Python: {platform.python_version()}"
    for package in _PACKAGES.split():
        try:
            yield f"  {package}: {metadata.version(package)}"
        except metadata.PackageNotFoundError:
            yield f"  {package}: not installed"
    yield "Devices"
    yield from (f"  {line}" for line in _devices())
    yield f"Model {settings.model}"
    if settings.upstream:
        yield f"  Only its tokenizer, of {len(load_tokenizer(settings))} tokens, and its template."
        yield f"  Back end: the upstream at {settings.upstream}, which is checked at the start."
    else:
        yield from (f"  {line}" for line in _backend_choice(settings))


def device_in_use(settings: ModelSettings) -> str:
    """Resolve `--device auto` to cpu or cuda. It stays auto for a GPU that is not NVIDIA's."""
    from sessions.backends.llama_cpp.library import gpu_support

    if settings.device != "auto":
        return settings.device
    if not hardware.has_nvidia_gpu():
        return "auto" if gpu_support() else "cpu"
    if choices(find_model(settings.model, weights=False), settings)[0].backend == LLAMA:
        return "cuda" if gpu_support() else "cpu"
    from sessions.backends.torch_support import cuda_problem

    return "cpu" if cuda_problem() else "cuda"


def _devices() -> Iterator[str]:
    from sessions.backends.llama_cpp.library import gpu_support

    yield f"CPU: {hardware.usable_cores()} usable cores"
    yield f"NVIDIA driver: {'shows a card' if hardware.has_nvidia_gpu() else 'shows no card'}"
    yield f"llama.cpp: {'can use a GPU' if gpu_support() else 'CPU only'}"
    if find_spec("torch"):
        from sessions.backends.torch_support import cuda_problem, gpu_names

        yield f"torch: {cuda_problem() or ', '.join(gpu_names())}"
        yield f"ExLlamaV2: {_exllama_problem() or 'can run'}"


def _backend_choice(settings: ModelSettings) -> Iterator[str]:
    path = find_model(settings.model, weights=False)
    for backend, reason in choices(path, settings):
        problem = _exllama_problem() if backend == EXLLAMA else None
        if backend == LLAMA and path.is_dir():
            from sessions.backends.convert.checkpoint import check_convertible

            try:
                check_convertible(path)
            except UnsupportedModel as error:
                problem = str(error).removesuffix(".")
        if not problem:
            yield f"Back end: {backend}, as {reason}."
            return
        yield f"Not {backend}: {problem}."
    yield "No back end can serve it here."


def _exllama_problem() -> str | None:
    if not (find_spec("torch") and find_spec("exllamav2")):
        return "it is not installed; install chat-sessions with the extra [exllamav2]"
    from sessions.backends.exllama.library import problem

    return problem()
