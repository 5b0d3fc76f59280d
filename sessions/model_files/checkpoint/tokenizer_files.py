"""Loads a checkpoint's tokenizer, special tokens and chat template as transformers would."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from sessions.model_files.checkpoint.files import (
    InvalidFile,
    Json,
    UnsupportedFeature,
    read_json,
    read_text,
)
from sessions.model_files.recommended import numbers_among

# The transformers classes that add no rules of their own, and their default special tokens.
PLAIN_CLASSES: dict[str, Json] = {
    "PreTrainedTokenizer": {},
    "TokenizersBackend": {},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"),
}
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_WORDS = LLAMA3_WORDS.replace(r"\p{N}{1,3}", r"\p{N}")  # Each digit is a word.
METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerFiles:
    """The parsed tokenizer files of a checkpoint.

    `spec` is tokenizer.json, `settings` is tokenizer_config.json, and `ends` holds the ids of the
    tokens that end a reply.
    """

    def __init__(self, folder: Path, config: Json, files: Path | None = None) -> None:
        """`files` is another folder to read from, if the tokenizer had to be converted first."""
        files = files or folder
        if not (files / "tokenizer.json").exists():
            raise UnsupportedFeature("it has no tokenizer.json")
        self.spec = read_json(files / "tokenizer.json")
        self.settings = _settings(files, config, self.spec)
        if self.settings["tokenizer_class"] == "LlamaTokenizer":
            self.spec = _as_llama_tokenizer(self.spec, self.settings)
        self.tokenizer = _tokenizer(self.spec, self.settings)
        self.chat_template = _chat_template(files, self.settings, "default")
        self.tool_template = _chat_template(files, self.settings, "tool_use")
        generation = read_json(folder / "generation_config.json", optional=True)
        self.recommended = numbers_among(generation)
        self.suppressed: list[int] = generation.get("suppress_tokens") or []
        stated = generation.get("eos_token_id", config.get("eos_token_id"))
        ends = [self.special("eos_token"), *(stated if isinstance(stated, list) else [stated])]
        self.ends = list(dict.fromkeys(end for end in ends if type(end) is int and end >= 0))

    def special(self, role: str) -> int | None:
        """The id of the special token for a role such as `eos_token`."""
        token = self.settings.get(role)
        return self.tokenizer.token_to_id(_text(token)) if token else None

    def leading_tokens(self) -> list[int]:
        """The tokens that the post-processor prepends. transformers ignores add_bos_token."""
        sample = self.tokenizer.encode("a")
        return list(sample.ids[: [*sample.sequence_ids, 0].index(0)])


def pipeline_steps(stage: Any, members: str) -> list[Json]:
    """Flatten a normalizer, pre-tokenizer or decoder from tokenizer.json into a list of steps."""
    if stage and stage["type"] == "Sequence":
        nested = stage.get(members) or []
        return [step for member in nested for step in pipeline_steps(member, members)]
    return [stage] if stage else []


def _settings(folder: Path, config: Json, spec: Json) -> Json:
    """tokenizer_config.json, merged with the legacy files and the tokenizer class's defaults."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" not in settings:
        settings |= read_json(folder / "special_tokens_map.json", optional=True)
        added = read_json(folder / "added_tokens.json", optional=True)
        settings["added_tokens_decoder"] = {i: {"content": text} for text, i in added.items()}
    by_model = "GPT2Tokenizer" if config.get("model_type") == "gpt2" else "TokenizersBackend"
    name = settings.get("tokenizer_class") or config.get("tokenizer_class") or by_model
    name = name.removesuffix("Fast")
    misnamed = name == "LlamaTokenizer" and not spec["model"].get("byte_fallback")
    if misnamed or (config.get("model_type") == "mistral" and name in PLAIN_CLASSES):
        name = "TokenizersBackend"  # Like AutoTokenizer, use tokenizer.json unchanged.
    return PLAIN_CLASSES.get(name, {}) | settings | {"tokenizer_class": name}


def _as_llama_tokenizer(spec: Json, settings: Json) -> Json:
    """Mimic transformers' LlamaTokenizer, which takes only the vocabulary from tokenizer.json."""
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    else:
        scheme = "always" if settings.get("legacy") else "first"
    return spec | {"normalizer": None, "pre_tokenizer": METASPACE | {"prepend_scheme": scheme}}


def _tokenizer(spec: Json, settings: Json) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(json.dumps(spec | {"padding": None, "truncation": None}))
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The library raises a bare Exception, or a Rust panic.
        raise InvalidFile(f"tokenizer.json is not a tokenizer ({error})") from error
    declared = settings["added_tokens_decoder"] or {}
    for token_id in declared:
        if not str(token_id).isdecimal():
            raise InvalidFile(f"an added token has the id {token_id!r}")
    added = []
    for token_id in sorted(declared, key=int):
        token = declared[token_id]
        # An entry with only its text is from added_tokens.json, which tokenizer.json overrides.
        if len(token) > 1 or tokenizer.token_to_id(token["content"]) is None:
            flags = {flag: token[flag] for flag in _TOKEN_FLAGS if token.get(flag) is not None}
            added.append(AddedToken(token["content"], **flags))
    tokenizer.add_tokens(added)

    named = [
        value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    ]
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named += extra.values() if isinstance(extra, dict) else extra
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([text for text in map(_text, named) if text and text not in known])
    return tokenizer


def _text(token: Any) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str):
        raise InvalidFile(f"the special token {token!r} has no text")
    return text


def _chat_template(folder: Path, settings: Json, name: str) -> str | None:
    """The chat template of this name. A file goes before tokenizer_config.json."""
    file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
    if (folder / file).exists():
        return read_text(folder / file) or None
    stated = settings.get("chat_template")
    if isinstance(stated, list):
        stated = {entry["name"]: entry["template"] for entry in stated}
    named = stated if isinstance(stated, dict) else {"default": stated}
    return named.get(name) or None
