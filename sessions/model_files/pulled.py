"""The list of pulled models: a small file for each in the data folder, which the service watches.

The weights are in the hub's cache, as those of `--model` are.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from sessions.errors import StartError
from sessions.hashing import digest
from sessions.plumbing.files import replacing

_LOCK_SECONDS = 1  # The service holds a lock for a moment, to see whether a pull is running.


class Pulled(NamedTuple):
    name: str
    source: str
    """Its id on the hub."""
    path: str | None = None
    """None until its first download is complete."""
    percent: int = 0
    blobs: Sequence[str] = ()
    """Those of an unfinished download."""
    error: str = ""


class PulledModels:
    def __init__(self, data_folder: Path) -> None:
        self._folder = data_folder / "pulled"

    def __iter__(self) -> Iterator[Pulled]:
        found = []
        for file in self._folder.glob("*.json"):
            with suppress(OSError, ValueError, TypeError):  # It may just have been removed.
                found.append(Pulled(**json.loads(file.read_bytes())))
        return iter(sorted(found, key=lambda each: each.name))

    def paths(self) -> dict[str, str]:
        """Of the complete models, by name."""
        return {each.name: each.path for each in self if each.path}

    def find(self, name_or_source: str) -> Pulled | None:
        wanted = name_or_source.strip().casefold()
        return next((p for p in self if wanted in (p.name.casefold(), p.source.casefold())), None)

    def write(self, model: Pulled) -> None:
        with replacing(self._file(model.name)) as partial:
            partial.touch(mode=0o600)
            partial.write_text(json.dumps(model._asdict()))

    def remove(self, name: str) -> None:
        self._file(name).unlink(missing_ok=True)

    @contextmanager
    def changing(self, name: str) -> Iterator[None]:
        """Held during a pull or a removal."""
        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            held = self._lock(name).acquire(timeout=_LOCK_SECONDS)
        except Timeout:
            raise StartError(f"{name} is being pulled. Wait for that, or interrupt it.") from None
        with held:
            yield

    def is_changing(self, name: str) -> bool:
        with suppress(Timeout, OSError), self._lock(name).acquire(blocking=False):
            return False
        return True

    def _file(self, name: str) -> Path:
        return self._folder / f"{digest(name.casefold())}.json"

    def _lock(self, name: str) -> FileLock:
        return FileLock(self._file(name).with_suffix(".lock"))
