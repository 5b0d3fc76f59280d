"""Every setting, declared once. Flags, variables, file keys and the docs derive from these."""

import os
import re
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, TypeVar

T = TypeVar("T")

_UNITS = ("seconds", "minutes", "hours", "days", "weeks")

DEFAULT_ADAPTER = "default"
"""The name of an adapter that was given without one."""


def setting(default: T, description: str, *aliases: str, **bounds: float) -> T:
    """`aliases` are further flags; `bounds` are pydantic's `ge`, `gt` and `le`."""
    metadata = {"description": description, "aliases": aliases, **bounds}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """What a back end needs to load a model."""

    model: str = setting(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "A hub id, a folder, a .gguf file, or OWNER/REPO:FILE.gguf.",
        "-m",
    )
    lora: tuple[str, ...] = setting(
        (),
        "A PEFT folder or a GGUF adapter. PATH is the default for every request; "
        "NAME=PATH is chosen by name. Repeatable.",
        "-l",
        "--lora-dir",
    )
    length: int = setting(
        0, "Context per conversation. 0: the model's own, up to 8,192.", "-c", ge=0, le=2**24
    )
    scale: float = setting(1.0, "Linear RoPE scaling.", "-s", "--rope-scale", gt=0)
    ntk_scale: float = setting(1.0, "NTK RoPE scaling.", "-A", gt=0)
    rope_base: float = setting(0.0, "RoPE base frequency. 0: the model's own.", ge=0)
    backend: Literal["auto", "llama.cpp", "exllamav2", "transformers"] = setting(
        "auto", "The runtime. `sessions doctor` shows what auto would choose."
    )
    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "Where the model runs. cuda fails rather than run on the CPU."
    )
    slots: int = setting(4, "Conversations generating at once; the rest wait.", ge=1, le=256)
    cache_dir: Path | None = setting(
        None, "Folder for what can be rebuilt. Default: the user's cache folder."
    )
    threads: int = setting(
        0, "Threads that generate. 0: the cores that this process may use.", ge=0, le=512
    )
    batch_size: int = setting(512, "The most prompt tokens in one step.", ge=1, le=65536)
    cache_type: str = setting(
        "f16",
        "Number format of the attention cache: f16, q8 or q4; for ExLlamaV2 also q6; "
        "for llama.cpp also bf16, f32, q5_1, q5_0 and q4_1. Transformers uses the model's own.",
    )
    tensor_split: tuple[float, ...] = setting(
        (),
        "Each GPU's part of the model, such as 18,24: GiB of weights, which llama.cpp takes as "
        "proportions. Default: automatic.",
    )
    quantize: Literal["auto", "nf4", "int8", "none"] = setting(
        "auto", "Transformers: number format of the weights. auto is nf4 on a GPU, else none."
    )
    eight: bool = setting(False, "Transformers: int8 in place of NF4.", "-f")
    remote: bool = setting(False, "Transformers: run the code that a model brings.", "-r")
    convert_to: Literal["q8_0", "f16"] = setting(
        "q8_0", "llama.cpp: number format of a checkpoint converted to GGUF."
    )
    gpu_layers: int = setting(-1, "llama.cpp: layers on the GPU. -1: all.", ge=-1, le=65536)
    batch_threads: int = setting(
        0, "llama.cpp: threads for steps of several tokens. 0: as --threads.", ge=0, le=512
    )
    flash_attention: Literal["auto", "on", "off"] = setting(
        "auto", "llama.cpp: flash attention. On a CPU, auto is as measured here."
    )
    mmap: bool = setting(True, "llama.cpp: map the model's file into memory instead of copying it.")
    mlock: bool = setting(False, "llama.cpp: keep the model from being swapped out.")
    row_split: bool = setting(False, "llama.cpp: split over GPUs by rows instead of layers.")
    numa: Literal["off", "distribute", "isolate", "numactl"] = setting(
        "off", "llama.cpp: thread placement on a NUMA machine."
    )
    kv_offload: bool = setting(True, "llama.cpp: keep the attention cache on the GPU.")

    @property
    def cache_folder(self) -> Path:
        from platformdirs import user_cache_path

        return self.cache_dir or _from_systemd("CACHE_DIRECTORY") or user_cache_path("sessions")


@dataclass(frozen=True, kw_only=True)
class EngineSettings(ModelSettings):
    """What the engine needs beside the model."""

    state_ram: float = setting(
        -1.0,
        "MB of RAM for attention state that has left the slots. "
        "-1: an eighth of the memory, up to 8,000. 0: off.",
        ge=-1,
    )
    state_disk: float = setting(8000.0, "MB of the cache folder for attention state. 0: off.", ge=0)
    state_writes: float = setting(
        8000.0, "MB of attention state written in any hour, beside the saving at shutdown.", ge=0
    )
    read_ahead: bool = setting(True, "In idle time, read what the next prompts will start with.")
    draft: bool = setting(True, "Guess tokens from the context, and check several in a step.")
    chunk: int = setting(
        0, "Prompt tokens in a step that others wait for. 0: as measured here.", ge=0
    )


