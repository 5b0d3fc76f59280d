"""Loads a Transformers model with its tokenizer and PEFT adapters."""

import logging
import re
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from sessions.backends import hardware
from sessions.backends.base import BASE_MODEL, ntk_base
from sessions.backends.torch_support import cuda_problem, is_out_of_memory, one_line
from sessions.config.settings import ModelSettings
from sessions.errors import RetryableStartError, StartError
from sessions.model_files.checkpoint import lora
from sessions.model_files.checkpoint.files import explain_errors, quantisation, read_json
from sessions.model_files.checkpoint.tokenizer import CheckpointTokenizer
from sessions.model_files.checkpoint.tokenizer_files import TokenizerFiles

log = logging.getLogger(__name__)

_PEFT_WRAPPER_KEY = re.compile(r"\.(modules_to_save|original_module)\.")


def choose_device(settings: ModelSettings) -> str:
    if settings.device == "cpu":
        return "cpu"
    if not (problem := cuda_problem()):
        return "cuda"
    if settings.device == "cuda":
        raise RetryableStartError(
            f"--device cuda was given, but there is no GPU to use: {problem}."
        )
    if hardware.has_nvidia_gpu():
        log.warning("The GPU is unused: %s.", problem)
    return "cpu"


def choose_quantisation(folder: Path, settings: ModelSettings, device: str) -> str:
    with explain_errors(folder):
        if quantisation(folder, read_json(folder / "config.json")):
            return "none"
    if settings.quantize != "auto":
        return settings.quantize
    if settings.eight:
        return "int8"
    return "nf4" if device == "cuda" else "none"


def load_model(
    folder: Path, settings: ModelSettings, device: str, quantize: str, **options: str
) -> Any:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    remote = {"trust_remote_code": settings.remote}
    try:
        config = transformers.AutoConfig.from_pretrained(folder, **remote)
        if config.is_encoder_decoder:
            raise StartError(f"{folder} is not a causal language model, so it cannot be served.")
        _scale_rope(config.get_text_config(), settings)
        model, report = model_class(config).from_pretrained(
            folder,
            config=config,
            output_loading_info=True,
            use_kernels=False,  # On a GPU, these are downloaded from the hub, and fail offline.
            **remote,
            **_placement(config, settings, device, quantize) | options,
        )
    except Exception as error:  # The library's errors share no base class.
        if isinstance(error, StartError) or is_out_of_memory(error):
            raise
        raise load_error(folder, error) from error
    if missing := sorted(report["missing_keys"]):  # They would keep their random values.
        raise StartError(f"{folder} lacks the tensor {missing[0]}. Use a whole causal model.")
    if {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()) and device == "cuda":
        raise torch.OutOfMemoryError
    return model.eval().requires_grad_(False)


def model_class(config: Any) -> Any:
    """Some models that also take images, such as Mistral Small 3.2, have no text-only class."""
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if takes_images and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_error(folder: Path, error: Exception) -> StartError:
    if "trust_remote_code" in str(error):
        return StartError(f"{folder} brings its own code. If you trust it, add -r.")
    return StartError(f"Transformers cannot load {folder}: {one_line(error)}.")


def load_tokenizer(folder: Path, model: Any, settings: ModelSettings) -> CheckpointTokenizer:
    with explain_errors(folder), tempfile.TemporaryDirectory() as scratch:
        files = folder
        if not (folder / "tokenizer.json").exists():
            files = Path(scratch)
            try:
                loader: Any = transformers.AutoTokenizer
                legacy = loader.from_pretrained(folder, trust_remote_code=settings.remote)
                legacy.save_pretrained(files)
            except Exception as error:
                raise StartError(f"Cannot load {folder}'s tokenizer: {one_line(error)}.") from error
        source = TokenizerFiles(folder, read_json(folder / "config.json"), files)
    config = model.config.get_text_config()
    return CheckpointTokenizer(source, config.vocab_size, trained_context(config))


def trained_context(config: Any) -> int:
    """0 if the configuration does not state it."""
    names = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")
    trained: int = next(filter(None, (getattr(config, name, 0) for name in names)), 0)
    return max(trained, 0)


