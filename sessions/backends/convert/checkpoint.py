"""Converts a safetensors checkpoint to a GGUF model."""

from pathlib import Path

import gguf
from gguf import GGMLQuantizationType as GgmlType

from sessions.backends.convert.architecture import Architecture
from sessions.backends.convert.probes import check_tokenisation
from sessions.backends.convert.tokenizer import SourceTokenizer
from sessions.backends.convert.weights import StoredTensor, checkpoint_tensors
from sessions.backends.convert.writer import Metadata, Tensor, write_gguf, write_sparse_gguf
from sessions.model_files.checkpoint.files import (
    InvalidFile,
    Json,
    NumberFormat,
    UnsupportedFeature,
    explain_errors,
    read_json,
)

_FILE_TYPES = {"q8_0": gguf.LlamaFileType.MOSTLY_Q8_0, "f16": gguf.LlamaFileType.MOSTLY_F16}
_Q8_0_BLOCK = gguf.GGML_QUANT_SIZES[GgmlType.Q8_0][0]
_ALTERNATIVE = "Use --backend transformers, or give --model a GGUF file of this model."


def write_checkpoint(folder: Path, target: Path, number_format: NumberFormat) -> None:
    with explain_errors(folder, "convert {} to GGUF", _ALTERNATIVE):
        config = read_json(folder / "config.json")
        architecture = Architecture(config)
        tensors = _tensors(architecture, checkpoint_tensors(folder), number_format)
        metadata = _checked_metadata(folder, config, architecture, number_format, scratch=target)
        title = f"Converting the model to {number_format.upper()}"
        write_gguf(target, architecture.family.gguf_architecture, metadata, tensors, title)


def write_outline(
    folder: Path, target: Path, number_format: NumberFormat, *, has_weights: bool
) -> None:
    """Check that a checkpoint can be converted, and write the result without the tensors' data."""
    with explain_errors(folder, "convert {} to GGUF", _ALTERNATIVE):
        config = read_json(folder / "config.json")
        architecture = Architecture(config)
        stored = (
            checkpoint_tensors(folder) if has_weights else _implied_tensors(architecture, folder)
        )
        tensors = _tensors(architecture, stored, number_format)
        metadata = _checked_metadata(folder, config, architecture, number_format, scratch=target)
        write_sparse_gguf(target, architecture.family.gguf_architecture, metadata, tensors)


def _checked_metadata(
    folder: Path,
    config: Json,
    architecture: Architecture,
    number_format: NumberFormat,
    scratch: Path,
) -> Metadata:
    """The GGUF metadata, once its tokenizer has been tried on a file without weights."""
    tokenizer = SourceTokenizer(folder, config, architecture.vocabulary_size)
    metadata = {
        "general.type": "model",
        "general.file_type": int(_FILE_TYPES[number_format]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **architecture.metadata,
        **tokenizer.metadata,
    }
    write_sparse_gguf(scratch, architecture.family.gguf_architecture, metadata)
    check_tokenisation(scratch, tokenizer.reference)
    return metadata


def _implied_tensors(architecture: Architecture, folder: Path) -> dict[str, StoredTensor]:
    """The tensors that config.json implies, for a checkpoint whose weights are not downloaded."""
    weights = architecture.weights()
    if architecture.tied:
        del weights["lm_head.weight"]
    return {name: StoredTensor(folder, name, weight.shape) for name, weight in weights.items()}


def _tensors(
    architecture: Architecture, stored: dict[str, StoredTensor], number_format: NumberFormat
) -> list[Tensor]:
    wanted = architecture.weights()
    # As in transformers, a stored output layer is used even if the embeddings are tied.
    if architecture.tied and "lm_head.weight" not in stored:
        del wanted["lm_head.weight"]
    # Old checkpoints store the RoPE frequencies, which every runtime recomputes.
    for name in stored:
        if name not in wanted and not name.endswith("rotary_emb.inv_freq"):
            raise UnsupportedFeature(f"it has the unknown tensor {name}")

    tensors = []
    for name, (gguf_name, shape, reordered) in wanted.items():
        if name not in stored:
            raise UnsupportedFeature(f"it lacks the tensor {name}")
        if stored[name].shape != shape:
            raise InvalidFile(
                f"{name} has the shape {stored[name].shape}; config.json implies {shape}"
            )
        blocks = stored[name].blocks(architecture.dimensions.head_size if reordered else 0)
        tensors.append(Tensor(gguf_name, shape, _ggml_type(shape, number_format), blocks))
    if (divisors := architecture.rope_divisors) is not None:
        tensors.append(Tensor("rope_freqs.weight", divisors.shape, GgmlType.F32, [divisors]))
    return tensors


def _ggml_type(shape: tuple[int, ...], number_format: NumberFormat) -> GgmlType:
    if len(shape) == 1:
        return GgmlType.F32
    return (
        GgmlType.Q8_0 if number_format == "q8_0" and shape[1] % _Q8_0_BLOCK == 0 else GgmlType.F16
    )
