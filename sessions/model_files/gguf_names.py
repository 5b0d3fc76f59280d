"""What the names of GGUF files say: which belong to one model, and its quantisation.

The choice by quantisation follows the rules of llama-server's `-hf`.
"""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

DEFAULT_QUANTISATIONS = ("Q4_K_M", "Q8_0")

_SPLIT_PART = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=\.gguf$)")
# Files that accompany a model: vision projectors, importance matrices and draft models.
_COMPANIONS = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def stem(name: str) -> str:
    """A file's name without its folder, part number and suffix."""
    return PurePosixPath(_SPLIT_PART.sub("", name)).stem


def split_parts(name: str) -> list[str]:
    """All file names of the GGUF model that `name` belongs to, which may be split into parts."""
    split = _SPLIT_PART.search(name)
    if not split:
        return [name]
    numbers = range(1, max(int(split["count"]), 1) + 1)
    return [_SPLIT_PART.sub(f"-{number:05}-of-{split['count']}", name) for number in numbers]


def models(files: Collection[str], companions: Collection[str] = _COMPANIONS) -> list[str]:
    """The first file of each GGUF model among `files`. `companions` are words that rule one out."""
    first_parts = {split_parts(file)[0] for file in files if is_gguf(file)}
    return sorted(
        file for file in first_parts if not any(word in stem(file) for word in companions)
    )


def with_quantisation(files: Collection[str], tag: str) -> str | None:
    """The first model with `tag` as a whole word in its path, so `F16` does not match `BF16`."""
    word = re.compile(rf"(?:^|[-./]){re.escape(tag)}[.-]", re.IGNORECASE)
    return next(filter(word.search, models(files)), None)


def default_model(files: Collection[str]) -> str | None:
    """The model of the first default quantisation that exists, or else the first model."""
    for tag in DEFAULT_QUANTISATIONS:
        if model := with_quantisation(files, tag):
            return model
    return next(iter(models(files)), None)
