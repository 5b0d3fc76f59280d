"""The `to-safetensors` command: converts pickled weights and verifies the result."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from sessions.errors import StartError
from sessions.model_tools.pickles import PickledWeights, Tensors
from sessions.model_tools.progress import bars
from sessions.model_tools.ties import TiedWeights
from sessions.plumbing.files import replacing, sync

# A metadata key that marks our own output, which a later run may replace.
_ORIGIN = "converted_from"
_TIED = "tied"
_SCRATCH = ".safetensors-partial"


def convert(folder: Path, dtype: str, *, delete: bool) -> Iterator[str]:
    """Convert all pickled weights in `folder`, yielding lines to print.

    With `delete`, the originals are removed only after every new file is verified.
    """
    if not folder.is_dir():
        raise StartError(f"{folder} is not a folder. Give -m the one that holds the weights.")
    if not (found := PickledWeights.find(folder)):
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
        for pickles in found:
            # Delete the index last, so that an interrupted run can find the remaining shards.
            for file in (*pickles.files, pickles.entry):
                file.unlink(missing_ok=True)
        yield "Deleted the originals."


def _new_path(file: Path) -> Path:
    return file.with_name(file.name.removeprefix("pytorch_").replace(".bin", ".safetensors"))


def _convert_set(pickles: PickledWeights, dtype: torch.dtype | None) -> list[str]:
    present = [file for file in pickles.files if file.exists()]
    missing_shards = [file for file in pickles.files if file not in present]
    # Missing shards are fine if an earlier run converted them and was interrupted while deleting.
    if missing_shards and not all(
        _new_path(file).exists() for file in (*missing_shards, pickles.entry)
    ):
        raise StartError(f"The shard {missing_shards[0]} is missing. Download it again.")
    weight_map: dict[str, str] = {}
    ties = TiedWeights(pickles)
    size = 0
    with bars() as progress:
        for file in progress.track(present, description=f"Converting {pickles.entry.name}"):
            sizes = _convert_file(pickles.read(file), file, ties, dtype)
            weight_map |= dict.fromkeys(sizes, _new_path(file).name)
            size += sum(sizes.values())
    if pickles.is_sharded and not missing_shards:
        index = {"metadata": pickles.metadata | {"total_size": size}, "weight_map": weight_map}
        with _atomically(_new_path(pickles.entry), like=pickles.entry) as partial:
            partial.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    return [
        f"{_new_path(pickles.entry)} has passed the comparison, with {len(weight_map)} tensors."
    ]


def _convert_file(
    tensors: Tensors, file: Path, ties: TiedWeights, dtype: torch.dtype | None
) -> dict[str, int]:
    """Convert one file, and return the size in bytes of each stored tensor."""
    target = _new_path(file)
    tied = ties.find(tensors)
    if target.exists():
        if (sizes := _verify(target, tensors, tied, dtype)) is not None:
            return sizes
        if _metadata(target).get(_ORIGIN) != file.name:
            raise StartError(f"{target} exists and holds other weights. Move it away first.")
    with _atomically(target, like=file) as partial:
        _write(partial, tensors, tied, dtype, file.name)
        if (sizes := _verify(partial, tensors, tied, dtype)) is None:
            raise StartError(f"{target} did not read back as it was written. Check the disk.")
    return sizes


def _write(
    path: Path, tensors: Tensors, tied: dict[str, str], dtype: torch.dtype | None, origin: str
) -> None:
    stored = {}
    storages = set()
    for name, original in tensors.items():
        if name in tied:
            continue
        tensor = _cast(name, original, dtype)
        storage = tensor.untyped_storage().data_ptr()
        # safetensors refuses tensors that share memory.
        stored[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    try:
        save_file(stored, path, {"format": "pt", _ORIGIN: origin, _TIED: json.dumps(tied)})
    except (SafetensorError, KeyError, ValueError) as error:
        raise StartError(f"Cannot write the tensors of {origin}: {error}.") from None


def _cast(name: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """Cast floats to `dtype`. Integers and 8-bit floats, which are quantised, stay unchanged."""
    if dtype in (None, tensor.dtype) or not tensor.is_floating_point() or tensor.itemsize == 1:
        return tensor.contiguous()
    cast = tensor.to(dtype).contiguous()
    if cast.isinf().any() and (lost := tensor[cast.isinf() & tensor.isfinite()]).numel():
        kind = str(dtype).removeprefix("torch.")
        advice = f"Use --dtype {'bfloat16 or keep' if kind == 'float16' else 'keep'}."
        raise StartError(f"{name!r} holds {lost[0].item():g}, which overflows {kind}. {advice}")
    return cast


def _verify(
    path: Path, tensors: Tensors, tied: dict[str, str], dtype: torch.dtype | None
) -> dict[str, int] | None:
    """If `path` matches `tensors` bit for bit, return each tensor's size in bytes, else None."""
    sizes = {}
    try:
        left_out = {*tied, *json.loads(_metadata(path).get(_TIED, "{}"))}
        with safe_open(path, "pt") as file:
            if set(names := file.keys()) != tensors.keys() - left_out:
                return None
            for name in names:
                written = file.get_tensor(name)
                if not _same_bits(written, _cast(name, tensors[name], dtype)):
                    return None
                sizes[name] = written.nbytes
    except (SafetensorError, ValueError):
        return None
    return sizes


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if not a.numel():
        return True
    return torch.equal(a.reshape(-1).view(torch.uint8), b.reshape(-1).view(torch.uint8))


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            return dict(file.metadata() or {})
    except SafetensorError:
        return {}


@contextmanager
def _atomically(target: Path, like: Path) -> Iterator[Path]:
    """Yield a temporary path, then rename it to `target` with the permissions of `like`.

    The path is in a scratch folder, because a killed safetensors leaves temporary files of its own.
    """
    scratch = target.with_name(_SCRATCH)
    scratch.mkdir()
    try:
        with replacing(target, folder=scratch) as partial:
            yield partial
            shutil.copymode(like, partial)
    finally:
        shutil.rmtree(scratch)
