"""Finds CUDA toolkits. The installer uses this too, so it imports only the standard library."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

_USUAL_FOLDER = Path("/usr/local/cuda")


def from_environment() -> Path | None:
    """The toolkit that CUDA_HOME, CUDA_PATH or PATH leads to."""
    if stated := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(stated).absolute()
    nvcc = shutil.which("nvcc")
    return Path(nvcc).resolve().parent.parent if nvcc else None


def system_toolkits() -> Iterator[Path]:
    return _with_compiler(filter(None, [from_environment(), _USUAL_FOLDER]))


def matching(cuda_version: str) -> Path | None:
    """A toolkit that can compile for a torch of `cuda_version`: the system's, or else pip's."""
    major = cuda_version.partition(".")[0]
    from_pip = _with_compiler(Path(folder, "nvidia", f"cu{major}") for folder in sys.path)
    for toolkit in (*system_toolkits(), *from_pip):
        # A compiler may be installed without the libraries, whose headers torch's include.
        if (toolkit / "include/cublas_v2.h").is_file() and _major_version(toolkit) == major:
            return toolkit
    return None


def _with_compiler(folders: Iterable[Path]) -> Iterator[Path]:
    return (folder for folder in folders if os.access(folder / "bin/nvcc", os.X_OK))


def _major_version(toolkit: Path) -> str | None:
    try:
        result = subprocess.run([toolkit / "bin/nvcc", "--version"], capture_output=True, text=True)
    except OSError:
        return None
    release = re.search(r"release (\d+)\.", result.stdout)
    return release[1] if release else None
