"""Recognises the tokenizers that llama.cpp supports by their structure in tokenizer.json."""

from sessions.backends.convert.writer import Metadata
from sessions.backends.llama_cpp.library import SPACE_PREFIX_KEY
from sessions.backends.llama_cpp.tokenizer import NFC_KEY, PREPEND_SCHEME_KEY
from sessions.model_files.checkpoint.files import Json, UnsupportedFeature
from sessions.model_files.checkpoint.tokenizer_files import (
    LLAMA3_WORDS,
    METASPACE,
    QWEN2_WORDS,
    pipeline_steps,
)

_WORDS = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_DIGITS = {"type": "Digits", "individual_digits": True}


def _split_by(words: str) -> list[Json]:
    split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
    return [split, _WORDS | {"use_regex": False}]


# We follow tokenizer.json, even where transformers' GPT2Tokenizer would substitute plain gpt-2.
# Each row: llama.cpp's name, the pre-tokenizer steps, and the value of `ignore_merges`.
_BYTE_LEVEL: list[tuple[str, list[Json], bool]] = [
    ("gpt-2", [_WORDS], False),
    ("smollm", [_DIGITS, _WORDS], False),
    ("llama-bpe", _split_by(LLAMA3_WORDS), True),
    ("smaug-bpe", _split_by(LLAMA3_WORDS), False),  # Llama 3's, as older libraries saved it.
    ("qwen2", _split_by(QWEN2_WORDS), False),
]

_PREPEND: Json = {"type": "Prepend", "prepend": "▁"}
_REPLACE: Json = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_STEP_DEFAULTS = {"use_regex": True, "split": True}


def recognise(spec: Json) -> Metadata:
    """The GGUF keys that make llama.cpp split text as `spec` does."""
    model = spec["model"]
    if model.get("type", "BPE") != "BPE" or not model.get("merges"):
        raise UnsupportedFeature(f"its tokenizer is {model.get('type')}, not BPE with merges")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise UnsupportedFeature(f"its tokenizer uses {option}")
    normalizers = pipeline_steps(spec.get("normalizer"), "normalizers")
    pre_tokenizers = pipeline_steps(spec.get("pre_tokenizer"), "pretokenizers")
    ignores_merges = bool(model.get("ignore_merges"))

    if model.get("byte_fallback") and not ignores_merges:
        if not normalizers and _steps_match(pre_tokenizers, [METASPACE]):
            scheme = pre_tokenizers[0].get("prepend_scheme", "always")
            return _sentencepiece(adds_space=scheme != "never") | {PREPEND_SCHEME_KEY: scheme}
        for steps in ([_PREPEND, _REPLACE], [_REPLACE]):
            if not pre_tokenizers and _steps_match(normalizers, steps):
                return _sentencepiece(adds_space=_PREPEND in steps)
    composes = _steps_match(normalizers, [{"type": "NFC"}])
    if normalizers and not composes:
        raise UnsupportedFeature(f"its tokenizer has a normalizer ({_names(normalizers)})")
    for name, expected, expects_ignore_merges in _BYTE_LEVEL:
        if _steps_match(pre_tokenizers, expected) and ignores_merges == expects_ignore_merges:
            keys: Metadata = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": name}
            if composes:
                keys[NFC_KEY] = True
            return keys
    raise UnsupportedFeature(f"its pre-tokenizer ({_names(pre_tokenizers)}) is not a known one")


def _sentencepiece(*, adds_space: bool) -> Metadata:
    return {"tokenizer.ggml.model": "llama", SPACE_PREFIX_KEY: adds_space}


def _steps_match(steps: list[Json], expected: list[Json]) -> bool:
    return len(steps) == len(expected) and all(
        wanted.items() <= (_STEP_DEFAULTS | step).items()
        for step, wanted in zip(steps, expected, strict=True)
    )


def _names(steps: list[Json]) -> str:
    return ", ".join(step["type"] for step in steps) or "none"
