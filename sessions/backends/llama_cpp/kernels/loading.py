"""Decides between our kernels and llama.cpp's. Ours are compiled and checked once, and cached.

The cache folder gets `kernels/KEY.so` and a verdict, `kernels/KEY.json`. The verdict is written
last and has the library's hash, so an interrupted build or a damaged file is never loaded.
"""

import hashlib
import json
import logging
import os
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sessions.backends.llama_cpp.kernels import build
from sessions.backends.llama_cpp.kernels.build import InstructionSet, Unavailable
from sessions.backends.llama_cpp.kernels.plugin import Plugin
from sessions.config.settings import ModelSettings

log = logging.getLogger(__name__)

# A failure may be due to a busy machine or a full disk, so a later start tries again.
RETRY_SECONDS = 3600
_CHECK_SECONDS = 120
# The child must find this same package, however this process found it.
_SELF_CHECK = (
    f"import sys; sys.path[:] = sys.argv[2:]; import {__package__}.self_check as c; c.main()"
)


@dataclass(frozen=True)
class Kernels:
    """The kernels that one model uses."""

    name: str
    description: str
    plugin: Plugin | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Use them for the forward passes that this thread runs within the block."""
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
                plugin = Plugin(checked_library(build_folder(settings), target))
                _loaded.append(Kernels(target.name, f"ours, for {target.name}", plugin))
        return _loaded[0]
    except Unavailable as reason:
        return Kernels("stock", f"llama.cpp's own, as {reason}")
    except OSError as error:
        return Kernels("stock", f"llama.cpp's own, as ours cannot be built or loaded ({error})")


def build_folder(settings: ModelSettings) -> Path:
    return settings.cache_folder / "kernels"


def checked_library(folder: Path, target: InstructionSet) -> Path:
    """The library, which is first built and checked unless a verdict on it is cached."""
    library = folder / f"{build.build_key(target)}.so"
    if not _has_passed(library):
        from filelock import FileLock

        build.find_compiler()  # Its absence is not cached, so that installing one helps at once.
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        _check_ownership(folder)
        with FileLock(folder / "lock"):
            if not _has_passed(library):
                _build_and_check(library, target)
    _check_ownership(folder)
    return library


def _has_passed(library: Path) -> bool:
    """False if there is no usable verdict. A recent failure is raised again."""
    record = library.with_suffix(".json")
    with suppress(OSError, ValueError, KeyError, TypeError):
        verdict = json.loads(record.read_text())
        if "failure" not in verdict:
            return bool(verdict["sha256"] == _sha256(library))
        if 0 <= time.time() - record.stat().st_mtime < RETRY_SECONDS:
            raise Unavailable(verdict["failure"])
    return False


def _build_and_check(library: Path, target: InstructionSet) -> None:
    log.info("Compiling and checking the CPU kernels, once.")
    record = library.with_suffix(".json")
    # The compiler of a killed start may still be writing, so each start has its own file.
    for abandoned in library.parent.glob("*.partial"):
        abandoned.unlink()
    partial = library.with_suffix(f".{os.getpid()}.partial")
    try:
        build.compile_library(partial, target.flags)
        # In another process, which may crash.
        command = [sys.executable, "-c", _SELF_CHECK, str(partial), *sys.path]
        build.run_step("the self-check of ours", command, _CHECK_SECONDS)
        partial.chmod(0o755)
        partial.replace(library)
    except Unavailable as failure:
        record.write_text(json.dumps({"failure": str(failure)}))
        raise
    finally:
        partial.unlink(missing_ok=True)
    record.write_text(json.dumps({"sha256": _sha256(library)}))


def _check_ownership(folder: Path) -> None:
    """Whoever can write to the folder could run code in this process."""
    status = folder.stat()
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise Unavailable(f"another user can write to {folder}")


def _sha256(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
