"""Helpers for the back ends that run on torch: finding a GPU, errors, and saving KV caches."""

import re
from collections.abc import Mapping

import safetensors.torch
import torch
from safetensors import SafetensorError

from sessions.backends import hardware
from sessions.config.settings import ModelSettings
from sessions.errors import StartError


def configure_torch(settings: ModelSettings) -> None:
    """These settings hold for the whole process."""
    torch.set_num_threads(settings.threads or hardware.usable_cores())
    # cuDNN's attention plans anew for each length of the KV cache, and so for every token.
    torch.backends.cuda.enable_cudnn_sdp(False)


def cuda_problem() -> str | None:
    """Why torch cannot use a GPU and what to do about it, or None if it can."""
    if torch.cuda.device_count():
        return _card_problem()
    if torch.version.cuda is None:
        release = torch.__version__.split("+")[0]
        return f"torch {release} was built without CUDA; install its CUDA build (see pytorch.org)"
    return "torch finds no CUDA device; check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"


def _card_problem() -> str | None:
    """torch counts cards through NVML, which also lists those that CUDA cannot use."""
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
        targets = torch.cuda.get_arch_list()
        cards = [torch.cuda.get_device_capability(n) for n in range(torch.cuda.device_count())]
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        reason = one_line(error).partition(". ")[0]
        return (
            f"torch cannot start CUDA {torch.version.cuda} ({reason}); "
            "update the NVIDIA driver, or install a torch for an older CUDA (see pytorch.org)"
        )
    for index, (major, minor) in enumerate(cards):
        if targets and not any(_runs_on(target, major, minor) for target in targets):
            return (
                f"torch has no kernels for GPU {index}, of compute capability {major}.{minor}; "
                "install a torch that has (see pytorch.org), or hide it with CUDA_VISIBLE_DEVICES"
            )
    return None


def _runs_on(target: str, major: int, minor: int) -> bool:
    """Machine code (sm_86) runs within its major version, and PTX (compute_86) on any later GPU."""
    parts = re.match(r"(sm|compute)_(\d+)(\d)", target)
    if not parts:  # Not one of NVIDIA's, so we cannot tell.
        return True
    is_new_enough = (major, minor) >= (int(parts[2]), int(parts[3]))
    return is_new_enough and (parts[1] == "compute" or major == int(parts[2]))


def gpu_names() -> list[str]:
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards]


def video_memory_in_use() -> int:
    """By this process's tensors, on all cards. This does not start CUDA."""
    return sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))


def free_video_memory() -> int:
    return sum(torch.cuda.mem_get_info(card)[0] for card in range(torch.cuda.device_count()))


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "Insufficient VRAM", "Insufficient space", "dispatched on the CPU")
    return isinstance(error, torch.OutOfMemoryError) or any(p in str(error) for p in phrases)


def too_little_memory(settings: ModelSettings, advice: str) -> StartError:
    return StartError(
        f"There is too little video memory for {settings.model} and {settings.slots} slots. "
        f"Lower --length or --slots, {advice}, or use a smaller model."
    )


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__


def pack(tensors: Mapping[str, torch.Tensor]) -> memoryview:
    """Serialise a KV cache as safetensors, which unlike pickle runs no code when loaded."""
    copies = {
        name: t.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, t in tensors.items()
    }
    return memoryview(safetensors.torch.save(copies))


def with_suffix(state: memoryview, suffix: bytes) -> memoryview:
    return memoryview(b"".join([state, suffix])) if suffix else state


def unpack(state: memoryview) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load(bytes(state))
    except SafetensorError as error:
        raise ValueError(f"the saved KV cache is damaged: {error}") from None


def restore(views: Mapping[str, torch.Tensor], saved: Mapping[str, torch.Tensor]) -> None:
    """Copy saved tensors into `views`, which are the matching slices of a KV cache."""
    layouts = [{name: (t.shape, t.dtype) for name, t in each.items()} for each in (views, saved)]
    if layouts[0] != layouts[1]:
        raise ValueError("the saved KV cache has another layout")
    for name, view in views.items():
        view.copy_(saved[name])
