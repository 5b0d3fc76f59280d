"""Pictures that the tests draw, a scripted vision model, and projectors with random weights."""

from base64 import b64encode
from io import BytesIO

import gguf
import numpy as np
from PIL import Image, ImageDraw

from sessions.backends.base import Encoding
from sessions.pictures.decoding import described
from tests.support.tiny_gguf import TINY

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def drawn(colour="red", size=(64, 48), shape="ellipse", mode="RGB"):
    image = Image.new(mode, size, "white")
    width, height = size
    box = (width // 4, height // 2 - width // 4, width * 3 // 4, height // 2 + width // 4)
    getattr(ImageDraw.Draw(image), shape)(box, fill=colour)
    return image


def file_of(image, format="PNG", **options):
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def encoded(image, *format, **options):
    return b64encode(file_of(image, *format, **options)).decode()


def picture(*args, **options):
    return described(file_of(drawn(*args, **options)))


class ScriptedVision:
    """A tile of 40 cells for each 32 pixels of width, each in brackets."""

    def __init__(self):
        self.encoded = []

    def layout(self, width, height):
        return [b"[", 40, b"]"] * max(width // 32, 1)

    def encode(self, tile, read):
        assert described(read()) == tile.picture
        self.encoded.append(tile)
        return Encoding(np.float32(tile.cells)[:, None])


def write_projector(path, kind, text_width=TINY.width):
    """`qwen2vl_merger` takes any size and needs M-RoPE. `gemma3` has 16 cells, not causal."""
    width, patch, side = 32, 4, 64
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    numbers = {"embedding_length": width, "feed_forward_length": 2 * width, "block_count": 1}
    numbers |= {"projection_dim": text_width, "attention.head_count": 1}
    for name, number in (numbers | {"image_size": side, "patch_size": patch}).items():
        writer.add_uint32(f"clip.vision.{name}", number)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)
    layer = {f"attn_{name}": [width, width] for name in ("q", "k", "v", "out")}
    layer |= {"ffn_up": [2 * width, width], "ffn_down": [width, 2 * width]}
    layer |= {"ln1": [width], "ln2": [width]}
    biased = {f"v.blk.0.{name}": shape for name, shape in layer.items()} | {"v.post_ln": [width]}
    shapes = {"v.patch_embd.weight": [width, 3, patch, patch]}
    if kind == "gemma3":
        shapes["v.position_embd.weight"] = [(side // patch) ** 2, width]
        shapes["mm.input_projection.weight"] = [width, text_width]
        shapes["mm.soft_emb_norm.weight"] = [width]
    else:
        shapes["v.patch_embd.weight.1"] = shapes["v.patch_embd.weight"]
        biased |= {"mm.0": [4 * width, 4 * width], "mm.2": [text_width, 4 * width]}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    chance = np.random.default_rng(0)
    for name, shape in shapes.items():
        is_scale = len(shape) == 1 and name.endswith("weight")
        writer.add_tensor(name, 0.2 * chance.standard_normal(shape, np.float32) + is_scale)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