def rope_tables(config: Any) -> list[dict[str, Any]]:
    """The config's RoPE parameter dicts: one, or one per layer type. Edits change the config."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [
        table
        for table in (rope, *rope.values())
        if isinstance(table, dict) and "rope_theta" in table
    ]


class Adapters:
    """PEFT adapters injected into a model's layers, of which at most one is active."""

    def __init__(self, model: Any, folders: Mapping[str, Path]) -> None:
        self.peft: Any = None
        self._names = {name: f"adapter_{n}" for n, name in enumerate(folders)}  # PEFT bans dots.
        for name, folder in folders.items():
            with explain_errors(folder):
                config = lora.peft_config(folder)
            if config.get("num_virtual_tokens") or config.get("alora_invocation_tokens"):
                raise StartError(
                    f"The adapter {folder} works on the prompt, which is not supported."
                )
            self._load(model, folder, self._names[name])
        self._chosen: str | None = None
        self.choose(BASE_MODEL)

    def choose(self, name: str) -> None:
        if self.peft is None or name == self._chosen:
            return
        if name == BASE_MODEL:
            self.peft.base_model.disable_adapter_layers()
        else:
            self.peft.base_model.enable_adapter_layers()
            self.peft.set_adapter(self._names[name])
        self._chosen = name

    def _load(self, model: Any, folder: Path, name: str) -> None:
        import peft

        message = f"Cannot load the adapter {folder}: {{}}. Use one that was trained on this model."
        try:
            with warnings.catch_warnings(action="ignore"):  # We check for the same problems below.
                config = peft.PeftConfig.from_pretrained(str(folder))
                config.inference_mode = True
                if self.peft is None:
                    self.peft = peft.PeftModel(model, config, name)
                else:
                    self.peft.add_adapter(name, config)
                result = self.peft.load_adapter(str(folder), name)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise StartError(message.format(one_line(error))) from error
        missing = [key for key in result.missing_keys if f".{name}." in key]
        # With resized embeddings, PEFT also saves its wrapper's copies of them.
        unexpected = [k for k in result.unexpected_keys if not _PEFT_WRAPPER_KEY.search(k)]
        if unmatched := missing + unexpected:
            raise StartError(message.format(f"it and the model differ in {unmatched[0]}"))
        self.peft.eval()


def _placement(config: Any, settings: ModelSettings, device: str, quantize: str) -> dict[str, Any]:
    options: dict[str, Any] = {"dtype": torch.float32, "device_map": "cpu"}
    if device == "cuda":
        use_bfloat16 = config.dtype != torch.float16 and torch.cuda.is_bf16_supported(False)
        options = {"dtype": torch.bfloat16 if use_bfloat16 else torch.float16, "device_map": "auto"}
        if settings.tensor_split:
            sizes = enumerate(settings.tensor_split)
            options["max_memory"] = {gpu: int(size * 2**30) for gpu, size in sizes}
    if quantize != "none":
        bits: Any = transformers.BitsAndBytesConfig
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # It warns on every forward pass.
        warnings.filterwarnings("ignore", module="bitsandbytes")
        options["quantization_config"] = bits(
            load_in_8bit=quantize == "int8",
            load_in_4bit=quantize == "nf4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=options["dtype"],
        )
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # The default attention ignores soft-capping.
    return options


def _scale_rope(config: Any, settings: ModelSettings) -> None:
    if (settings.scale, settings.ntk_scale, settings.rope_base) == (1, 1, 0):
        return
    if not (tables := rope_tables(config)):
        raise StartError("This model has no RoPE to scale. Leave out -s, -A and --rope-base.")
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    for rope in tables:
        rotated = int(head * rope.get("partial_rotary_factor", 1))
        base = settings.rope_base or rope["rope_theta"]
        rope["rope_theta"] = ntk_base(base, settings.ntk_scale, rotated)
        if settings.scale != 1:
            if rope["rope_type"] not in ("default", "linear"):
                raise StartError(f"This model has {rope['rope_type']} RoPE scaling. Leave out -s.")
            rope |= {"rope_type": "linear", "factor": rope.get("factor", 1.0) * settings.scale}
