"""The types of the fields that we read from a checkpoint's JSON files.

Files are checked as they are read, so a later TypeError or KeyError is a bug here and not a fault
of the file. Fields that are not listed may hold anything, and optional fields may be null.
This does not use pydantic, because `make test-gpu` runs the back ends without it.
"""

import re
import reprlib
from types import UnionType
from typing import Any, Required, TypedDict, get_args, get_origin, get_type_hints, is_typeddict

_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can escape these, but UTF-8 cannot encode them.


class _Rope(TypedDict, total=False):
    full_attention: dict[str, Any]


class _ModelConfig(TypedDict, total=False):
    architectures: list[str]
    tokenizer_class: str
    vocab_size: int
    max_position_embeddings: int
    layer_types: list[str]
    no_rope_layers: list[int | bool]
    quantization_config: dict[str, Any]
    rope_scaling: _Rope
    rope_parameters: _Rope
    text_config: "_ModelConfig"


class _GenerationConfig(TypedDict, total=False):
    suppress_tokens: list[int]


class _Token(TypedDict, total=False):
    content: Required[str]
    single_word: bool
    lstrip: bool
    rstrip: bool
    normalized: bool
    special: bool


class _NamedTemplate(TypedDict):
    name: str
    template: str


class _TokenizerConfig(TypedDict, total=False):
    tokenizer_class: str
    bos_token: str | _Token
    eos_token: str | _Token
    unk_token: str | _Token
    added_tokens_decoder: dict[str, _Token]
    additional_special_tokens: list[str | _Token] | dict[str, str | _Token]
    extra_special_tokens: list[str | _Token] | dict[str, str | _Token]
    chat_template: str | list[_NamedTemplate] | dict[str, str]


class _PipelineStep(TypedDict, total=False):
    type: Required[str]
    normalizers: list["_PipelineStep"]
    pretokenizers: list["_PipelineStep"]
    decoders: list["_PipelineStep"]


class _Tokenizer(TypedDict, total=False):
    """Only the outline: the `tokenizers` library checks the rest."""

    model: Required[dict[str, Any]]
    normalizer: _PipelineStep
    pre_tokenizer: _PipelineStep
    decoder: _PipelineStep


class _ShardIndex(TypedDict, total=False):
    weight_map: Required[dict[str, str]]
    metadata: dict[str, Any]


class _AdapterConfig(TypedDict, total=False):
    target_modules: str | list[str]
    rank_pattern: dict[str, Any]
    alpha_pattern: dict[str, Any]


SCHEMAS: dict[str, Any] = {
    "adapter_config.json": _AdapterConfig,
    "added_tokens.json": dict[str, int],
    "config.json": _ModelConfig,
    "generation_config.json": _GenerationConfig,
    "model.safetensors.index.json": _ShardIndex,
    "pytorch_model.bin.index.json": _ShardIndex,
    "quantize_config.json": dict[str, Any],
    "special_tokens_map.json": _TokenizerConfig,
    "tokenizer.json": _Tokenizer,
    "tokenizer_config.json": _TokenizerConfig,
}


def find_mismatch(value: Any, schema: Any, field: str = "") -> str | None:
    """Describe the first part of `value` that does not fit `schema`, or return None."""
    if schema is Any:
        return None
    for option in get_args(schema) if isinstance(schema, UnionType) else [schema]:
        json_type = dict if is_typeddict(option) else get_origin(option) or option
        if type(value) is json_type:
            return _find_mismatch_inside(value, option, field)
    return f"{field} cannot be {reprlib.repr(value)}"


def _find_mismatch_inside(value: Any, schema: Any, field: str) -> str | None:
    """`value` is known to have the outer type of `schema`."""
    members: list[tuple[str | int, Any]] = []
    if is_typeddict(schema):
        for key, member_schema in get_type_hints(schema).items():
            if value.get(key) is not None:
                members.append((key, member_schema))
            elif key in schema.__required_keys__:
                return f"{_join(field, key)} is missing"
    elif isinstance(value, dict):
        members = [(key, get_args(schema)[1]) for key in value]
    elif isinstance(value, list):
        members = [(index, get_args(schema)[0]) for index in range(len(value))]
    elif isinstance(value, str) and _SURROGATE.search(value):
        return f"{field} is not valid Unicode"
    for member, member_schema in members:
        if mismatch := find_mismatch(value[member], member_schema, _join(field, member)):
            return mismatch
    return None


def _join(field: str, member: str | int) -> str:
    return f"{field}.{member}" if field else str(member)
