"""Recognises an embedding model, and loads it on the back end for its format."""

from pathlib import Path

from sessions.backends.embedding import modules
from sessions.backends.embedding.base import Embedder
from sessions.backends.runtimes import LLAMA, TRANSFORMERS, using
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from sessions.model_files import gguf_names
from sessions.model_files.checkpoint.files import InvalidFile
from sessions.model_files.headers import DamagedHeader, check_not_truncated, gguf_parameters
from sessions.model_files.source import find_model

_SENTENCE_POOLING = (1, 2, 3)  # llama.cpp's numbers for mean, CLS and last. 4 is for rerankers.
_DIFFUSION_MODELS = ("dream", "llada", "rnd1")  # They are not causal either, but generate text.


def load_embedder(settings: ModelSettings) -> Embedder:
    """A GGUF file runs on llama.cpp, and a sentence-transformers checkpoint on Transformers."""
    if settings.lora:
        raise StartError(f"The embedding model {settings.model} cannot take a LoRA adapter.")
    path = find_model(settings.model)
    check_not_truncated(path)
    backend = TRANSFORMERS if path.is_dir() else LLAMA
    if settings.backend not in ("auto", backend):
        raise StartError(f"The embedding model {path} runs only on the back end {backend}.")
    with using(backend) as runtime:
        assert runtime.load_embedder
        return runtime.load_embedder(path, settings)


def is_embedding_model(path: Path) -> bool:
    """Whether a GGUF file or a model's folder is for embeddings. It reads no weights.

    A reranker is not, and neither is a model that cannot be read.
    """
    try:
        if (path / modules.MODULES_FILE).is_file():
            return modules.has_pooling(path)
        if path.is_dir():
            models = gguf_names.models([file.name for file in path.iterdir()])
            return len(models) == 1 and _is_embedding_gguf(path / models[0])
        return _is_embedding_gguf(path)
    except (OSError, EOFError, DamagedHeader, InvalidFile):
        return False


def _is_embedding_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        parameters = gguf_parameters(file)
    architecture = str(parameters.get("general.architecture"))
    # The converter also gives a plain encoder the label LABEL_0, so the pooling goes first.
    if pooling := parameters.get(f"{architecture}.pooling_type"):
        return pooling in _SENTENCE_POOLING
    if f"{architecture}.classifier.output_labels" in parameters:
        return False
    is_bidirectional = parameters.get(f"{architecture}.attention.causal") == 0
    return is_bidirectional and not architecture.startswith(_DIFFUSION_MODELS)
