"""Erasing the KV cache files of a model that is not loaded, which goes by their names alone."""

from pathlib import Path

from sessions.engine.base import CacheOwner, Erasure
from sessions.engine.kv_cache.disk import delete_file, named_holder


class CacheFiles:
    """Stands in for an unloaded engine. It cannot truncate a file, so it deletes it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def cached_revisions(self) -> set[tuple[str, str]]:
        return {holder for holder in self._holders().values() if holder[0]}

    def erase(self, erasure: Erasure) -> None:
        for path, (user, revision) in self._holders().items():
            if user == erasure.user and revision in erasure.outdated:
                delete_file(path)

    def forget(self, cache_owner: CacheOwner) -> None:
        for path in self._folder.glob(f"*-{cache_owner.conversation}*.state"):
            delete_file(path)

    def delete_unfinished(self) -> None:
        """Delete the half-written files of a crash, whose names do not say whose text they have."""
        for path in self._folder.glob("*.partial"):
            delete_file(path)

    def _holders(self) -> dict[Path, tuple[str, str]]:
        return {path: named_holder(path) for path in self._folder.glob("*.state")}


def cache_folders(default_folder: Path) -> list[Path]:
    """The folders of all of a service's models. Each name starts with that of `default_folder`."""
    return list(default_folder.parent.glob(f"{default_folder.name}*"))
