"""ExLlamaV2's extension compiles with pip's toolkit and no GPU: `make check-cuda-build`."""

import inspect
import os
import re
import sys
from pathlib import Path

import pytest
from torch.utils import cpp_extension

from sessions.backends import cuda_toolkit
from sessions.backends.exllama import compiling, library
from tests.support.exllama_on_cpu import KERNELS


@pytest.fixture(scope="module")
def extension():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_toolkit, "system_toolkits", list)
        patch.setenv("TORCH_EXTENSIONS_DIR", str(Path(sys.prefix, "extensions")))
        patch.setenv("TORCH_CUDA_ARCH_LIST", os.environ.get("TORCH_CUDA_ARCH_LIST", "8.6"))
        assert compiling.missing_tool() is None
        return library.import_library().ext.ext_c


def test_it_compiles_and_imports_with_pips_toolkit(extension):
    assert Path(cpp_extension.CUDA_HOME).is_relative_to(sys.prefix)
    assert Path(extension.__file__).is_relative_to(Path(sys.prefix, "extensions"))


@pytest.mark.parametrize("name", KERNELS)
def test_a_stand_in_takes_the_arguments_of_the_real_kernel(extension, name):
    # pybind11 writes "rms_norm(arg0: torch.Tensor, ..., arg3: typing.SupportsFloat) -> None".
    real = re.findall(r"arg\d+: (?:\w+\.)*(?:Supports)?(\w+)", getattr(extension, name).__doc__)
    parameters = inspect.signature(KERNELS[name]).parameters.values()
    ours = [parameter.annotation.__name__ for parameter in parameters]
    assert [kind.lower() for kind in ours] == [kind.lower() for kind in real]
