"""Runs a sentence-transformers checkpoint on Transformers."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import safetensors.torch
import torch
import transformers
from tokenizers import normalizers
from torch.nn import functional

from sessions.backends import torch_support
from sessions.backends.embedding.base import Frame, Vectors, token_limit
from sessions.backends.embedding.modules import Dense, Normalize, Pipeline
from sessions.backends.transformers import loading
from sessions.config.settings import ModelSettings
from sessions.errors import StartError

Layer = Callable[[torch.Tensor], torch.Tensor]

_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU", "Mish")


class CheckpointEmbedder:
    """An `Embedder` that gives the vectors of sentence-transformers' `encode`, in float32."""

    def __init__(self, pipeline: Pipeline, settings: ModelSettings) -> None:
        torch_support.configure_torch(settings)
        self._pipeline = pipeline
        self._device = loading.choose_device(settings)
        self.batch_size = settings.batch_size
        try:
            self._model = _load_model(pipeline, settings).to(self._device)
            self._head = [_layer(module, self._device) for module in pipeline.head]
            loader: Any = transformers.AutoTokenizer
            tokenizer = loader.from_pretrained(pipeline.folder, trust_remote_code=settings.remote)
            self._tokenizer = _plain_tokenizer(tokenizer, pipeline.lower_case)
            self._padding: int = tokenizer.pad_token_id or 0
            bare = self._tokenizer.encode("a", add_special_tokens=False).ids
            self.frame = Frame.around(bare, self._tokenizer.encode("a").ids)
            # This trial also finds modules whose shapes do not fit together.
            self.dimensions: int = self.embed([self.tokenize("a")]).shape[1]
        except StartError:
            raise
        except Exception as error:  # The libraries' errors share no base class.
            raise loading.load_error(pipeline.folder, error) from error
        self.vocab_size: int = self._model.get_input_embeddings().num_embeddings
        stated = pipeline.max_tokens or tokenizer.model_max_length
        self.max_tokens = token_limit(settings, stated, _positions(self._model))

    def tokenize(self, text: str) -> list[int]:
        # Unlike `encode`, this lets other threads run.
        [encoding] = self._tokenizer.encode_batch_fast([self._pipeline.prompt + text])
        tokens: list[int] = encoding.ids
        return tokens

    @torch.inference_mode()
    def embed(self, inputs: Sequence[Sequence[int]]) -> Vectors:
        width = max(map(len, inputs))
        padded = [[*tokens, *[self._padding] * (width - len(tokens))] for tokens in inputs]
        lengths = torch.tensor([len(tokens) for tokens in inputs], device=self._device)
        mask = torch.arange(width, device=self._device) < lengths[:, None]
        ids = torch.tensor(padded, device=self._device)
        states = self._model(input_ids=ids, attention_mask=mask.long())[0]
        vectors = torch.cat([_pool(mode, states, mask) for mode in self._pipeline.pooling], dim=1)
        for layer in self._head:
            vectors = layer(vectors)
        return vectors[:, : self._pipeline.truncate_to].cpu().numpy()

    def close(self) -> None:
        self._model = self._tokenizer = None
        self._head = []
        gc.collect()  # A model's modules refer to each other.
        if self._device == "cuda":
            torch.cuda.empty_cache()


def _load_model(pipeline: Pipeline, settings: ModelSettings) -> Any:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    folder = pipeline.folder
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=settings.remote)
    config.use_cache = False
    # Of an encoder-decoder such as T5, only the encoder is used.
    has_decoder = config.is_encoder_decoder or "t5" in config.model_type
    loader: Any = transformers.AutoModelForTextEncoding if has_decoder else transformers.AutoModel
    model, report = loader.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        use_kernels=False,  # On a GPU, these are downloaded from the hub, and fail offline.
        trust_remote_code=settings.remote,
    )
    # A missing tensor would keep its random values. BERT's own pooler is never used.
    if missing := sorted(key for key in report["missing_keys"] if "pooler." not in key):
        raise StartError(f"{folder} lacks the tensor {missing[0]}. Download it again.")
    return model.eval().requires_grad_(False)


def _plain_tokenizer(tokenizer: Any, lower_case: bool) -> Any:
    """The underlying tokenizer, which threads can share because a call changes no setting."""
    plain = tokenizer.backend_tokenizer
    plain.no_truncation()
    plain.no_padding()
    if lower_case:
        own = [] if plain.normalizer is None else [plain.normalizer]
        plain.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return plain


def _positions(model: Any) -> int:
    """The most tokens that the model can take, or 0 if it does not say."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    if isinstance(table, torch.nn.Embedding) and table.padding_idx is not None:
        return table.num_embeddings - table.padding_idx - 1  # RoBERTa counts from after padding.
    return loading.trained_context(model.config)


def _pool(mode: str, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Reduce `states` (input, token, dimension) over the tokens. Padding is on the right."""
    if mode == "cls":
        return states[:, 0]
    if mode == "lasttoken":
        return states[torch.arange(len(states), device=states.device), mask.sum(1) - 1]
    if mode == "max":
        return states.masked_fill(~mask[..., None], -torch.inf).amax(1)
    weights = mask.cumsum(1) * mask if mode == "weightedmean" else mask
    total = weights.sum(1, keepdim=True)
    divisor = total.sqrt() if mode == "mean_sqrt_len_tokens" else total
    return (states * weights[..., None]).sum(1) / divisor


def _layer(module: Dense | Normalize, device: str) -> Layer:
    if isinstance(module, Normalize):
        return partial(functional.normalize, dim=1)
    if module.activation not in _ACTIVATIONS:
        raise StartError(f"The activation {module.activation} of {module.folder} is not supported.")
    activation: Layer = getattr(torch.nn, module.activation)()
    if (module.folder / "model.safetensors").exists():
        saved = safetensors.torch.load_file(module.folder / "model.safetensors")
    else:
        saved = torch.load(module.folder / "pytorch_model.bin", "cpu", weights_only=True)
    tensors = {name: tensor.to(device, torch.float32) for name, tensor in saved.items()}
    bias = tensors["linear.bias"] if module.has_bias else None

    def dense(vectors: torch.Tensor) -> torch.Tensor:
        output = activation(functional.linear(vectors, tensors["linear.weight"], bias))
        if not module.has_residual:
            return output
        if output.shape == vectors.shape:
            return output + vectors
        return output + functional.linear(vectors, tensors["residual.weight"])

    return dense
