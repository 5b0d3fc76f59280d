"""Writes GPTQ and EXL2 copies of a checkpoint.

Each function also rounds the source's weights in place, to the values that the copy stands for.
Plain transformers on the source is then an exact oracle for the copy.
"""

import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import PROJECTIONS, edit_json

SIZES = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512, "initializer_range": 0.06}
"""Options of `build_model`. ExLlamaV2's quantiser needs sizes that are multiples of 32."""

_GPTQ_GROUP = 32
_GPTQ_ZERO = 8


def to_gptq(source, folder, *, act_order=False):
    """4 bits, rounded to the nearest level. With `act_order`, a group's channels are scattered."""
    generator = torch.Generator().manual_seed(0)

    def quantise(name, weight):
        inputs = weight.shape[1]
        order = torch.randperm(inputs, generator=generator) if act_order else torch.arange(inputs)
        groups = order.argsort() // _GPTQ_GROUP
        scales = (weight.T[order].unflatten(0, (-1, _GPTQ_GROUP)).abs().amax(1) / 7).half()
        levels = (weight.T / scales[groups]).round().clamp(-7, 7)
        # The format stores each zero point minus one.
        zeros = torch.full(scales.shape, _GPTQ_ZERO - 1)
        tensors = {
            f"{name}.qweight": _pack_nibbles(levels + _GPTQ_ZERO),
            f"{name}.qzeros": _pack_nibbles(zeros.T).T,
            f"{name}.scales": scales,
            f"{name}.g_idx": groups.int(),
        }
        return tensors, (levels * scales[groups]).T

    stated = {"quant_method": "gptq", "bits": 4, "group_size": _GPTQ_GROUP, "desc_act": act_order}
    return _write(source, folder, PROJECTIONS, quantise, stated)


def to_exl2(source, folder):
    """Mixed 6 and 4 bits, the head included, from ExLlamaV2's own quantiser. It needs a GPU."""
    from sessions.backends.exllama.library import import_library

    import_library()
    from exllamav2.conversion.adaptivegptq import AdaptiveGPTQ
    from exllamav2.conversion.qparams import QParams

    params = QParams(32, [6, 4], [0.25, 0.75], 4)
    generator = torch.Generator().manual_seed(0)

    @torch.inference_mode()
    def quantise(name, weight):
        quantiser = AdaptiveGPTQ(SimpleNamespace(weight=weight.half().cuda(), bias=None))
        # Calibration inputs of uneven size, by which the quantiser reorders the channels.
        quantiser.add_batch(torch.rand(weight.shape[1], generator=generator).add(0.5).diag())
        quantiser.prepare()
        quantiser.configure(params.group_size, params.bits, params.bits_prop, params.scale_bits)
        quantiser.quantize(keep_qweight=True)
        return quantiser.pack(name, params), quantiser.quant[quantiser.invperm].T

    return _write(source, folder, [*PROJECTIONS, "lm_head"], quantise, {"quant_method": "exl2"})


def _pack_nibbles(levels):
    """Eight rows of 4-bit values go into one row of int32, the first in the lowest bits."""
    rows = levels.int().unflatten(0, (-1, 8))
    return sum(rows[:, n] << 4 * n for n in range(8))


def _write(source, folder, modules, quantise, stated):
    shutil.copytree(source, folder)
    plain = load_file(source / "model.safetensors")
    packed = {}
    for key, weight in plain.items():
        if key.endswith(tuple(f"{module}.weight" for module in modules)) and "vision" not in key:
            tensors, rounded = quantise(key.removesuffix(".weight"), weight.float())
            packed |= {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
            plain[key] = rounded.float().cpu().contiguous()
        else:
            packed[key] = weight.half()
    save_file(plain, source / "model.safetensors", {"format": "pt"})
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=stated)
    return folder
