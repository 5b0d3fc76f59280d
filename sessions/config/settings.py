"""Every setting, declared once. Flags, variables, file keys and the docs derive from these."""

import os
from dataclasses import dataclass, fields
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from sessions.config.declaring import setting, table_setting
from sessions.config.durations import parse_duration
from sessions.hashing import digest

DEFAULT_ADAPTER = "default"
"""The name of a LoRA adapter that was given as a bare path."""


def flag_of(name: str) -> str:
    """The command-line flag of the setting `name`."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The settings that a back end needs to load a model."""

    model: str = setting(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "A model folder, a .gguf file, or a Hugging Face id: OWNER/REPO, optionally followed by "
        "@REVISION, and by :Q4_K_M or :FILE.gguf to choose a GGUF model.",
        "-m",
    )
    lora: tuple[str, ...] = setting(
        (),
        "A LoRA adapter, as a PEFT folder or a GGUF file. PATH applies to every request by "
        "default; a request selects NAME=PATH by its name. Repeatable.",
        "-l",
        "--lora-dir",
    )
    speculative_decoding: bool = setting(
        True,
        "Verify several guessed tokens in one forward pass, wherever that is faster. The guesses "
        "come from the prompt, a constraint, the model's MTP head or --draft-model.",
        "--draft",
    )
    draft_model: str = setting(
        "",
        "A small model with the same vocabulary, or an MTP head, that guesses tokens for "
        "speculative decoding. A path or an id, as for --model.",
        "--model-draft",
    )
    length: int = setting(
        0,
        "Context length of each conversation and request, in tokens. "
        "0: fit it to the model and the memory.",
        "-c",
        "--context-length",
        ge=0,
        le=2**24,
    )
    scale: float = setting(1.0, "Linear RoPE scaling factor.", "-s", "--rope-scale", gt=0)
    ntk_scale: float = setting(1.0, "NTK-aware RoPE scaling factor (alpha).", "-A", gt=0)
    rope_base: float = setting(0.0, "RoPE base frequency (theta). 0: the model's own.", ge=0)
    backend: Literal["auto", "llama.cpp", "exllamav2", "transformers"] = setting(
        "auto", "The inference back end. `sessions doctor` shows what auto would choose."
    )
    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "The device to run on. cuda fails instead of falling back to the CPU."
    )
    slots: int = setting(
        4,
        "Sequences decoded in one batch, each with its own KV cache. Further requests queue.",
        ge=1,
        le=256,
    )
    cache_dir: Path | None = setting(
        None,
        "Folder for converted models, saved KV caches, compiled kernels and tuning results. "
        "Default: the user's cache folder.",
    )
    threads: int = setting(
        0, "CPU threads for inference. 0: the cores that this process may use.", ge=0, le=512
    )
    batch_size: int = setting(512, "Maximum prefill tokens in one forward pass.", ge=1, le=65536)
    cache_type: str = setting(
        "f16",
        "Data type of the KV cache: f16, q8 or q4; for ExLlamaV2 also q6; "
        "for llama.cpp also bf16, f32, q5_1, q5_0 and q4_1. Transformers uses the model's own.",
        "--kv-cache-type",
    )
    tensor_split: tuple[float, ...] = setting(
        (),
        "GiB of weights on each GPU, such as 18,24. llama.cpp takes them as proportions. "
        "Default: automatic.",
    )
    quantize: Literal["auto", "nf4", "int8", "none"] = setting(
        "auto", "Weight quantisation. auto: nf4 on a GPU, none on a CPU.", backend="transformers"
    )
    eight: bool = setting(
        False, "Make --quantize auto choose int8 instead of nf4.", "-f", backend="transformers"
    )
    remote: bool = setting(
        False,
        "Run custom Python code from the model's repository.",
        "-r",
        "--trust-remote-code",
        backend="transformers",
    )
    convert_to: Literal["q8_0", "f16"] = setting(
        "q8_0", "Weight type when a checkpoint is converted to GGUF.", backend="llama.cpp"
    )
    mmproj: str = setting(
        "",
        "The vision projector, a GGUF file with which the model sees pictures. Default: any that "
        "is beside the model or in its repository. none: off.",
        backend="llama.cpp",
    )
    image_max_tokens: int = setting(
        1024,
        "Scale a picture down to this many tokens, if the model takes pictures of any size.",
        backend="llama.cpp",
        ge=1,
    )
    gpu_layers: int = setting(
        -1, "Layers on the GPUs. -1: as many as fit.", backend="llama.cpp", ge=-1, le=65536
    )
    cpu_experts: int = setting(
        -1,
        "Layers of a mixture whose experts stay on the CPU. -1: as few as possible.",
        "--n-cpu-moe",
        backend="llama.cpp",
        ge=-1,
        le=65536,
    )
    batch_threads: int = setting(
        0,
        "CPU threads for prefill and batched decoding. 0: the same as --threads.",
        backend="llama.cpp",
        ge=0,
        le=512,
    )
    flash_attention: Literal["auto", "on", "off"] = setting(
        "auto",
        "Use flash attention. auto: wherever the device supports it, as every CPU does.",
        backend="llama.cpp",
    )
    cpu_kernels: bool = setting(
        True,
        "Use this package's faster CPU kernels, which are compiled at the first start.",
        backend="llama.cpp",
    )
    mmap: bool = setting(
        True, "Memory-map the model file instead of reading it into RAM.", backend="llama.cpp"
    )
    mlock: bool = setting(
        False, "Lock the model in RAM, so that it is never swapped out.", backend="llama.cpp"
    )
    numa: Literal["off", "distribute", "isolate", "numactl"] = setting(
        "off", "Thread placement on a NUMA machine.", backend="llama.cpp"
    )
    kv_offload: bool = setting(True, "Keep the KV cache on the GPU.", backend="llama.cpp")

    @property
    def uses_draft_model(self) -> bool:
        return bool(self.speculative_decoding and self.draft_model)

    @property
    def may_see(self) -> bool:
        return self.mmproj.lower() != "none"

    @property
    def sources(self) -> list[str]:
        """The paths or hub ids of the model, and of a draft model or projector that is named."""
        draft = [self.draft_model] if self.uses_draft_model else []
        return [self.model, *draft, *([self.mmproj] if self.mmproj and self.may_see else [])]

    @property
    def cache_folder(self) -> Path:
        from platformdirs import user_cache_path

        return self.cache_dir or _from_systemd("CACHE_DIRECTORY") or user_cache_path("sessions")


