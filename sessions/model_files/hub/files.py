"""Chooses which of a repository's files make up the model."""

import re
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from sessions.errors import StartError
from sessions.model_files import gguf_names
from sessions.model_files.checkpoint.files import InvalidFile, read_json
from sessions.model_files.hub.name import HubName

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")
TOKENIZER_FILES = (
    "*token*.json",
    "*token*.model",
    "*.tiktoken",
    "chat_template.*",
    "merges.txt",
    "sentencepiece*.model",
    "spiece.model",
    "tekken.json",
    "vocab.*",
)
_SMALL_FILES = ("*config.json", "*.py", *TOKENIZER_FILES)
# Weight files in order of preference: the first pattern that matches is used. The wildcard patterns
# are for EXL2 and GPTQ repositories.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "output*.safetensors",
    "*model*.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*.safetensors",
)


def model_files(name: HubName, files: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """The files of the model: the parts of a GGUF model in order, or those of a checkpoint.

    `fetch` returns the local path of a file, and is used to read the index of the shards.
    """
    if not name.gguf and is_checkpoint(files):
        return _checkpoint_files(name.location, files, fetch)
    model = _gguf_model(name, files)
    if not model:
        raise StartError(_why_no_model(name, files))
    parts = gguf_names.split_parts(model)
    if missing := [part for part in parts if part not in files]:
        raise StartError(f"{name.location} has no file {missing[0]}. {_gguf_advice(name, files)}")
    return parts


def companions(model: str, files: Collection[str]) -> list[str]:
    """The further files that a GGUF model uses if they are there."""
    kinds = gguf_names.USED_COMPANIONS if gguf_names.is_gguf(model) else ()
    found = filter(None, (gguf_names.companion(model, files, kind) for kind in kinds))
    return [part for file in found for part in gguf_names.split_parts(file) if part in files]


def model_path(snapshot: Path, files: Sequence[str]) -> Path:
    """The path to load, given the result of `model_files`."""
    return snapshot / files[0] if gguf_names.is_gguf(files[0]) else snapshot


def is_checkpoint(files: Collection[str]) -> bool:
    return "config.json" in files and bool(_weight_files(files))


def without_weights(files: Collection[str]) -> list[str]:
    return [file for file in files if not file.lower().endswith(_WEIGHT_SUFFIXES)]


def matching(files: Collection[str], patterns: Collection[str]) -> list[str]:
    """The files in the top folder that match any of the patterns."""
    top = [file for file in files if "/" not in file]
    return [file for file in top if any(fnmatchcase(file, pattern) for pattern in patterns)]


def _gguf_model(name: HubName, files: Collection[str]) -> str | None:
    if not name.gguf or name.gguf == "latest":  # Ollama's name for the default.
        return gguf_names.default_model(files)
    if not gguf_names.is_gguf(name.gguf):
        return gguf_names.with_quantisation(files, name.gguf)
    return name.gguf


def _weight_files(files: Collection[str]) -> list[str]:
    return next(filter(None, (matching(files, [pattern]) for pattern in _WEIGHTS)), [])


def _checkpoint_files(repo: str, files: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """The files to download: configuration, tokenizer, and the weights in one format only."""
    weights = _weight_files(files)
    if weights[0].endswith(".index.json"):
        shards = _shards(repo, fetch(weights[0]))
        # An EXL2 repository often keeps the index of the model that it was made from.
        is_stale = not set(shards) <= set(files)
        exl2_files = matching(files, ["output*.safetensors"])
        weights += exl2_files if is_stale and exl2_files else shards
    templates = [f for f in files if PurePosixPath(f).match("additional_chat_templates/*.jinja")]
    needed = [*matching(files, _SMALL_FILES), *templates, *_module_files(files), *weights]
    if missing := [name for name in needed if name not in files]:
        raise StartError(f"{repo} lacks {missing[0]}, which its index names. Choose another model.")
    return needed


def _module_files(files: Collection[str]) -> list[str]:
    """What a sentence-transformers checkpoint adds, with each module in a folder like 2_Dense."""
    if "modules.json" not in files:
        return []
    needed = ["modules.json", *matching(files, ["config_sentence_transformers.json"])]
    for config in files:
        if re.fullmatch(r"\d+_\w+/config\.json", config):
            folder = PurePosixPath(config).parent
            formats = (f"{folder}/model.safetensors", f"{folder}/pytorch_model.bin")
            needed += [config, *[weights for weights in formats if weights in files][:1]]
    return needed


def _shards(repo: str, index: Path) -> list[str]:
    try:
        return sorted(set(read_json(index)["weight_map"].values()))
    except InvalidFile as error:
        raise StartError(f"The {index.name} of {repo} is damaged. Choose another model.") from error


def _why_no_model(name: HubName, files: Collection[str]) -> str:
    if name.gguf:
        return f"{name.location} has no GGUF model for {name.gguf}. {_gguf_advice(name, files)}"
    if "adapter_config.json" in files:
        return (
            f"{name.location} is an adapter. "
            "Download it for --lora, and give --model its base model."
        )
    return (
        f"{name.location} has no config.json with weights, and no GGUF model. "
        f"If the weights are on another branch, name it: -m {name.repo}@BRANCH"
    )


def _gguf_advice(name: HubName, files: Collection[str]) -> str:
    if models := gguf_names.models(files):
        return f"Choose one of: {', '.join(models)}."
    return f"It has no GGUF files; try -m {name.repo}, or -m {name.repo}@BRANCH for a branch."
