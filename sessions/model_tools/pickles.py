"""Reads pickled PyTorch weights without running any code in them."""

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from sessions.backends.torch_support import one_line
from sessions.errors import StartError
from sessions.model_files.checkpoint.files import explain_errors, read_json

Tensors = dict[str, torch.Tensor]

ADAPTER_FILE = "adapter_model.bin"


class PickledWeights:
    """One set of pickled weights. `entry` is the single .bin file, or the index of its shards."""

    def __init__(self, entry: Path) -> None:
        self.entry = entry
        self.is_sharded = entry.suffix == ".json"
        self.metadata: dict[str, Any] = {}
        self._weight_map: dict[str, str] = {}
        if self.is_sharded:
            with explain_errors(entry.parent):
                index = read_json(entry)
            self._weight_map = index["weight_map"]
            self.metadata = index.get("metadata") or {}
            # `--delete` removes these files, so they must be inside the folder.
            shards = self._weight_map.values()
            if not shards or not all(re.fullmatch(r"[^/]+\.bin", shard) for shard in shards):
                raise StartError(f"{entry} should name .bin files that lie beside it.")
        shard_names = sorted(set(self._weight_map.values()))
        self.files = [entry.with_name(name) for name in shard_names] or [entry]

    @classmethod
    def find(cls, folder: Path) -> list["PickledWeights"]:
        names = ("pytorch_model.bin.index.json", "pytorch_model.bin", ADAPTER_FILE)
        found = [folder / name for name in names if (folder / name).exists()]
        if [entry.name for entry in found[:2]] == list(names[:2]):
            raise StartError(f"{folder} has both {names[0]} and {names[1]}. Move one away.")
        return [cls(entry) for entry in found]

    def read(self, file: Path) -> Tensors:
        tensors = _load(file)
        listed = (name for name, shard in self._weight_map.items() if shard == file.name)
        if missing := next((name for name in listed if name not in tensors), None):
            raise StartError(f"{file} lacks {missing!r}, which its index lists. Download it again.")
        return tensors

    def find_tensor(self, name: str) -> torch.Tensor | None:
        """Load a tensor from whichever shard holds it."""
        file = self.entry.with_name(self._weight_map[name]) if name in self._weight_map else None
        return _load(file).get(name) if file and file.exists() else None


def _load(file: Path) -> Tensors:
    """Load a file's tensors, memory-mapped if its format allows."""
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        if code := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise StartError(f"{file} would run code ({code[1]}), so it is not loaded.") from None
        raise StartError(
            f"Cannot read {file}: it is not a file of tensors. Download it again."
        ) from None
    except Exception as error:  # torch.load's other errors share no base class.
        raise StartError(f"Cannot read {file}: {one_line(error)}. Download it again.") from None
    if isinstance(content, dict) and isinstance(content.get("state_dict"), dict):
        content = content["state_dict"]
    if not isinstance(content, dict) or not content:
        raise StartError(f"{file} holds no named tensors.")
    for name, tensor in content.items():
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        if not (isinstance(name, str) and is_dense) or tensor.is_quantized or tensor.is_meta:
            raise StartError(f"{name!r} in {file} is not a plain tensor, which safetensors needs.")
    return {name: tensor.detach() for name, tensor in content.items()}
