"""Keeps a program such as `cp` from writing into a GGUF file while its model is loaded.

The file is mapped, so a write would change the weights, or end the service with SIGBUS. A Linux
file lease has the kernel hold up the writer, for up to 45 s, until the model is unloaded.
"""

import fcntl
import os
import signal
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path

from sessions.config.settings import ModelSettings
from sessions.errors import RetryableStartError
from sessions.model_files import gguf_names
from sessions.model_files.source import companions, present_model


class FileGuard:
    def __init__(self, settings: ModelSettings) -> None:
        """Call before the load. A missing file is left for the load to report."""
        self._leased: list[FileIO] = []
        self._stamps: dict[FileIO, tuple[int, int]] = {}
        with ExitStack() as files:
            with suppress(OSError):
                for source in settings.sources if settings.mmap else ():
                    for path in _gguf_files(source):
                        self._guard(files.enter_context(FileIO(path)))
            self.close = files.pop_all().close

    @property
    def is_wanted(self) -> bool:
        """Whether a writer waits for a file, or has changed it."""
        with suppress(OSError, ValueError):  # Another thread may have closed the files.
            leases = (fcntl.fcntl(file, fcntl.F_GETLEASE) for file in self._leased)
            return fcntl.F_UNLCK in leases or any(_stamp(f) != s for f, s in self._stamps.items())
        return False

    def _guard(self, file: FileIO) -> None:
        self._stamps[file] = _stamp(file)
        try:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # It is ignored, where SIGIO kills.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            self._leased.append(file)
        except BlockingIOError:
            if _is_local(file):
                raise RetryableStartError(f"Another program is writing {file.name}.") from None
        except OSError:  # Only a file's owner may take a lease.
            pass


def _gguf_files(model: str) -> list[Path]:
    if not (path := present_model(model, weights=True)):
        return []
    if path.is_dir():
        return [file for file in path.iterdir() if gguf_names.is_gguf(file.name)]
    firsts = [path, *companions(path)]
    return [file.with_name(part) for file in firsts for part in gguf_names.split_parts(file.name)]


def _is_local(file: FileIO) -> bool:
    """A network file system refuses leases for other reasons too. It has no block device."""
    return os.major(os.fstat(file.fileno()).st_dev) > 0


def _stamp(file: FileIO) -> tuple[int, int]:
    stat = os.fstat(file.fileno())
    return stat.st_size, stat.st_mtime_ns
