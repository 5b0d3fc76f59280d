"""Making sure, from outside the service, that no KV cache file has removed text."""

import time
from pathlib import Path

from sessions.conversation.upkeep import cache_sweeper
from sessions.engine.kv_cache.disk import delete_file, named_holder
from sessions.engine.kv_cache.files import cache_folders
from sessions.transfer.backup import stored_revisions

_POLL_SECONDS = 0.05


def erase_outdated_files(kv_cache_folder: Path, data_folder: Path) -> None:
    """Wait for a running service to truncate the outdated files, and delete any that remain."""
    deadline = time.monotonic() + 2 * cache_sweeper.SWEEP_SECONDS
    files = [path for folder in cache_folders(kv_cache_folder) for path in folder.glob("*.state")]
    outdated = _outdated(files, data_folder)
    while any(path.exists() for path in outdated) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    # Compare again, as a reply may have been stored since.
    for path in _outdated(outdated, data_folder):
        delete_file(path)


def _outdated(paths: list[Path], data_folder: Path) -> list[Path]:
    if not paths or (current := stored_revisions(data_folder)) is None:
        return []
    holders = {path: named_holder(path) for path in paths}
    return [path for path, (user, revision) in holders.items() if user and revision not in current]
