"""The compiled kernels, once they are loaded into this process."""

import ctypes
from collections.abc import Iterable
from pathlib import Path

from sessions.backends.llama_cpp.kernels import ggml
from sessions.backends.llama_cpp.kernels.catalogue import Kernel


class Plugin:
    """Loading cannot be undone, but the kernels run only for threads that enable them."""

    def __init__(self, library: Path, kernels: Iterable[Kernel]) -> None:
        self._library = ctypes.CDLL(str(library.absolute()))
        self._library.kernels_accepted_ops.restype = ctypes.c_int64
        for kernel in kernels:
            plan, run = (self._library[kernel.symbol(name)] for name in ("plan", "run"))
            for op in kernel.ops:
                self._library.kernels_add(ggml.op_code(op), plan, run)
        self._library.kernels_install()

    def enable(self, enable: bool) -> None:
        """Choose between these and the stock kernels, for the graphs that this thread runs."""
        self._library.kernels_enable(ctypes.c_bool(enable))

    def accepted_ops(self) -> int:
        """How many ops of this thread's graphs the kernels have taken."""
        return int(self._library.kernels_accepted_ops())
