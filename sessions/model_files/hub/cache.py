"""Finds a model in huggingface_hub's cache, without the network.

The cache has a snapshot folder for each commit, with the files downloaded so far. It lists a
commit's files only if `snapshot_download` was used, and not after `hf_hub_download`.
"""

import re
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import constants, errors, get_cached_repo_tree, scan_cache_dir

from sessions.errors import StartError
from sessions.model_files.gguf_names import is_gguf, models, split_parts
from sessions.model_files.hub import files
from sessions.model_files.hub.name import HubName

_COMMIT = re.compile("[0-9a-f]{40}")
# Without one of these, a checkpoint that has it would fail, or run with other behaviour.
_ESSENTIAL_FILES = (
    "generation_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)


def complete_model(name: HubName, weights: bool) -> Path | None:
    """The cached model, if it is known to need nothing from the hub."""
    snapshot = _snapshot(name)
    if not snapshot:
        return None
    known: Collection[str] = listing(name, snapshot)
    if not known and name.gguf:
        known = _present(snapshot)
    return _model_among(known, name, snapshot, weights)


def usable_model(name: HubName, weights: bool) -> Path | None:
    """The best that the cache has, for when the hub cannot be asked what else there is."""
    snapshots = []
    if current := _snapshot(name):
        if not name.gguf and _has_usable_checkpoint(name, current, weights):
            return current
        if not name.gguf and files.is_checkpoint(listing(name, current)):
            return None  # A GGUF file beside the checkpoint is not the model that was asked for.
        snapshots.append(current)
    if not name.revision:
        snapshots += _unnamed_snapshots(name)
    for snapshot in snapshots:
        gguf_files = [file for file in _present(snapshot) if is_gguf(file)]
        if model := _model_among(gguf_files, name, snapshot, weights):
            return model
    return None


def snapshot_of(name: HubName, commit: str) -> Path:
    """The folder for a commit's files, which may not exist yet."""
    return repo_folder(name) / "snapshots" / commit


def enclosing_snapshot(path: Path) -> Path:
    """The snapshot folder that is `path` or contains it."""
    return next(each for each in (path, *path.parents) if each.parent.name == "snapshots")


def listing(name: HubName, snapshot: Path) -> dict[str, int]:
    """The size of each file of the snapshot's commit, downloaded or not. Empty if not cached."""
    try:
        tree = get_cached_repo_tree(name.repo, revision=snapshot.name)
    except (OSError, ValueError, errors.CachedRepoTreeNotFoundError):
        return {}
    return {file.path: file.size for file in tree}


def delete(model: Path, *, in_all_snapshots: bool) -> int:
    """Delete a model's files, and return the bytes freed. Other files may share their data."""
    snapshot = enclosing_snapshot(model)
    if model.is_dir():
        paths = {file for file in model.rglob("*") if not is_gguf(file.name)}
    else:
        paths = {model.with_name(part) for part in split_parts(model.name)}
        present, own = _present(snapshot), model.relative_to(snapshot).as_posix()
        staying = {f for m in models(present) if m != own for f in files.companions(m, present)}
        paths |= {snapshot / file for file in set(files.companions(own, present)) - staying}
    if not snapshot.exists():
        return 0
    scan = scan_cache_dir(snapshot.parents[2])
    repos = (repo for repo in scan.repos if repo.repo_path == snapshot.parents[1].resolve())
    cached = [file for repo in repos for revision in repo.revisions for file in revision.files]
    paths = {path.parent.resolve() / path.name for path in paths}
    chosen = [file for file in cached if file.file_path in paths]
    if in_all_snapshots:
        blobs = {file.blob_path for file in chosen}
        chosen = [file for file in cached if file.blob_path in blobs]
    deletion = scan.delete_files(*chosen)
    deletion.execute()
    return deletion.expected_freed_size


def _has_usable_checkpoint(name: HubName, snapshot: Path, weights: bool) -> bool:
    present = _present(snapshot)
    essential = ["config.json", *files.matching(listing(name, snapshot), _ESSENTIAL_FILES)]
    if not set(essential) <= set(present) or not files.matching(present, files.TOKENIZER_FILES):
        return False
    return not weights or _model_among(present, name, snapshot, weights) == snapshot


def _model_among(
    known: Collection[str], name: HubName, snapshot: Path, weights: bool
) -> Path | None:
    """The model that `name` selects from `known`, if the snapshot has its files."""
    try:
        needed = files.model_files(name, known, snapshot.joinpath)
    except StartError:
        return None
    model = files.model_path(snapshot, needed)
    needed += files.companions(needed[0], known)
    if model == snapshot and not weights:
        needed = files.without_weights(needed)
    return model if set(needed) <= set(_present(snapshot)) else None


def repo_folder(name: HubName) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{name.repo.replace('/', '--')}"


def _snapshot(name: HubName) -> Path | None:
    """The snapshot of the commit that the revision had at its last download."""
    revision = name.revision or "main"
    if _COMMIT.fullmatch(revision):
        return snapshot_of(name, revision)
    try:
        return snapshot_of(name, (repo_folder(name) / "refs" / revision).read_text().strip())
    except (OSError, ValueError):
        return None


def _unnamed_snapshots(name: HubName) -> list[Path]:
    """The snapshots that no branch or tag points to, newest first.

    A file is left in one when a later download of another file finds a newer commit.
    """
    folder = repo_folder(name)
    named = {ref.read_text().strip() for ref in folder.glob("refs/**/*") if ref.is_file()}
    snapshots = [snapshot for snapshot in folder.glob("snapshots/*") if snapshot.name not in named]
    return sorted(snapshots, key=lambda snapshot: snapshot.stat().st_mtime, reverse=True)


def _present(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