@dataclass(frozen=True, kw_only=True)
class EngineSettings(ModelSettings):
    """Adds the local engine's settings: KV cache tiers, prefetch and scheduling."""

    kv_cache_ram: float = setting(
        -1.0,
        "MB of RAM for KV caches that were evicted from their slots. "
        "-1: an eighth of the memory, up to 8,000. 0: off.",
        "--state-ram",
        ge=-1,
    )
    kv_cache_disk: float = setting(
        8000.0, "MB of disk for KV caches, in the cache folder. 0: off.", "--state-disk", ge=0
    )
    kv_cache_writes: float = setting(
        8000.0,
        "MB of KV cache that may be written to disk in any hour, not counting shutdown.",
        "--state-writes",
        ge=0,
    )
    checkpoint_ram: float = setting(
        -1.0,
        "MB of RAM for the slots' checkpoints, which recurrent, hybrid and sliding-window models "
        "need to reuse a prefix. -1: an eighth of the memory, up to 8,000. 0: off.",
        ge=-1,
    )
    prefetch: bool = setting(
        True,
        "While idle, prefill the known prefix of each conversation's next prompt.",
        "--read-ahead",
    )
    prefill_chunk: int = setting(
        0,
        "Prefill chunk size in tokens, for prefetch and while other requests are decoding. "
        "0: tune at the first start.",
        "--chunk",
        ge=0,
    )
    time_slice: float = setting(
        1.0,
        "Seconds after which a reply may be paused, to give its slot to a waiting request. "
        "0: never pause.",
        ge=0,
    )
    unload_after: str = setting(
        "",
        "Free a model's memory once it has been idle this long, such as 10m. Its KV caches are "
        "saved first. Default: never.",
    )

    @property
    def idle_time(self) -> timedelta | None:
        """`unload_after` as a duration, or None for never. Raises ValueError if it is invalid."""
        return parse_duration(self.unload_after, is_short=True)


@dataclass(frozen=True, kw_only=True)
class UpstreamSettings(EngineSettings):
    """Adds the settings for generating on an upstream server instead of the local engine."""

    upstream: str = setting(
        "",
        "URL of a vLLM or llama-server to generate on. "
        "--model then supplies only the tokenizer and chat template.",
    )
    upstream_command: str = setting(
        "", "A command that starts the upstream server, which is stopped with this service."
    )
    upstream_key: str = setting("", "The upstream's API key.")
    upstream_key_file: Path | None = setting(None, "A file that holds the upstream's API key.")
    upstream_header: str = setting(
        "X-Session-ID", "Header that carries an opaque conversation id, for sticky routing."
    )
    upstream_timeout: float = setting(
        300.0,
        "Seconds to wait for data from the upstream, including time in its queue.",
        gt=0,
        le=1e6,
    )
    upstream_retry: float = setting(
        30.0, "Seconds to keep retrying an upstream request that fails before any text.", ge=0
    )


PER_MODEL = ("template", "generation", *(field.name for field in fields(UpstreamSettings)))
"""The settings of which each model has its own values."""


