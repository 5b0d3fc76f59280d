"""Reads a checkpoint's JSON files, and reports unsupported or invalid checkpoints."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from sessions.errors import StartError
from sessions.model_files.checkpoint.schemas import SCHEMAS, find_mismatch

Json = dict[str, Any]
NumberFormat = Literal["q8_0", "f16"]


class UnsupportedModel(StartError):
    """The model or adapter may be valid, but this back end cannot run it correctly."""


class UnsupportedFeature(Exception):
    """Names an unsupported feature, as a clause that `explain_errors` puts into a sentence."""


class InvalidFile(Exception):
    """Names a defect in a file, as a clause that `explain_errors` puts into a sentence."""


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


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that a runtime would load from a checkpoint or adapter folder."""
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    files = sorted(file for file in folder.glob("*.safetensors") if file.is_file())
    # An EXL2 checkpoint often keeps the index of the model that it was made from.
    if exl2_files := [file for file in files if file.name.startswith("output")]:
        return exl2_files
    index = read_json(folder / "model.safetensors.index.json", optional=True)
    shards = set(index.get("weight_map", {}).values())
    return [file for file in files if file.name in shards] or files


def stated_rope(config: Json) -> Json:
    """The RoPE parameters from the old or the new config fields, with transformers' precedence."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = {"rope_theta": config["rope_theta"]} if config.get("rope_theta") else {}
    return {"rope_type": stated.get("type", "default"), **theta, **stated}


def quantisation(folder: Path, config: Json) -> str | None:
    """The method by which the checkpoint is already quantised, such as `exl2` or `gptq`."""
    if method := (config.get("quantization_config") or {}).get("quant_method"):
        return str(method).lower()
    # Early quantised checkpoints do not say so in config.json.
    if (folder / "quantize_config.json").exists():
        return "gptq"
    return "exl2" if any(folder.glob("output*.safetensors")) else None


def count(config: Json, key: str, default: int | None = None) -> int:
    """Read a positive integer from a configuration."""
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 0 < value < 2**31:
        raise InvalidFile(f"{key} is {value!r}, not a positive whole number")
    return value


def positive(config: Json, key: str, default: float | None = None) -> float:
    """Read a positive number from a configuration."""
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int | float) or not 0 < value < 1e38:
        raise InvalidFile(f"{key} is {value!r}, not a positive number")
    return float(value)
