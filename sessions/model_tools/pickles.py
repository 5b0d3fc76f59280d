"""Reading PyTorch's pickled weights without running their code."""

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from sessions.backends.checkpoint.files import explain_errors, read_json
from sessions.backends.torch_support import one_line
from sessions.errors import StartError

Tensors = dict[str, torch.Tensor]

ADAPTER = "adapter_model.bin"


class Pickles:
    """One set of weights: a file, or the shards of an index."""

    def __init__(self, entry: Path) -> None:
        self.entry, self.is_sharded = entry, entry.suffix == ".json"
        self.metadata: dict[str, Any] = {}
        self._places: dict[str, str] = {}
        if self.is_sharded:
            with explain_errors(entry.parent):
                index = read_json(entry)
                self._places, self.metadata = (
                    dict(index["weight_map"]),
                    dict(index.get("metadata") or {}),
                )
                # These files may be deleted, so they must be the folder's own.
                if not self._places or not all(
                    re.fullmatch(r"[^/]+\.bin", n) for n in self._places.values()
                ):
                    raise StartError(f"{entry} should name .bin files that lie beside it.")
        self.files = [entry.with_name(name) for name in sorted({*self._places.values()})] or [entry]

    @classmethod
    def find(cls, folder: Path) -> list["Pickles"]:
        names = ("pytorch_model.bin.index.json", "pytorch_model.bin", ADAPTER)
        found = [folder / name for name in names if (folder / name).exists()]
        if [entry.name for entry in found[:2]] == list(names[:2]):
            raise StartError(f"{folder} has both {names[0]} and {names[1]}. Move one away.")
        return [cls(entry) for entry in found]

    def read(self, file: Path) -> Tensors:
        tensors = _load(file)
        listed = (name for name, place in self._places.items() if place == file.name)
        if missing := next((name for name in listed if name not in tensors), None):
            raise StartError(f"{file} lacks {missing!r}, which its index lists. Download it again.")
        return tensors

    def elsewhere(self, name: str) -> torch.Tensor | None:
        """A tensor of any shard."""
        file = self.entry.with_name(self._places[name]) if name in self._places else None
        return _load(file).get(name) if file and file.exists() else None


def _load(file: Path) -> Tensors:
    """Mapped where the format allows, so that it takes no memory of its own."""
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # Its failures share no base class.
        code = isinstance(error, pickle.UnpicklingError) and re.search(
            r"GLOBAL ([\w.]+)", str(error)
        )
        if code:
            raise StartError(f"{file} would run code ({code[1]}), so it is not loaded.") from None
        is_pickle = isinstance(error, pickle.UnpicklingError)
        cause = "it is not a file of tensors" if is_pickle else one_line(error)
        raise StartError(f"Cannot read {file}: {cause}. Download it again.") from None
    if isinstance(content, dict) and isinstance(content.get("state_dict"), dict):
        content = content["state_dict"]
    if not isinstance(content, dict) or not content:
        raise StartError(f"{file} holds no named tensors.")
    for name, tensor in content.items():
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        if not (isinstance(name, str) and is_dense) or tensor.is_quantized or tensor.is_meta:
            raise StartError(f"{name!r} in {file} is not a plain tensor, which safetensors needs.")
    return {name: tensor.detach() for name, tensor in content.items()}
