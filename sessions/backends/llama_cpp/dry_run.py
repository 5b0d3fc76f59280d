"""Has llama.cpp work out a model's memory from its metadata, without allocating any."""

import re
from dataclasses import replace
from pathlib import Path

import llama_cpp as llama

from sessions.backends.base import context_length
from sessions.backends.footprint import Footprint
from sessions.backends.llama_cpp import library, parameters
from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from sessions.tokenizer import Tokenizer

# The C interface has no call for these sizes, so they are read from the log.
_CACHE_SIZE = re.compile(r"[:,] size = +([\d.]+) MiB")
_COMPUTE_SIZE = re.compile(r"compute buffer size = +([\d.]+) MiB")


def dry_run(path: Path, settings: ModelSettings) -> tuple[Tokenizer, Footprint]:
    """Only the header of `path` is read, but the file must have its full size."""
    model_params = parameters.for_model(replace(settings, mmap=False, mlock=False))
    model_params.no_alloc = True
    tokenizer = LlamaTokenizer(path, model_params)
    model = tokenizer.model
    learned = llama.llama_model_rope_type(model) == llama.LLAMA_ROPE_TYPE_NONE
    length = context_length(settings, tokenizer.trained_context, learned=learned)
    params = parameters.for_context(
        settings, model, length, max(settings.batch_size, settings.slots)
    )
    with library.captured_log() as lines:
        context = llama.llama_init_from_model(model, params)
    if not context:
        raise StartError(
            f"Cannot make {settings.slots} slots of {length} tokens: {library.failure_reason()}."
        )
    has_cache = bool(llama.llama_get_memory(context))
    llama.llama_free(context)
    if not has_cache or llama.llama_model_has_encoder(model):
        raise StartError(
            f"{settings.model} is not a causal language model, so it cannot be served."
        )
    is_recurrent = llama.llama_model_is_recurrent(model)
    return tokenizer, Footprint(
        context=length,
        has_attention=not is_recurrent,
        has_recurrent_state=is_recurrent or llama.llama_model_is_hybrid(model),
        sliding_window=llama.llama_model_n_swa(model),
        weights=llama.llama_model_size(model),
        kv_cache=_total(_CACHE_SIZE, lines),
        compute=_total(_COMPUTE_SIZE, lines),
    )


def _total(size: re.Pattern[str], lines: list[str]) -> int:
    return round(sum(map(float, size.findall("\n".join(lines)))) * 2**20)
