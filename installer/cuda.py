"""What a CUDA build needs: the driver's facts, and a toolkit from the system or from pip."""

import ctypes
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from installer.environment import Environment
from sessions.backends import cuda_toolkit

_PIP_VERSION = "13.0.2"  # Earlier major versions have no nvcc on PyPI.
COMPILER_EXTRAS = "nvcc,nvvm,crt,cccl"
_OLDEST_DRIVER, _OLDEST_CARD = 13000, 75
_CAPABILITY_ATTRIBUTES = (75, 76)  # Major and minor.


class Unusable(Exception):
    """Why there can be no CUDA build, and what to do."""


class Driver(NamedTuple):
    library: Path
    cuda_version: int
    """As 13000 for 13.0."""
    architectures: list[int]
    """Of the cards, as 86 for compute capability 8.6."""


def find_driver() -> Driver:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise Unusable("the driver's libcuda.so.1 is missing. Install it") from None

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        if status := cuda.cuInit(0) or cuda[function](ctypes.byref(answer), *arguments):
            raise Unusable(f"the driver fails with error {status}. Check it with nvidia-smi")
        return answer.value

    architectures = set()
    for index in range(ask("cuDeviceGetCount")):
        card = ask("cuDeviceGet", index)
        major, minor = (ask("cuDeviceGetAttribute", n, card) for n in _CAPABILITY_ATTRIBUTES)
        architectures.add(10 * major + minor)
    [library, *_] = re.findall(r" (/.*/libcuda\.so.*)", Path("/proc/self/maps").read_text())
    return Driver(Path(library), ask("cuDriverGetVersion"), sorted(architectures))


def toolkits(venv: Environment, driver: Driver) -> Iterator[list[str]]:
    """CMake's options for each toolkit to try. The system's may be too old, so pip's follows."""
    for toolkit in islice(cuda_toolkit.system_toolkits(), 1):
        yield _options(toolkit, driver)
    toolkit = _install_toolkit(venv, driver)
    yield [
        *_options(toolkit, driver),
        f"-DCMAKE_SHARED_LINKER_FLAGS=-Wl,-rpath,'{toolkit}/lib'",
        f"-DCUDA_cuda_driver_LIBRARY={driver.library}",
    ]


def _options(toolkit: Path, driver: Driver) -> list[str]:
    return [
        "-DGGML_CUDA=ON",
        f"-DCUDAToolkit_ROOT={toolkit}",
        f"-DCMAKE_CUDA_COMPILER={toolkit}/bin/nvcc",
        f"-DCMAKE_CUDA_ARCHITECTURES={';'.join(f'{n}-real' for n in driver.architectures)}",
    ]


def _install_toolkit(venv: Environment, driver: Driver) -> Path:
    if min(driver.architectures, default=0) < _OLDEST_CARD:
        raise Unusable("CUDA 13 does not support this card. Install a CUDA 12 toolkit")
    if driver.cuda_version < _OLDEST_DRIVER:
        raise Unusable("the driver is older than 580. Update it, or install a CUDA 12 toolkit")
    print("Installing NVIDIA's compiler and cuBLAS from pip.")
    version = venv.version_of("cuda-toolkit") or _PIP_VERSION  # torch may have pinned one.
    venv.install(f"cuda-toolkit[{COMPILER_EXTRAS},cudart,cublas,nvml]=={version}")
    [toolkit] = venv.folder.absolute().glob("lib/python*/site-packages/nvidia/cu13")
    # The wheels lack the names under which CMake and nvcc look for libraries.
    links = {library.with_suffix(""): library.name for library in toolkit.glob("lib/lib*.so.13")}
    for link, target in (links | {toolkit / "lib64": "lib"}).items():
        if not link.exists():
            link.symlink_to(target)
    return toolkit
