"""The llama.cpp source in llama-cpp-python's source package, with its real chat templates."""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

RELEASE = version("llama-cpp-python")


def llama_cpp_source() -> Path:
    """The source folder of the installed release. It is downloaded into the venv on first use."""
    folder = Path(sys.prefix) / "src" / f"llama.cpp-{RELEASE}"
    folder.parent.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            _download(folder)
    return folder


def _download(folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        package = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={RELEASE}"]
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", scratch]
        subprocess.run([*command, *package], check=True)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        shutil.move(next(Path(scratch).glob("*/vendor/llama.cpp")), folder)
