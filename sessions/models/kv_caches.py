"""The KV caches of all models, loaded or not."""

import shutil
from contextlib import suppress
from pathlib import Path

from sessions.engine.base import CacheOwner, Engine
from sessions.engine.kv_cache.files import CacheFiles, files_of_all_models
from sessions.models.pool import Pool
from sessions.plumbing.files import replacing


class KvCaches:
    def __init__(self, pool: Pool, default_folder: Path) -> None:
        self._pool = pool
        self._default_folder = default_folder

    def keepers(self) -> list[Engine | CacheFiles]:
        """The loaded engines, and the files that none of them looks after."""
        loaded = self._pool.loaded_chat_models()
        in_use = {model.kv_cache_folder for model in loaded}
        files = [f for f in files_of_all_models(self._default_folder) if f.folder not in in_use]
        return [*(chat.engine for chat in loaded.values()), *files]

    def forget(self, cache_owner: CacheOwner) -> None:
        for keeper in self.keepers():
            keeper.forget(cache_owner)

    def leave_former_folder(self, note: Path) -> None:
        """Delete the files of the folder in `note`, which erasure would no longer reach."""
        with suppress(OSError):  # A full disk must not prevent the start.
            former = Path(note.read_text()) if note.exists() else None
            if former == self._default_folder.resolve():
                return
            for files in files_of_all_models(former) if former and former.name else ():
                files.erase(files.cached_revisions())
                files.delete_unfinished()
            with replacing(note) as new:
                new.touch(mode=0o600)
                new.write_text(str(self._default_folder.resolve()))

    def tidy(self) -> None:
        """At the start: delete what a crash left, and the files of models that are gone."""
        models = {model.kv_cache_folder: model for model in self._pool.models}
        for files in files_of_all_models(self._default_folder):
            if not (model := models.get(files.folder)):
                shutil.rmtree(files.folder, ignore_errors=True)
            elif not model.loaded:
                files.delete_unfinished()
