"""What the names of GGUF files say: which belong to one model, and its quantisation.

The choice by quantisation follows the rules of llama-server's `-hf`.
"""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

DEFAULT_QUANTISATIONS = ("Q4_K_M", "Q8_0")

MTP_HEAD = "mtp-"
PROJECTOR = "mmproj"
USED_COMPANIONS = (MTP_HEAD, PROJECTOR)

_SPLIT_PART = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=\.gguf$)")
# Vision projectors and draft models accompany a model. They have these in a name, or as a folder.
_COMPANIONS = (PROJECTOR, MTP_HEAD, "dflash-", "eagle3-", "dspark-")
_QUANTISATION = re.compile(
    r"(?<![a-z])(?:[it]?q\d(?:_[a-z\d]{1,2}(?![a-z\d]))*|b?f(?:16|32)|mxfp4)", re.I
)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def stem(name: str) -> str:
    """A file's name without its folder, part number and suffix."""
    return PurePosixPath(_SPLIT_PART.sub("", name)).stem


def quantisation(name: str) -> str | None:
    """Such as Q4_K_M, if the name says so."""
    return next((found.upper() for found in reversed(_QUANTISATION.findall(stem(name)))), None)


def split_parts(name: str) -> list[str]:
    """All file names of the GGUF model that `name` belongs to, which may be split into parts."""
    split = _SPLIT_PART.search(name)
    if not split:
        return [name]
    numbers = range(1, max(int(split["count"]), 1) + 1)
    return [_SPLIT_PART.sub(f"-{number:05}-of-{split['count']}", name) for number in numbers]


def models(files: Collection[str]) -> list[str]:
    """The first file of each GGUF model among `files`."""
    first_parts = {split_parts(file)[0] for file in files if is_gguf(file)}
    found = [file for file in first_parts if not _is_companion(file)]
    # An importance matrix has this word in its name, but so may a model that was made with one.
    certain = [file for file in found if "imatrix" not in stem(file)]
    quantised = [file for file in found if file not in certain and _QUANTISATION.search(stem(file))]
    return sorted(certain) + sorted(quantised) or sorted(found)


def companion(model: str, files: Collection[str], kind: str) -> str | None:
    """The first file of the model's companion of this kind, such as `MTP_HEAD`.

    Among the files of several different models, it must be named after its own.
    """
    found = sorted({split_parts(f)[0] for f in files if is_gguf(f) and _is_companion(f, [kind])})
    named = [file for file in found if _family(file) == _family(model)]
    if named or len(set(map(_family, models(files)))) > 1:
        found = named
    preferred = (quantisation(model), "Q8_0", "F16", "BF16")
    matches = (file for tag in preferred for file in found if quantisation(file) == tag)
    return next(matches, found[0] if found else None)


def _family(file: str) -> str:
    """The name without what differs among the files that were made from one checkpoint."""
    words = re.split(r"[-._ ]", _QUANTISATION.sub("", stem(file)).lower())
    return "".join(word for word in words if word not in ("ud", "i1", "mtp", "mmproj"))


def _is_companion(file: str, kinds: Collection[str] = _COMPANIONS) -> bool:
    folders = [folder.lower() for folder in PurePosixPath(file).parent.parts]
    return any(word in stem(file) or word.rstrip("-") in folders for word in kinds)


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
