"""The list of kernels. Each is compiled, checked and used or left out on its own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kernel:
    family: str
    """Kernels of one family have one source."""
    type_name: str
    """ggml's name for the type of the weights, the KV cache or the state."""
    ops: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"{self.type_name} {self.family}"

    def symbol(self, function: str) -> str:
        return f"{function} {self.name}".replace(" ", "_")


WEIGHT_TYPES = ("Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "MXFP4")
CACHE_TYPES = ("F16", "Q8_0")

KERNELS = (
    *(Kernel("product", name, ("MUL_MAT", "MUL_MAT_ID")) for name in WEIGHT_TYPES),
    *(Kernel("attention", name, ("FLASH_ATTN_EXT",)) for name in CACHE_TYPES),
    Kernel("delta rule", "F32", ("GATED_DELTA_NET",)),
    Kernel("convolution", "F32", ("SSM_CONV",)),
    Kernel("gather", "F32", ("GET_ROWS",)),
    Kernel("weighting", "F32", ("MUL",)),
)