@dataclass(frozen=True, kw_only=True)
class Settings(UpstreamSettings):
    """All settings. Adds those of the HTTP server and the stored conversations."""

    model_name: str = setting(
        "", "The model name that replies report. Default: derived from --model.", "-a"
    )
    models: dict[str, Any] = table_setting(
        'Further models, each with its settings, as JSON such as {"big": {"model": "big.gguf"}}. '
        "In the file, these are [models.NAME] tables."
    )
    models_dir: Path | None = setting(None, "Also offer each model in this folder.")
    embedding_model: str = setting("", "Also offer this model on /v1/embeddings.")
    max_loaded: int = setting(2, "Maximum chat models in memory at once. 0: no limit.", ge=0)
    ip: str = setting("127.0.0.1", "The address to listen on.", "--host")
    port: int = setting(8013, "The port to listen on. 0: any free port.", ge=0, le=65535)
    ws_port: int | None = setting(
        None,
        "Also serve ExLlamaV2's websocket API on this port, such as 7862. Default: off.",
        ge=0,
        le=65535,
    )
    data_dir: Path | None = setting(
        None, "Folder for the conversation database. Default: the user's data folder."
    )
    template: str = setting(
        "model", "Default prompt template for conversations. model: the model's chat template."
    )
    template_dir: Path | None = setting(None, "Folder of extra prompt templates, as TOML files.")
    verbose: bool = setting(False, "Also log llama.cpp's messages and a failed compile's output.")
    legacy: bool = setting(
        False,
        "Behave like the older servers: the USER:/ASSISTANT: template by default, "
        "and status 200 for an unknown uuid.",
    )
    api_key: tuple[str, ...] = setting(
        (), "Require an API key: KEY, or NAME=KEY. Each name has its own conversations. Repeatable."
    )
    api_key_file: Path | None = setting(None, "A file with one KEY or NAME=KEY on each line.")
    expire_after: str = setting(
        "", "Delete conversations unchanged for this long, such as 30d or 12h. Default: never."
    )
    kv_cache_stateless: str = setting(
        "",
        "Also save the KV caches of requests that store nothing, with their text, for this long "
        "after their last use, such as 1h. Default: never.",
    )
    allow_origin: tuple[str, ...] = setting(
        (), "A web origin that may call the API from a browser (CORS). Repeatable."
    )
    allow_host: tuple[str, ...] = setting(
        (), "An extra name to accept in the Host header. Repeatable."
    )
    max_body_bytes: int = setting(10 * 2**20, "Maximum size of a request body.", ge=1)
    max_picture_bytes: int = setting(
        48 * 2**20, "Bytes of pictures that a request may have beyond --max-body-bytes.", ge=0
    )
    max_nesting: int = setting(64, "Maximum depth of JSON nesting.", ge=5, le=200)
    max_messages: int = setting(10_000, "Maximum messages in one request.", ge=1)
    max_stops: int = setting(64, "Maximum entries in a list of stop sequences.", ge=0)
    max_stop_length: int = setting(1024, "Maximum characters in a stop string.", ge=1)
    max_constraint_bytes: int = setting(
        2**16, "Maximum size of a JSON schema, regex or grammar.", ge=1
    )
    max_completions: int = setting(16, "Maximum completions of one prompt (n).", ge=1)
    max_reply_logprobs: int = setting(10**6, "Maximum logprobs in the reply to one request.", ge=1)
    max_uuid_length: int = setting(256, "Maximum characters in a conversation's uuid.", ge=36)
    max_metadata_bytes: int = setting(16 * 2**10, "Maximum size of a message's metadata.", ge=0)
    max_waiting_per_conversation: int = setting(
        16, "Maximum queued requests for one conversation.", ge=0
    )
    max_waiting: int = setting(
        256,
        "Maximum queued requests in total. A few more may come from keys below their share.",
        ge=0,
        le=10_000,
    )
    generation: dict[str, Any] = table_setting(
        'Default sampling parameters, as JSON such as {"temperature": 0.7}.'
    )
    v1_max_tokens: int = setting(
        0, "Reply length on /v1, in tokens, for a request that gives none. 0: no limit.", ge=0
    )
    v1_max_tokens_cap: int = setting(
        0, "Maximum reply length on /v1. A request for more gets this. 0: no limit.", ge=0
    )
    memory: dict[str, Any] = table_setting(
        'Default memory of conversations, as JSON such as {"recall": 512, "summary": 256}. '
        "Default: off."
    )

    @property
    def data_folder(self) -> Path:
        from platformdirs import user_data_path

        return self.data_dir or _from_systemd("STATE_DIRECTORY") or user_data_path("sessions")

    @property
    def kv_cache_folder(self) -> Path:
        """The disk tier of the KV cache. Services that share a cache folder each get their own."""
        return self.cache_folder / "state" / digest(str(self.data_folder.resolve()))[:12]

    @property
    def expiry(self) -> timedelta | None:
        """`expire_after` as a duration, or None for never. Raises ValueError if it is invalid."""
        return parse_duration(self.expire_after, is_short=False)

    @property
    def stateless_time(self) -> timedelta | None:
        """`kv_cache_stateless` as a duration, or None. Raises ValueError if it is invalid."""
        return parse_duration(self.kv_cache_stateless, is_short=True)

    @property
    def of_model(self) -> dict[str, Any]:
        """The settings that belong to one model, and that SIGHUP can change."""
        return {name: getattr(self, name) for name in ("model_name", *PER_MODEL)}


def _from_systemd(variable: str) -> Path | None:
    """The first folder in one of systemd's colon-separated variables."""
    folder = os.environ.get(variable, "").partition(":")[0]
    return Path(folder) if folder else None
