"""Runs the real exllamav2 0.3.2 on a CPU, with stand-ins for its CUDA kernels and devices.

The loader, attention, caches and LoRA code are the library's own. It proves nothing about the
compile, EXL2 or GPTQ weights (fused kernels of their own), real flash-attn, several GPUs or speed.
Run as a module, it is the `sessions` command on these stand-ins.
"""

import sys
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from unittest.mock import patch

import torch
from torch import Tensor

_GROUP = 32  # Values of a quantised cache that share a scale.


def _read_tensor(path: str, offset: int, size: int, out: Tensor):
    with open(path, "rb") as file:  # noqa: PTH123
        file.seek(offset)
        if file.readinto(out.view(-1).view(torch.uint8).numpy().data) != size:
            raise EOFError(f"{path} is truncated")


def _rms_norm(x: Tensor, weight: Tensor, out: Tensor, eps: float):
    out.copy_(torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps))


def _softcap(x: Tensor, cap: float):
    x.copy_((x.float() / cap).tanh() * cap)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, eps: float):
    shift = None if bias.is_meta else bias.float()
    out.copy_(torch.nn.functional.layer_norm(x.float(), weight.shape, weight.float(), shift, eps))


def _head_norm(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, eps: float, rms: bool):
    norm = torch.nn.functional.rms_norm if rms else torch.nn.functional.layer_norm
    assert bias.is_meta
    out.copy_(norm(x.float(), x.shape[-1:], eps=eps) * weight)


def _rope(
    x: Tensor,
    sin: Tensor,
    cos: Tensor,
    past: int,
    heads: int,
    dim: int,
    offsets: Tensor,
    neox: bool,
):
    """Rotate `x` (batch, tokens, heads, dim) in place. A meta `offsets` means "none"."""
    positions = past + torch.arange(x.shape[1])[None]
    if not offsets.is_meta:
        positions = positions + offsets.view(-1, 1)
    sin, cos = (table[0, 0, positions, None].float() for table in (sin, cos))
    x = x[..., : sin.shape[-1]]
    if neox:
        low, high = x.float().chunk(2, dim=-1)
        turned = torch.cat((-high, low), dim=-1)
    else:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2).float()
    x.copy_(x * cos + turned * sin)


def _pack(plain, packed, scales, cells):
    """Round to the nearest of 8 or 4 bits, whichever the packed tensor has room for."""
    halves = packed.shape[-1] < plain.shape[-1]
    top, groups = 7 if halves else 127, plain[0, cells].float().unflatten(-1, (-1, _GROUP))
    scales[0, cells] = (groups.abs().amax(-1) / top).clamp(min=1e-4).half()
    levels = (groups / scales[0, cells][..., None]).round().clamp(-top, top).flatten(-2) + top
    packed[0, cells] = (levels[..., ::2] * 16 + levels[..., 1::2] if halves else levels).byte()


