"""The tokenizers on the list, recognised by their structure in tokenizer.json."""

from typing import Any

from sessions.backends.convert.source import Json, NotListed
from sessions.backends.convert.writer import Metadata
from sessions.backends.llama.library import SPACE_PREFIX_KEY
from sessions.backends.llama.vocabulary import PREPEND_SCHEME_KEY

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_WORDS = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_DIGITS = {"type": "Digits", "individual_digits": True}
_LLAMA3: list[Json] = [
    {"type": "Split", "pattern": {"Regex": LLAMA3_WORDS}, "behavior": "Isolated", "invert": False},
    _WORDS | {"use_regex": False},
]
# tokenizer.json decides, even where transformers' GPT2Tokenizer would put plain gpt-2 in its place.
# llama.cpp's name, the steps, and whether a word in the vocabulary skips the merges.
_BYTE_LEVEL: list[tuple[str, list[Json], bool]] = [
    ("gpt-2", [_WORDS], False),
    ("smollm", [_DIGITS, _WORDS], False),
    ("llama-bpe", _LLAMA3, True),
    ("smaug-bpe", _LLAMA3, False),  # Llama 3's tokenizer as older libraries saved it.
]

_METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}
_PREPEND: Json = {"type": "Prepend", "prepend": "▁"}
_REPLACE: Json = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_STEP_DEFAULTS = {"use_regex": True, "split": True}


def as_llama_tokenizer(spec: Json, settings: Json) -> Json:
    """transformers' LlamaTokenizer takes only the vocabulary from tokenizer.json."""
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    else:
        scheme = "always" if settings.get("legacy") else "first"
    return spec | {"normalizer": None, "pre_tokenizer": _METASPACE | {"prepend_scheme": scheme}}


def recognise(spec: Json) -> Metadata:
    """The GGUF keys that make llama.cpp split text as `spec` does."""
    model = spec["model"]
    if model.get("type", "BPE") != "BPE" or not model.get("merges"):
        raise NotListed(f"its tokenizer is {model.get('type')}, not BPE with merges")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise NotListed(f"its tokenizer uses {option}")
    normalizers = _steps(spec.get("normalizer"), "normalizers")
    splitters = _steps(spec.get("pre_tokenizer"), "pretokenizers")
    whole_words = bool(model.get("ignore_merges"))

    if model.get("byte_fallback") and not whole_words:
        if not normalizers and _are(splitters, [_METASPACE]):
            scheme = splitters[0].get("prepend_scheme", "always")
            return _sentencepiece(adds_space=scheme != "never") | {PREPEND_SCHEME_KEY: scheme}
        for steps in ([_PREPEND, _REPLACE], [_REPLACE]):
            if not splitters and _are(normalizers, steps):
                return _sentencepiece(adds_space=_PREPEND in steps)
    if normalizers:
        raise NotListed(f"its tokenizer has a normalizer ({_names(normalizers)})")
    for name, expected, skips_merges in _BYTE_LEVEL:
        if _are(splitters, expected) and whole_words == skips_merges:
            return {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": name}
    raise NotListed(f"its pre-tokenizer ({_names(splitters)}) is not a known one")


def _sentencepiece(*, adds_space: bool) -> Metadata:
    return {"tokenizer.ggml.model": "llama", SPACE_PREFIX_KEY: adds_space}


def _steps(stage: Any, members: str) -> list[Json]:
    if stage and stage["type"] == "Sequence":
        return [step for member in stage[members] for step in _steps(member, members)]
    return [stage] if stage else []


def _are(steps: list[Json], expected: list[Json]) -> bool:
    return len(steps) == len(expected) and all(
        wanted.items() <= (_STEP_DEFAULTS | step).items()
        for step, wanted in zip(steps, expected, strict=True)
    )


def _names(steps: list[Json]) -> str:
    return ", ".join(step["type"] for step in steps) or "none"
