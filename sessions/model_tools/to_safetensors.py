"""From pickled weights to safetensors. No original goes until all have been compared."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from sessions.backends.checkpoint.files import sync
from sessions.errors import StartError
from sessions.model_tools.pickles import Pickles, Tensors
from sessions.model_tools.progress import bars
from sessions.model_tools.ties import Ties

_ORIGIN = "converted_from"  # In a file's metadata. It marks what a later run may replace.
_TIED = "tied"
_SCRATCH = ".safetensors-partial"


def convert(folder: Path, dtype: str, *, delete: bool) -> Iterator[str]:
    """Gives the lines to report."""
    if not folder.is_dir():
        raise StartError(f"{folder} is not a folder. Give -m the one that holds the weights.")
    if not (found := Pickles.find(folder)):
        if not any(folder.glob("*.safetensors")):
            raise StartError(
                f"{folder} has no pytorch_model.bin, index of shards or adapter_model.bin."
            )
        yield f"{folder} has safetensors already, and nothing to convert."
    shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
    for pickles in found:
        yield from _convert_set(pickles, None if dtype == "keep" else getattr(torch, dtype))
    if delete and found:
        sync(folder)
        for file in (file for each in found for file in (*each.files, each.entry)):
            file.unlink(missing_ok=True)  # An index goes last, as it shows what is left to delete.
        yield "Deleted the originals."


def _new_path(file: Path) -> Path:
    return file.with_name(file.name.removeprefix("pytorch_").replace(".bin", ".safetensors"))


def _convert_set(pickles: Pickles, dtype: torch.dtype | None) -> list[str]:
    present = [file for file in pickles.files if file.exists()]
    gone = [file for file in pickles.files if file not in present]
    # Unless an earlier run was interrupted while it deleted them.
    if gone and not all(_new_path(file).exists() for file in (*gone, pickles.entry)):
        raise StartError(f"The shard {gone[0]} is missing. Download it again.")
    places: dict[str, str] = {}
    ties, size = Ties(pickles), 0
    with bars() as progress:
        for file in progress.track(present, description=f"Converting {pickles.entry.name}"):
            sizes = _convert_file(pickles.read(file), file, ties, dtype)
            places |= dict.fromkeys(sizes, _new_path(file).name)
            size += sum(sizes.values())
    if pickles.is_sharded and not gone:
        index = {"metadata": pickles.metadata | {"total_size": size}, "weight_map": places}
        with _atomically(_new_path(pickles.entry), like=pickles.entry) as partial:
            partial.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    return [f"{_new_path(pickles.entry)} has passed the comparison, with {len(places)} tensors."]


def _convert_file(
    tensors: Tensors, file: Path, ties: Ties, dtype: torch.dtype | None
) -> dict[str, int]:
    """Returns the bytes of each tensor that is stored."""
    target, tied = _new_path(file), ties.among(tensors)
    if target.exists():
        if (sizes := _compared(target, tensors, tied, dtype)) is not None:
            return sizes
        if _metadata(target).get(_ORIGIN) != file.name:
            raise StartError(f"{target} exists and holds other weights. Move it away first.")
    with _atomically(target, like=file) as partial:
        _write(partial, tensors, tied, dtype, file.name)
        if (sizes := _compared(partial, tensors, tied, dtype)) is None:
            raise StartError(f"{target} did not read back as it was written. Check the disk.")
    return sizes


def _write(
    path: Path, tensors: Tensors, tied: dict[str, str], dtype: torch.dtype | None, origin: str
) -> None:
    stored, storages = {}, set()
    for name in (name for name in tensors if name not in tied):
        tensor = _cast(name, tensors[name], dtype)
        is_shared = (storage := tensor.untyped_storage().data_ptr()) in storages
        stored[name] = tensor.clone() if is_shared else tensor
        storages.add(storage)
    try:
        save_file(stored, path, {"format": "pt", _ORIGIN: origin, _TIED: json.dumps(tied)})
    except (SafetensorError, KeyError, ValueError) as error:
        raise StartError(f"Cannot write the tensors of {origin}: {error}.") from None


def _cast(name: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """Floats of 8 bits are quantised weights, and stay as integers do."""
    if dtype in (None, tensor.dtype) or not tensor.is_floating_point() or tensor.itemsize == 1:
        return tensor.contiguous()
    cast = tensor.to(dtype).contiguous()
    if cast.isinf().any() and (lost := tensor[cast.isinf() & tensor.isfinite()]).numel():
        kind = str(dtype).removeprefix("torch.")
        advice = f"Use --dtype {'bfloat16 or keep' if kind == 'float16' else 'keep'}."
        raise StartError(f"{name!r} holds {lost[0].item():g}, which overflows {kind}. {advice}")
    return cast


def _compared(
    path: Path, tensors: Tensors, tied: dict[str, str], dtype: torch.dtype | None
) -> dict[str, int] | None:
    """The bytes of each tensor in `path`, or None unless it is their conversion bit for bit."""
    sizes = {}
    try:
        left_out = {*tied, *json.loads(_metadata(path).get(_TIED, "{}"))}
        with safe_open(path, "pt") as file:
            if set(names := file.keys()) != tensors.keys() - left_out:
                return None
            for name in names:
                written, expected = file.get_tensor(name), _cast(name, tensors[name], dtype)
                bits = (each.reshape(-1).view(torch.uint8) for each in (written, expected))
                is_alike = (written.dtype, written.shape) == (expected.dtype, expected.shape)
                if not (is_alike and (not written.numel() or torch.equal(*bits))):
                    return None
                sizes[name] = written.nbytes
    except (SafetensorError, ValueError):
        return None
    return sizes


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            return dict(file.metadata() or {})
    except SafetensorError:
        return {}


@contextmanager
def _atomically(target: Path, like: Path) -> Iterator[Path]:
    """In a folder, as safetensors has temporary files of its own, which a kill would leave."""
    scratch = target.with_name(_SCRATCH)
    scratch.mkdir()
    try:
        yield (partial := scratch / target.name)
        shutil.copymode(like, partial)
        sync(partial)
        partial.replace(target)
    finally:
        shutil.rmtree(scratch)
