"""GGUF models with random weights, which run llama.cpp's real cache code for an architecture.

`qwen35` is a hybrid, whose recurrent layers cannot be rewound. `gemma3` has a sliding window,
and so has `gemma4`, whose MTP head is `gemma4-assistant`. `llama` has neither.
"""

from dataclasses import dataclass, replace

import gguf
import numpy as np

TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{{ m.content.split('</think>')[-1].strip() + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}"
    "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)
"""Opens a thought and leaves it out of the history, as Qwen3.5's template does."""

_CONTROL = ["<|im_start|>", "<|im_end|>"]
_ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


@dataclass(frozen=True)
class Shape:
    """A model's dimensions. The defaults are tiny."""

    layers: int = 6
    width: int = 64
    feed_forward: int = 128
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 32
    sliding_window: int = 128
    full_attention_interval: int = 3
    recurrent_heads: int = 2
    state_size: int = 32
    experts: int = 0
    """For `llama`. Each token uses all but one, and at most 8."""
    mtp_layers: int = 0
    """For `qwen35`. They are counted, but have weights only with `has_head`."""
    has_head: bool = False
    has_trunk: bool = True
    target_width: int = 0
    """For `gemma4-assistant`."""
    long_rope_from: int = 0
    """For `llama`: the context beyond which LongRoPE has other factors."""


TINY = Shape()


def write_gguf(
    path,
    architecture,
    template=TEMPLATE,
    shape=TINY,
    vocabulary=None,
    q8=False,
    pooling=None,
    matrices=None,
):
    """Write a model and return `path`. A token is a byte, unless `vocabulary` is a GGUF file.

    `matrices(name, dimensions)` gives a matrix's data and its quantised type, if any.
    """
    writer = gguf.GGUFWriter(path, architecture)
    add_hyperparameters(writer, architecture, shape)
    if pooling:
        writer.add_pooling_type(pooling)
    size = _copy_tokenizer(writer, vocabulary) if vocabulary else add_byte_tokenizer(writer)
    writer.add_chat_template(template)
    if shape.long_rope_from:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
        writer.add_rope_scaling_orig_ctx_len(shape.long_rope_from)
        for name, factor in (("short", 1), ("long", 8)):
            factors = np.full(shape.head_size // 2, factor, np.float32)
            writer.add_tensor(f"rope_factors_{name}.weight", factors)
    chance = np.random.default_rng(0)
    for name, dimensions in tensor_shapes(architecture, shape, size).items():
        if matrices and len(dimensions) == 2 and "conv1d" not in name:
            data, kind = matrices(name, dimensions)
            writer.add_tensor(name, data, raw_dtype=kind)
            continue
        if len(dimensions) == 1:
            values = chance.uniform(0.7, 1.3, dimensions).astype(np.float32)
        else:
            values = chance.standard_normal(dimensions, np.float32) * (1.2 / shape.width**0.5)
        if name.endswith("ssm_a"):
            values *= -0.01  # A slow decay, so that a wrong recurrent state shows in the logits.
        if matrices and "norm" in name:
            values[:] = 1
        if q8 and values.ndim == 2 and "conv1d" not in name:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_with_head(folder, architecture, shape=TINY):
    """Qwen's head is in the model's file, and Gemma's beside it. Returns the model's path."""
    folder.mkdir(exist_ok=True)
    if architecture == "qwen35":
        shape = replace(shape, mtp_layers=1, has_head=True)
    else:
        own = replace(shape, layers=2, width=shape.width // 2, target_width=shape.width)
        write_gguf(folder / "mtp-model.gguf", "gemma4-assistant", shape=own)
    return write_gguf(folder / "model.gguf", architecture, shape=shape)


def tensor_shapes(architecture, shape, vocabulary):
    tensors = {"token_embd": [vocabulary, shape.width], "output": [vocabulary, shape.width]}
    tensors["output_norm"] = [shape.width]
    if architecture.startswith("gemma4"):
        tensors["rope_freqs"] = [shape.head_size // 2]
    if architecture == "gemma4-assistant":
        del tensors["output"]
        tensors["nextn.pre_projection"] = [shape.width, 2 * shape.target_width]
        tensors["nextn.post_projection"] = [shape.target_width, shape.width]
    for layer in range(0 if shape.has_trunk else shape.layers, shape.layers + shape.has_head):
        for name, dimensions in _layer_tensors(architecture, shape, layer).items():
            tensors[f"blk.{layer}.{name}"] = dimensions
    return {
        name if name.endswith(("ssm_a", ".bias")) else f"{name}.weight": dimensions
        for name, dimensions in tensors.items()
    }


def add_hyperparameters(writer, architecture, shape):
    numbers = {
        "context_length": 32768,
        "embedding_length": shape.width,
        "feed_forward_length": shape.feed_forward,
        "block_count": shape.layers + shape.mtp_layers,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "rope.dimension_count": 32 if architecture == "qwen35" else shape.head_size,
    }
    if architecture == "qwen35":
        numbers |= {
            "nextn_predict_layers": shape.mtp_layers,
            "ssm.conv_kernel": 4,
            "ssm.inner_size": shape.recurrent_heads * shape.state_size,
            "ssm.state_size": shape.state_size,
            "ssm.time_step_rank": shape.recurrent_heads,
            "ssm.group_count": shape.recurrent_heads,
            "full_attention_interval": shape.full_attention_interval,
        }
        writer.add_array("qwen35.rope.dimension_sections", [6, 5, 5, 0])
    elif architecture == "gemma3":
        numbers["attention.sliding_window"] = shape.sliding_window
    elif architecture.startswith("gemma4"):
        numbers |= {
            "attention.sliding_window": shape.sliding_window,
            "attention.key_length_swa": shape.head_size,
            "attention.value_length_swa": shape.head_size,
            "embedding_length_per_layer_input": 0,
        }
        if shape.target_width:
            numbers["embedding_length_out"] = shape.target_width
            numbers["nextn_predict_layers"] = shape.layers
        writer.add_sliding_window_pattern([n % 2 == 0 for n in range(shape.layers)])
    elif shape.experts:
        numbers |= {"expert_count": shape.experts, "expert_used_count": min(shape.experts - 1, 8)}
    for key, value in numbers.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)


def _layer_tensors(architecture, shape, layer):
    width = shape.width
    tensors = {
        "attn_norm": [width],
        "ffn_norm" if architecture == "llama" else "post_attention_norm": [width],
        "ffn_gate": [shape.feed_forward, width],
        "ffn_up": [shape.feed_forward, width],
        "ffn_down": [width, shape.feed_forward],
    }
    if shape.experts:
        for name in ("ffn_gate", "ffn_up", "ffn_down"):
            tensors[f"{name}_exps"] = [shape.experts, *tensors.pop(name)]
        tensors["ffn_gate_inp"] = [shape.experts, width]
    if layer == shape.layers:
        tensors |= {"nextn.eh_proj": [width, 2 * width], "nextn.enorm": [width]}
        tensors["nextn.hnorm"] = [width]
    elif architecture == "qwen35" and (layer + 1) % shape.full_attention_interval:
        heads = shape.recurrent_heads
        inner = heads * shape.state_size
        return tensors | {
            "attn_qkv": [3 * inner, width],
            "attn_gate": [inner, width],
            "ssm_conv1d": [3 * inner, 4],
            "ssm_dt.bias": [heads],
            "ssm_a": [heads],
            "ssm_beta": [heads, width],
            "ssm_alpha": [heads, width],
            "ssm_norm": [shape.state_size],
            "ssm_out": [width, inner],
        }
    queries = shape.heads * shape.head_size
    keys = shape.kv_heads * shape.head_size
    tensors |= {
        "attn_q": [2 * queries if architecture == "qwen35" else queries, width],  # With a gate.
        "attn_k": [keys, width],
        "attn_v": [keys, width],
        "attn_output": [width, queries],
    }
    if architecture != "llama":
        tensors |= {"attn_q_norm": [shape.head_size], "attn_k_norm": [shape.head_size]}
    if architecture.startswith("gemma"):
        tensors |= {"ffn_norm": [width], "post_ffw_norm": [width]}
    if architecture == "gemma4-assistant":
        tensors["layer_output_scale"] = [1]
        del tensors["attn_k"], tensors["attn_v"], tensors["attn_k_norm"]
    return tensors


def add_byte_tokenizer(writer):
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    plain = [chr(byte if byte in printable else next(others)) for byte in range(256)]
    newline = plain[ord("\n")]
    plain.append(newline * 2)
    kind = gguf.TokenType
    tokens = _CONTROL + _ADDED + plain
    types = [kind.CONTROL] * len(_CONTROL) + [kind.USER_DEFINED] * len(_ADDED)
    types += [kind.NORMAL] * len(plain)
    return _add_tokenizer(writer, "qwen2", tokens, types, [f"{newline} {newline}"])


def _copy_tokenizer(writer, path):
    """Copy a byte-level BPE vocabulary that has ChatML's tokens, and add the missing tags."""
    fields = gguf.GGUFReader(path).fields
    pre, tokens, types, merges = (
        fields[f"tokenizer.ggml.{name}"].contents()
        for name in ("pre", "tokens", "token_type", "merges")
    )
    missing = [tag for tag in _ADDED if tag not in tokens]
    types += [gguf.TokenType.USER_DEFINED] * len(missing)
    return _add_tokenizer(writer, pre, tokens + missing, types, merges)


def _add_tokenizer(writer, pre, tokens, types, merges):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for kind in types])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(tokens.index("<|im_start|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    return len(tokens)
