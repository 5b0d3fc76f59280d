"""The report of `sessions doctor`: packages, devices and the model."""

import platform
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec

from sessions.backends import hardware
from sessions.backends.runtimes import RUNTIMES, exllama_problem
from sessions.backends.selection import choices
from sessions.cli.doctor_model import model_report
from sessions.config.settings import ModelSettings, Settings
from sessions.model_files.source import find_model
from sessions.models.catalog import offered_models

_PACKAGES = (
    "chat-sessions llama-cpp-python torch transformers peft bitsandbytes exllamav2 flash-attn"
)


def report(settings: Settings) -> Iterator[str]:
    """Yield the report line by line, so that the first lines show even if a later check fails."""
    yield "Installed"
    yield f"  Python: {platform.python_version()}"
    for package in _PACKAGES.split():
        try:
            yield f"  {package}: {metadata.version(package)}"
        except metadata.PackageNotFoundError:
            yield f"  {package}: not installed"
    yield "Devices"
    yield from (f"  {line}" for line in _devices(settings))
    default, *others = offered_models(settings)
    yield f"Model {default.settings.model}"
    yield from (f"  {line}" for line in model_report(default.settings))
    if others:
        yield "Also offered. For a report on one, give its name to --model"
        yield from (f"  {each.name}: {each.settings.model}" for each in others)


def device_in_use(settings: ModelSettings) -> str:
    """Resolve `--device auto` to cpu or cuda. It stays auto for a GPU that is not NVIDIA's."""
    from sessions.backends.llama_cpp.library import gpu_support

    if settings.device != "auto":
        return settings.device
    if not hardware.has_nvidia_gpu():
        return "auto" if gpu_support() else "cpu"
    first, *_ = choices(find_model(settings.model, weights=False), settings)
    return "cuda" if RUNTIMES[first.backend].has_cuda() else "cpu"


def _devices(settings: ModelSettings) -> Iterator[str]:
    from sessions.backends.llama_cpp.kernels import loading
    from sessions.backends.llama_cpp.library import gpu_support

    yield f"CPU: {hardware.usable_cores()} usable cores"
    yield f"NVIDIA driver: {'shows a card' if hardware.has_nvidia_gpu() else 'shows no card'}"
    yield f"llama.cpp: {'can use a GPU' if gpu_support() else 'CPU only'}"
    yield f"CPU kernels: {loading.choose(settings).description}"
    if find_spec("torch"):
        from sessions.backends.torch_support import cuda_problem, gpu_names

        yield f"torch: {cuda_problem() or ', '.join(gpu_names())}"
        yield f"ExLlamaV2: {exllama_problem() or 'can run'}"
