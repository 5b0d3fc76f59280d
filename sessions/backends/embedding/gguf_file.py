"""Runs a GGUF embedding model on llama.cpp, with the pooling that the file states."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

from sessions.backends import hardware
from sessions.backends.base import gguf_stamps
from sessions.backends.embedding.base import (
    MAX_BATCH_INPUTS,
    Frame,
    Vectors,
    normalized,
    not_an_embedding_model,
    token_limit,
)
from sessions.backends.fit import CARD_MARGIN
from sessions.backends.llama_cpp import devices, library, parameters
from sessions.backends.llama_cpp.tokenizer import safe_parts
from sessions.config.settings import ModelSettings
from sessions.errors import StartError


class GgufEmbedder:
    """An `Embedder` whose vectors have length 1, as llama-server's do."""

    def __init__(self, path: Path, settings: ModelSettings) -> None:
        with ExitStack() as undo:
            placed = parameters.for_model(settings, _layers_by_handle(path, settings))
            model = library.open_model(path, placed, leading_space=True)
            undo.callback(llama.llama_model_free, model)
            pooling = _pooling(path, model)
            self._vocab: Any = llama.llama_model_get_vocab(model)
            if llama.llama_vocab_type(self._vocab) == llama.LLAMA_VOCAB_TYPE_NONE:
                raise not_an_embedding_model(path, "it has no tokenizer")
            self.vocab_size: int = llama.llama_vocab_n_tokens(self._vocab)
            self.dimensions: int = llama.llama_model_n_embd_out(model)
            self.frame = Frame.around(self._encode("a"), self._encode("a", add_special=True))
            self.max_tokens = token_limit(settings, llama.llama_model_n_ctx_train(model))
            self.batch_size = max(settings.batch_size, MAX_BATCH_INPUTS)

            # A causal model that pools its last token can take a long input in several passes,
            # which needs far less memory. Any other must see the whole input at once.
            is_causal = library.architecture_text(model, "attention.causal") != "false"
            longest = max(self.max_tokens, self.batch_size)
            can_split = is_causal and pooling == llama.LLAMA_POOLING_TYPE_LAST
            self._pass_size = self.batch_size if can_split else longest
            params = _context_parameters(settings, longest, self._pass_size)
            self._context: Any = llama.llama_init_from_model(model, params)
            if not self._context:
                raise StartError(
                    f"Cannot run {path} on inputs of {self.max_tokens} tokens: "
                    f"{library.failure_reason()}. Lower its length."
                )
            undo.callback(llama.llama_free, self._context)
            self._batch = llama.llama_batch_init(self._pass_size, 0, 1)
            undo.callback(llama.llama_batch_free, self._batch)
            self._resources = undo.pop_all()

    def tokenize(self, text: str) -> list[int]:
        tokens = [token for part in safe_parts(text) for token in self._encode(part)]
        return [*self.frame.start, *tokens, *self.frame.end]

    def embed(self, inputs: Sequence[Sequence[int]]) -> Vectors:
        self._check_open()
        entries = [
            (sequence, position, token)
            for sequence, tokens in enumerate(inputs)
            for position, token in enumerate(tokens)
        ]
        if len(inputs) > MAX_BATCH_INPUTS or (len(inputs) > 1 and len(entries) > self.batch_size):
            raise ValueError("the batch is too large")
        if memory := llama.llama_get_memory(self._context):
            llama.llama_memory_clear(memory, False)
        for start in range(0, len(entries), self._pass_size):
            self._forward(entries[start : start + self._pass_size])
        vectors = np.empty((len(inputs), self.dimensions), np.float32)
        for sequence, row in enumerate(vectors):
            if not (pooled := llama.llama_get_embeddings_seq(self._context, sequence)):
                raise RuntimeError("llama.cpp returned no pooled vector")
            ctypes.memmove(row.ctypes.data, pooled, row.nbytes)
        return normalized(vectors)

    def close(self) -> None:
        self._context = self._vocab = None
        self._resources.close()

    def _forward(self, entries: Sequence[tuple[int, int, int]]) -> None:
        batch = self._batch
        # Each access to a ctypes field builds a new object, so look them up once.
        tokens, positions, is_output = batch.token, batch.pos, batch.logits
        sequence_counts, sequences = batch.n_seq_id, batch.seq_id
        for index, (sequence, position, token) in enumerate(entries):
            tokens[index] = token
            positions[index] = position
            sequence_counts[index] = 1
            sequences[index][0] = sequence
            is_output[index] = True
        batch.n_tokens = len(entries)
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama.cpp failed with status {status}: {library.failure_reason()}")

    def _encode(self, text: str, *, add_special: bool = False) -> list[int]:
        self._check_open()
        data = text.encode()
        buffer = (llama.llama_token * (len(data) + 8))()
        while True:
            count = llama.llama_tokenize(
                self._vocab, data, len(data), buffer, len(buffer), add_special, True
            )
            if count >= 0:
                return list(buffer[:count])
            buffer = (llama.llama_token * -count)()

    def _check_open(self) -> None:
        if not self._vocab:  # llama.cpp would crash on freed memory.
            raise RuntimeError("the embedding model is closed")


def _layers_by_handle(path: Path, settings: ModelSettings) -> dict[int, int]:
    """An embedding model is small, so it goes whole to the emptiest card, or stays on the CPU."""
    cards = devices.usable_cards(settings)
    if not (card := max(cards, key=lambda card: card.free, default=None)):
        return {}
    if settings.gpu_layers >= 0:
        return {cards[card]: settings.gpu_layers}
    needed = sum(size for _, size, *_ in gguf_stamps(path)) + CARD_MARGIN // 2
    return {cards[card]: parameters.ALL_LAYERS} if needed <= card.free else {}


def _pooling(path: Path, model: Any) -> int:
    pooling = int(library.architecture_text(model, "pooling_type") or 0)
    is_classifier = not pooling and llama.llama_model_cls_label(model, 0)
    if pooling == llama.LLAMA_POOLING_TYPE_RANK or is_classifier:
        raise not_an_embedding_model(path, "it is a reranker or a classifier")
    if not llama.LLAMA_POOLING_TYPE_NONE < pooling < llama.LLAMA_POOLING_TYPE_RANK:
        reason = "like a chat model, it has no pooling type in its metadata"
        raise not_an_embedding_model(path, reason)
    if llama.llama_model_has_encoder(model) and llama.llama_model_has_decoder(model):
        raise not_an_embedding_model(path, "it has both an encoder and a decoder")
    return pooling


def _context_parameters(settings: ModelSettings, context: int, pass_size: int) -> Any:
    params = llama.llama_context_default_params()
    params.embeddings = True
    params.n_ctx = context
    params.n_batch = params.n_ubatch = pass_size
    params.n_seq_max = MAX_BATCH_INPUTS
    params.kv_unified = True  # Otherwise each input would get only a share of the context.
    threads = settings.batch_threads or settings.threads or hardware.usable_cores()
    params.n_threads = params.n_threads_batch = threads
    params.flash_attn_type = parameters.FLASH_ATTENTION[settings.flash_attention]
    params.offload_kqv = settings.kv_offload
    params.no_perf = True
    return params
