"""Reads the modules of a sentence-transformers checkpoint, and declines those that we cannot run.

The supported chain is a Transformer, a Pooling, and then any Dense and Normalize modules.
"""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from sessions.backends.embedding.base import not_an_embedding_model
from sessions.model_files.checkpoint.files import (
    InvalidFile,
    Json,
    UnsupportedFeature,
    count,
    explain_errors,
    read_json,
    read_text,
)

MODULES_FILE = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"

# Each pooling mode with its flag in older checkpoints, in the order that their vectors are joined.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
# Any other option of the Transformer module may change the vectors, so it is declined if it is set.
_TRANSFORMER_DEFAULTS: Json = {
    "transformer_task": "feature-extraction",
    "modality_config": _PLAIN_TEXT,
    "module_output_name": "token_embeddings",
}
_TRANSFORMER_OPTIONS = ("max_seq_length", "do_lower_case", "unpad_inputs")


@dataclass(frozen=True)
class Dense:
    """A linear layer and an activation, on the pooled vector."""

    folder: Path
    activation: str
    """The name of a class in torch.nn."""
    has_bias: bool
    has_residual: bool


@dataclass(frozen=True)
class Normalize:
    """Scales the vector to length 1."""


@dataclass(frozen=True)
class Pipeline:
    """All that a checkpoint does to a text, besides running its tokenizer and its transformer."""

    folder: Path
    prompt: str
    """The default prompt, which goes before every text."""
    lower_case: bool
    max_tokens: int
    """0 if it is left to the tokenizer's configuration."""
    pooling: list[str]
    head: list[Dense | Normalize]
    truncate_to: int | None


def has_pooling(folder: Path) -> bool:
    """Whether the checkpoint makes one dense vector of a text, unlike a reranker."""
    return _model_type(folder) == "SentenceTransformer" and any(
        kind.endswith("Pooling") for kind, _ in _modules(folder)
    )


def read_pipeline(folder: Path) -> Pipeline:
    with explain_errors(folder, "use {} for embeddings"):
        _check_purpose(folder)
        modules = _modules(folder)
        kinds = [kind for kind, _ in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
            raise UnsupportedFeature(
                f"its modules are {', '.join(kinds)}, and only a Transformer and a Pooling, "
                "followed by any Dense and Normalize modules, are supported"
            )
        transformer = _transformer_options(modules[0][1])
        pooling = _read_object(modules[1][1] / "config.json")
        config = _read_object(folder / MODEL_CONFIG, optional=True)
        prompt = _default_prompt(config)
        if prompt and not pooling.get("include_prompt", True):
            raise UnsupportedFeature("its pooling leaves out the tokens of its default prompt")
        return Pipeline(
            folder=modules[0][1],
            prompt=prompt,
            lower_case=bool(transformer.get("do_lower_case")),
            max_tokens=_optional_count(transformer, "max_seq_length") or 0,
            pooling=_pooling_modes(pooling),
            head=[_head_module(kind, path) for kind, path in modules[2:]],
            truncate_to=_optional_count(config, "truncate_dim"),
        )


def _check_purpose(folder: Path) -> None:
    has_modules = (folder / MODULES_FILE).is_file()
    model_type = _model_type(folder)
    classes = " ".join(read_json(folder / "config.json").get("architectures") or [])
    if model_type == "CrossEncoder" or (not has_modules and "SequenceClassification" in classes):
        raise not_an_embedding_model(folder, "it is a reranker or a classifier")
    if not has_modules and "CausalLM" in classes:
        raise not_an_embedding_model(folder, "it generates text")
    if not has_modules:
        raise not_an_embedding_model(folder, f"it has no {MODULES_FILE} to state its pooling")
    if model_type != "SentenceTransformer":
        raise UnsupportedFeature(f"it is a {model_type}, which gives no single dense vector")


def _model_type(folder: Path) -> str:
    config = _read_object(folder / MODEL_CONFIG, optional=True)
    return str(config.get("model_type") or "SentenceTransformer")


def _modules(folder: Path) -> list[tuple[str, Path]]:
    """Each module's class and folder. A class from another package keeps its full name."""
    entries = _read(folder / MODULES_FILE)
    if not isinstance(entries, list):
        raise InvalidFile(f"{MODULES_FILE} is not a list")
    modules = []
    for entry in entries:
        match entry:
            case {"type": str(kind), "path": str(path)}:
                if path.startswith("/") or ".." in PurePosixPath(path).parts:
                    raise InvalidFile(f"{MODULES_FILE} names {path!r}, outside its folder")
                if kind.startswith("sentence_transformers."):
                    kind = kind.rpartition(".")[2]
                modules.append((kind, folder / path))
            case _:
                raise InvalidFile(f"a module in {MODULES_FILE} lacks its type or its path")
    return modules


def _transformer_options(folder: Path) -> Json:
    # Early checkpoints name the file after the architecture, as in sentence_roberta_config.json.
    files = [*folder.glob("sentence_bert_config.json"), *folder.glob("sentence_*_config.json")]
    options = _read_object(files[0]) if files else {}
    for name, value in options.items():
        if value and name not in _TRANSFORMER_OPTIONS and value != _TRANSFORMER_DEFAULTS.get(name):
            raise UnsupportedFeature(f"{files[0].name} sets {name}, which is not supported")
    return options


def _default_prompt(config: Json) -> str:
    name, prompts = config.get("default_prompt_name"), config.get("prompts")
    if name is None:
        return ""
    prompt = prompts.get(str(name)) if isinstance(prompts, dict) else None
    if not isinstance(prompt, str):
        raise InvalidFile(f"{MODEL_CONFIG} lacks its default prompt, {name!r}")
    return prompt


def _pooling_modes(config: Json) -> list[str]:
    flagged = [mode for mode, flag in _POOLING_FLAGS.items() if config.get(flag)]
    stated = config.get("pooling_mode") or flagged or "mean"
    modes = [str(mode) for mode in stated] if isinstance(stated, list) else [str(stated)]
    if unknown := [mode for mode in modes if mode not in _POOLING_FLAGS]:
        raise UnsupportedFeature(f"its pooling mode {unknown[0]!r} is not supported")
    return modes


def _head_module(kind: str, folder: Path) -> Dense | Normalize:
    config = _read_object(folder / "config.json", optional=kind == "Normalize")
    for end in ("module_input_name", "module_output_name"):
        if config.get(end) not in (None, "sentence_embedding"):
            raise UnsupportedFeature(f"its {kind} module works on {config[end]}")
    if kind == "Normalize":
        return Normalize()
    activation = str(config.get("activation_function", "torch.nn.Tanh"))
    if not activation.startswith("torch.nn."):
        raise UnsupportedFeature(f"its Dense module has the activation {activation}")
    return Dense(
        folder,
        activation.rpartition(".")[2],
        has_bias=bool(config.get("bias", True)),
        has_residual=bool(config.get("use_residual")),
    )


def _optional_count(config: Json, key: str) -> int | None:
    return None if config.get(key) is None else count(config, key)


def _read_object(path: Path, *, optional: bool = False) -> Json:
    content = {} if optional and not path.exists() else _read(path)
    if not isinstance(content, dict):
        raise InvalidFile(f"{path.name} is not a JSON object")
    return content


def _read(path: Path) -> Any:
    # Several modules have a config.json, so errors name the folder too.
    try:
        return json.loads(read_text(path))
    except InvalidFile as error:
        raise InvalidFile(f"in {path.parent.name}, {error}") from error
    except (ValueError, RecursionError) as error:
        raise InvalidFile(f"in {path.parent.name}, {path.name} is not valid JSON") from error
