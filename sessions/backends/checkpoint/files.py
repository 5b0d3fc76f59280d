"""Reading a source folder's configuration, and the two ways in which a source can fail."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from sessions.backends.checkpoint.schemas import SCHEMAS, find_mismatch
from sessions.errors import StartError

Json = dict[str, Any]
NumberFormat = Literal["q8_0", "f16"]


class UnsupportedModel(StartError):
    """The source may be sound, but this back end cannot vouch for the result."""


class UnsupportedFeature(Exception):
    """The reason for `UnsupportedModel`, as a clause."""


class InvalidFile(Exception):
    """What is wrong with a source's files, as a clause."""


@contextmanager
def explain_errors(folder: Path, action: str = "load {}", alternative: str = "") -> Iterator[None]:
    """Turn `UnsupportedFeature` and `InvalidFile` into a one-line error about `folder`.

    `alternative` is advice to add for an unsupported model. Any other exception is a bug, and
    passes through with its traceback.
    """
    try:
        yield
    except UnsupportedFeature as reason:
        line = f"Cannot {action.format(folder)}: {reason}. {alternative}".strip()
        raise UnsupportedModel(" ".join(line.splitlines())) from None
    except InvalidFile as reason:
        line = f"Cannot read {folder}: {reason}. Repair its files or download them again."
        raise StartError(" ".join(line.splitlines())) from None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidFile(f"{path.name} cannot be opened ({error.strerror})") from error
    except UnicodeDecodeError as error:
        raise InvalidFile(f"{path.name} is not UTF-8 text") from error


def read_json(path: Path, *, optional: bool = False) -> Json:
    """Read one of the files in `SCHEMAS` and check it. A missing `optional` file reads as {}."""
    if optional and not path.exists() and not path.is_symlink():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InvalidFile(f"{path.name} is not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise InvalidFile(f"{path.name} is not a JSON object")
    if mismatch := find_mismatch(content, SCHEMAS[path.name]):
        raise InvalidFile(f"in {path.name}, {mismatch}")
    return content


def sync(path: Path) -> None:
    """Wait until a file, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def stated_rope(config: Json) -> Json:
    """The old and the new spelling as one, with transformers' order of precedence."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = {"rope_theta": config["rope_theta"]} if config.get("rope_theta") else {}
    return {"rope_type": stated.get("type", "default"), **theta, **stated}


def quantisation(folder: Path, config: Json) -> str | None:
    """The method by which the checkpoint is already quantised, such as `exl2` or `gptq`."""
    if method := (config.get("quantization_config") or {}).get("quant_method"):
        return str(method).lower()
    # Early ones do not say so in config.json.
    if (folder / "quantize_config.json").exists():
        return "gptq"
    return "exl2" if any(folder.glob("output*.safetensors")) else None


def count(config: Json, key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 0 < value < 2**31:
        raise InvalidFile(f"{key} is {value!r}, not a positive whole number")
    return value


def positive(config: Json, key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int | float) or not 0 < value < 1e38:
        raise InvalidFile(f"{key} is {value!r}, not a positive number")
    return float(value)