@dataclass(frozen=True, kw_only=True)
class UpstreamSettings(EngineSettings):
    """For handing generation to another server."""

    upstream: str = setting(
        "", "The URL of a vLLM or llama-server that generates. -m then gives only the tokenizer."
    )
    upstream_command: str = setting("", "Starts that server, which ends with this service.")
    upstream_key: str = setting("", "The upstream's API key.")
    upstream_key_file: Path | None = setting(None, "A file with that key.")
    upstream_header: str = setting(
        "X-Session-ID", "The header that tells a router a conversation's opaque id."
    )
    upstream_timeout: float = setting(
        300.0, "Seconds for which the upstream may be silent, its queue included.", gt=0, le=1e6
    )
    upstream_retry: float = setting(
        30.0, "Seconds for which a failure before the first text is retried.", ge=0
    )


@dataclass(frozen=True, kw_only=True)
class Settings(UpstreamSettings):
    """What the service needs beside the engine."""

    model_name: str = setting("", "The `model` of replies. Default: from the model.", "-a")
    ip: str = setting("127.0.0.1", "The address to listen on.", "--host")
    port: int = setting(8013, "The port to listen on. 0: any free one.", ge=0, le=65535)
    ws_port: int | None = setting(
        None,
        "A port for ExLlamaV2's websocket protocol, such as 7862. Default: off.",
        ge=0,
        le=65535,
    )
    data_dir: Path | None = setting(
        None, "Folder for the conversations. Default: the user's data folder."
    )
    template: str = setting("model", "The format of a conversation that names none.")
    template_dir: Path | None = setting(None, "A folder of further formats, as TOML files.")
    legacy: bool = setting(
        False, "As the older servers: default affixes, and status 200 for an unknown uuid."
    )
    api_key: tuple[str, ...] = setting(
        (), "KEY, or NAME=KEY to give it conversations of its own. Repeatable."
    )
    api_key_file: Path | None = setting(None, "A file with one such key on each line.")
    expire_after: str = setting(
        "", "Delete conversations unchanged for this long, such as 30d or 12h. Default: never."
    )
    allow_origin: tuple[str, ...] = setting((), "A web origin that may call. Repeatable.")
    allow_host: tuple[str, ...] = setting((), "A further Host name to answer to. Repeatable.")
    max_body_bytes: int = setting(10 * 2**20, "Limit: size of a request body.", ge=1)
    max_nesting: int = setting(64, "Limit: depth of JSON nesting.", ge=5, le=200)
    max_messages: int = setting(10_000, "Limit: messages in one request.", ge=1)
    max_stops: int = setting(64, "Limit: entries in a stop list.", ge=0)
    max_stop_length: int = setting(1024, "Limit: characters in a stop string.", ge=1)
    max_constraint_bytes: int = setting(2**16, "Limit: size of a schema, regex or grammar.", ge=1)
    max_completions: int = setting(16, "Limit: completions of one prompt (n).", ge=1)
    max_uuid_length: int = setting(256, "Limit: characters in a uuid.", ge=36)
    max_metadata_bytes: int = setting(16 * 2**10, "Limit: size of a message's metadata.", ge=0)
    max_waiting_per_conversation: int = setting(
        16, "Limit: requests waiting for one conversation.", ge=0
    )
    max_waiting: int = setting(256, "Limit: requests waiting in all.", ge=0, le=10_000)
    generation: dict[str, Any] = field(
        default_factory=dict,
        metadata={"description": "Defaults for the generation fields, as JSON.", "aliases": ()},
    )

    @property
    def data_folder(self) -> Path:
        from platformdirs import user_data_path

        return self.data_dir or _from_systemd("STATE_DIRECTORY") or user_data_path("sessions")

    @property
    def expiry(self) -> timedelta | None:
        """Raises ValueError for what is no length of time."""
        if self.expire_after.strip().lower() in ("", "0", "off", "never"):
            return None
        found = re.fullmatch(r"(\d{1,4}(?:\.\d+)?) ?([a-z]+)", self.expire_after.strip().lower())
        # A lone "m" could be months, and a wrong guess would delete everything.
        units = [u for u in _UNITS if found and found[2] != "m" and u.startswith(found[2])]
        if not (found and units and float(found[1])):
            raise ValueError("should be a number and s, min, h, d or w, such as 30d")
        return timedelta(**{units[0]: float(found[1])})


def _from_systemd(variable: str) -> Path | None:
    folder = os.environ.get(variable, "").partition(":")[0]
    return Path(folder) if folder else None