def _unpack(packed, plain, scales, cells):
    halves, levels = packed.shape[-1] < plain.shape[-1], packed[0, cells]
    if halves:
        levels = torch.stack((levels // 16, levels % 16), -1).flatten(-2)
    groups = (levels.float() - (7 if halves else 127)).unflatten(-1, (-1, _GROUP))
    plain[0, cells] = (groups * scales[0, cells][..., None]).flatten(-2).half()


def _convert_cache(
    convert,
    k_in: Tensor,
    k_out: Tensor,
    k_scales: Tensor,
    v_in: Tensor,
    v_out: Tensor,
    v_scales: Tensor,
    batch: int,
    offset: int,
    width: int,
    page: int,
    lengths: Tensor,
    table: Tensor,
    bits: int,
):
    """Stands in for `fp16_to_q_kv` and `q_to_fp16_kv`, whose arguments are laid out alike."""
    assert k_in.shape[:3] == k_out.shape[:3], "as the kernels check"
    cells = torch.arange(offset, offset + width)
    if page:
        spans = (
            torch.arange(n, n + width) if convert is _pack else torch.arange(n)
            for n in lengths.tolist()
        )
        cells = torch.cat(
            [row[at // page] * page + at % page for row, at in zip(table, spans, strict=True)]
        )
    convert(k_in, k_out, k_scales, cells)
    convert(v_in, v_out, v_scales, cells)


# `make check-cuda-build` compares their annotations with the real extension's signatures.
KERNELS = {
    "stloader_read": _read_tensor,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "head_norm": _head_norm,
    "rope_": _rope,
    "softcap_": _softcap,
    "fp16_to_q_kv": partial(_convert_cache, _pack),
    "q_to_fp16_kv": partial(_convert_cache, _unpack),
}


def _attend(q, k, v, scale, window_left):
    """Causal attention of one sequence, whose tensors are (tokens, heads, dim)."""
    positions = torch.arange(len(k))
    behind = positions[-len(q) :, None] - positions
    visible = (behind >= 0) & (behind <= (len(k) if window_left is None else window_left))
    heads_first = (t.transpose(0, 1).float() for t in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(
        *heads_first, visible, scale=scale, enable_gqa=True
    ).transpose(0, 1)


def _paged_attention(
    *,
    q,
    k,
    v,
    k_cache,
    v_cache,
    cache_seqlens,
    block_table,
    causal,
    softmax_scale,
    window_size=None,
):
    """Stands in for `flash_attn_with_kvcache`, without soft-capping.

    `q`, `k` and `v` are (batch, tokens, heads, dim), the caches (pages, page, heads, dim).
    When `k` is None the new tokens are in the cache already and `cache_seqlens` counts them.
    """
    assert causal and cache_seqlens.dtype == block_table.dtype == torch.int32
    page, count = k_cache.shape[1], q.shape[1]
    assert page % 256 == 0, "flash-attn needs pages of a multiple of 256 tokens"
    out = torch.empty_like(q)
    for row, cached in enumerate(cache_seqlens.tolist()):
        positions = torch.arange(cached if k is None else cached + count)
        pages, cells = block_table[row, positions // page].long(), positions % page
        if k is not None:
            k_cache[pages[cached:], cells[cached:]] = k[row]
            v_cache[pages[cached:], cells[cached:]] = v[row]
        keys, values = k_cache[pages, cells], v_cache[pages, cells]
        window_left = window_size[0] if window_size else None
        out[row] = _attend(q[row], keys, values, softmax_scale, window_left)
    return out


def _flash_attention(q, k, v, q_starts, k_starts, most_q, most_k, dropout, causal, debug, **named):
    """Stands in for torch's own FlashAttention kernel, behind the real operator's signature."""
    assert causal and not dropout

    def attend(q, k, v):
        assert len(q) <= most_q and len(k) <= most_k
        return _attend(q, k, v, named["scale"], named.get("window_size_left"))

    if q_starts is None:
        output = attend(q[0], k[0], v[0])[None]
    else:
        assert q_starts.dtype == k_starts.dtype == named["seqused_k"].dtype == torch.int32
        assert len(q_starts) == len(k_starts) == len(named["seqused_k"]) + 1
        cells = [slice(a, a + n) for a, n in zip(k_starts, named["seqused_k"], strict=False)]
        rows = q.tensor_split(q_starts[1:-1].tolist())
        output = torch.cat([attend(row, k[c], v[c]) for row, c in zip(rows, cells, strict=True)])
    return output.to(q.dtype).contiguous(), *[torch.empty(0)] * 4


@contextmanager
def flash_kernel():
    """Run forward passes inside this to use the flash kernel, as Ampere and newer cards do."""
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch("sessions.backends.exllama.flash._runs_on", lambda device: True),
    ):
        library.impl("_flash_attention_forward", _flash_attention, "CPU")
        yield


def _install():
    """Lasts for the life of the process. A kernel without a stand-in raises AttributeError."""
    if getattr(sys.modules.get("exllamav2_ext"), "rope_", None) is _rope:
        return
    assert "exllamav2" not in sys.modules, "the stand-ins must come before the library"
    extension = sys.modules["exllamav2_ext"] = ModuleType("exllamav2_ext")
    vars(extension).update(KERNELS)
    torch.cuda.synchronize = lambda device=None: None
    import exllamav2

    replacements = {
        "_torch_device": lambda index: "cpu",
        "safe_move_tensor": lambda tensor, device, non_blocking=False: tensor,
        "set_device_streams": lambda: None,
    }
    for name, module in list(sys.modules.items()):
        if name.startswith("exllamav2."):  # Each module holds its own reference.
            vars(module).update({k: f for k, f in replacements.items() if k in vars(module)})
    exllamav2.device.global_streams[0] = None  # Keeps the library from making a CUDA stream.
    exllamav2.attn.flash_attn_with_kvcache = _paged_attention
    exllamav2.attn.has_flash_attn_with_window = True


@contextmanager
def card(*, paged, capability=(8, 6)):
    """Load a back end inside this: torch then shows one card, with or without flash-attn."""
    _install()
    with (
        patch("torch.cuda.device_count", lambda: 1),
        patch("torch.cuda.init", lambda: None),
        patch("torch.cuda.get_arch_list", lambda: ["sm_75", "sm_80", "sm_120", "compute_120"]),
        patch("torch.cuda.get_device_capability", lambda index=None: capability),
        patch("exllamav2.attn.has_flash_attn_with_paged", paged),
    ):
        yield


if __name__ == "__main__":
    from sessions.cli import main

    with card(paged=True):
        main()
