"""Decides between our kernels and llama.cpp's. Ours are compiled and checked once, and cached.

The cache folder gets `kernels/KEY.so` and a verdict, `kernels/KEY.json`. The verdict is written
last and has the library's hash, so an interrupted build or a damaged file is never loaded.
"""

import hashlib
import json
import logging
import os
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sessions.backends.llama_cpp.kernels import build
from sessions.backends.llama_cpp.kernels.build import Unavailable
from sessions.backends.llama_cpp.kernels.catalogue import KERNELS
from sessions.backends.llama_cpp.kernels.instruction_sets import InstructionSet
from sessions.backends.llama_cpp.kernels.plugin import Plugin
from sessions.config.settings import ModelSettings
from sessions.plumbing.files import UNFINISHED, replacing

log = logging.getLogger(__name__)

# A failed build may be due to a busy machine or a full disk, so a later start tries again.
RETRY_SECONDS = 3600
_CHECK_SECONDS = 600

Faults = dict[str, str]
"""What is wrong with each kernel that failed the self-check, by its name."""


@dataclass(frozen=True)
class Kernels:
    """The kernels that one model uses."""

    name: str
    """Models with the same name here give the same results."""
    description: str
    plugin: Plugin | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Use them for the models that this thread loads or runs within the block."""
        if self.plugin:
            self.plugin.enable(True)
        try:
            yield
        finally:
            if self.plugin:
                self.plugin.enable(False)


_loaded: list[Kernels] = []  # At most one, which all models in the process share.
_loading = threading.Lock()


def choose(settings: ModelSettings) -> Kernels:
    """Our kernels if they are wanted and pass the self-check, and otherwise the stock ones."""
    try:
        if not settings.cpu_kernels:
            raise Unavailable("--no-cpu-kernels is set")
        with _loading:
            if not _loaded:
                target = build.instruction_set()
                build.check_llama_cpp()
                _loaded.append(_load(target, *checked_library(build_folder(settings), target)))
        return _loaded[0]
    except Unavailable as reason:
        return Kernels("stock", f"llama.cpp's own, as {reason}")
    except OSError as error:
        return Kernels("stock", f"llama.cpp's own, as ours cannot be built or loaded ({error})")


def _load(target: InstructionSet, library: Path, faults: Faults) -> Kernels:
    passed = [kernel for kernel in KERNELS if kernel.name not in faults]
    name = ", ".join([target.name, *(kernel.name for kernel in passed)])
    description = f"ours, for {target.name}"
    for kernel, fault in faults.items():
        description += f"; not the {kernel} kernel, which {fault}"
    return Kernels(name, description, Plugin(library, passed))


def build_folder(settings: ModelSettings) -> Path:
    return settings.cache_folder / "kernels"


def checked_library(folder: Path, target: InstructionSet) -> tuple[Path, Faults]:
    """The library is first built and checked, unless a verdict on it is cached."""
    library = folder / f"{build.build_key(target)}.so"
    if (faults := _cached_faults(library)) is None:
        from filelock import FileLock

        build.find_compiler()  # Its absence is not cached, so that installing one helps at once.
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        _check_ownership(folder)
        with FileLock(folder / "lock"):
            if (faults := _cached_faults(library)) is None:
                faults = _build_and_check(library, target)
    _check_ownership(folder)
    return library, faults


def _cached_faults(library: Path) -> Faults | None:
    """None if there is no usable verdict. A recent failure of the build is raised again."""
    record = library.with_suffix(".json")
    with suppress(OSError, ValueError, KeyError, TypeError):
        verdict = json.loads(record.read_text())
        is_recent = 0 <= time.time() - record.stat().st_mtime < RETRY_SECONDS
        if "failure" in verdict and is_recent:
            raise Unavailable(verdict["failure"])
        if verdict["sha256"] == _sha256(library):
            return dict(verdict["faults"])
    return None


def _build_and_check(library: Path, target: InstructionSet) -> Faults:
    log.info("Compiling and checking the CPU kernels, once.")
    record = library.with_suffix(".json")
    # The compiler of a killed start may still be writing, so each start has its own file.
    for abandoned in library.parent.glob(f"*{UNFINISHED}"):
        abandoned.unlink()
    try:
        with replacing(library) as partial:
            build.compile_library(partial, target)
            command = build.program("self_check", str(partial))
            faults: Faults = json.loads(build.run_step("checking ours", command, _CHECK_SECONDS))
            partial.chmod(0o755)
    except Unavailable as failure:
        record.write_text(json.dumps({"failure": str(failure)}))
        raise
    record.write_text(json.dumps({"sha256": _sha256(library), "faults": faults}))
    return faults


def _check_ownership(folder: Path) -> None:
    """Whoever can write to the folder could run code in this process."""
    status = folder.stat()
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise Unavailable(f"another user can write to {folder}")


def _sha256(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
