"""Converts checkpoints and PEFT adapters to GGUF without torch, and caches the results.

The converters are imported only on a cache miss, because their libraries are slow to load.
"""

from pathlib import Path

from sessions.backends.convert.cache import converted
from sessions.model_files.checkpoint.files import NumberFormat, UnsupportedModel

__all__ = ["UnsupportedModel", "adapter_to_gguf", "checkpoint_to_gguf"]


def checkpoint_to_gguf(folder: Path, cache_folder: Path, number_format: NumberFormat) -> Path:
    """Return the path of the converted model, or raise `UnsupportedModel`."""

    def write(target: Path) -> None:
        from sessions.backends.convert.checkpoint import write_checkpoint

        write_checkpoint(folder, target, number_format)

    return converted(folder, cache_folder, write, variant=number_format)


def adapter_to_gguf(folder: Path, base_gguf: Path, cache_folder: Path) -> Path:
    """Return the path of the converted adapter, or raise `UnsupportedModel`."""

    def write(target: Path) -> None:
        from sessions.backends.convert.adapter import write_adapter

        write_adapter(folder, base_gguf, target)

    return converted(folder, cache_folder, write, variant="lora", base=base_gguf)
