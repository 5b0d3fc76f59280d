"""The names of KV cache files, and erasing by those names alone.

A file is named after its cache key, the first conversation that still holds its text, and that
conversation's revision.
"""

import logging
import os
from collections.abc import Collection
from pathlib import Path

from sessions.engine.base import CacheOwner
from sessions.engine.kv_cache.prefix_index import CacheEntry
from sessions.hashing import digest
from sessions.plumbing.files import UNFINISHED

log = logging.getLogger(__name__)

_FINISHED = ".state"


class CacheFiles:
    """One model's folder. For erasure, it stands in for an engine that is not loaded."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path_for(self, entry: CacheEntry) -> Path:
        key = digest(entry.key.namespace + entry.key.packed)
        conversation, revision = next(p for p in entry.conversations.items() if p[1] is not None)
        return self.folder / f"{key}-{conversation}-{revision}{_FINISHED}"

    def path_to_write(self) -> Path:
        return self.folder / f"{os.getpid()}{UNFINISHED}"

    def finished(self) -> dict[Path, tuple[str, str]]:
        """Each file with its conversation and revision."""
        names = {path: path.stem.partition("-")[2] for path in self.folder.glob(f"*{_FINISHED}")}
        return {path: name.partition("-")[::2] for path, name in names.items()}

    def unfinished(self) -> list[Path]:
        return list(self.folder.glob(f"*{UNFINISHED}"))

    def delete_unfinished(self) -> None:
        """The half-written files of a crash have no name that says whose text they hold."""
        for path in self.unfinished():
            delete_file(path)

    def cached_revisions(self) -> set[str]:
        return {revision for _, revision in self.finished().values()}

    def erase(self, outdated: Collection[str]) -> None:
        for path, (_, revision) in self.finished().items():
            if revision in outdated:
                delete_file(path)

    def forget(self, cache_owner: CacheOwner) -> None:
        for path in self.folder.glob(f"*-{cache_owner.conversation}-*{_FINISHED}"):
            delete_file(path)


def further_folder(default_folder: Path, model_name: str) -> Path:
    """The folder of a model that is not the default."""
    return default_folder.with_name(f"{default_folder.name}-{digest(model_name.casefold())[:12]}")


def files_of_all_models(default_folder: Path) -> list[CacheFiles]:
    return [*map(CacheFiles, default_folder.parent.glob(f"{default_folder.name}*"))]


def delete_file(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        log.warning("Cannot delete %s, which may have deleted text: %s.", path, error.strerror)
