"""`sessions models pull` and `rm`. They change files, and a running service notices that."""

from contextlib import suppress
from pathlib import Path

from sessions.backends.convert.cache import delete_conversions
from sessions.backends.footprint import size_text
from sessions.config.settings import Settings
from sessions.errors import StartError
from sessions.model_files.hub import cache, download, resumable
from sessions.model_files.hub.name import HubName
from sessions.model_files.pulled import Pulled, PulledModels
from sessions.model_files.source import model_alias, on_hub


def pull(settings: Settings, wanted: str) -> str:
    """`wanted` is an id on the hub, or the name of a pulled model. Returns the line to print."""
    pulled = PulledModels(settings.data_folder)
    known = pulled.find(wanted)
    source = known.source if known else wanted.strip()
    if not (hub_name := on_hub(source)):
        raise StartError(f"{source!r} is no id on Hugging Face, such as OWNER/REPO:Q4_K_M.")
    name = model_alias(source)
    with pulled.changing(name):
        old = pulled.find(name)
        if old and old.path and _hub_name(old).repo.casefold() != hub_name.repo.casefold():
            raise StartError(f"{old.source} has the name {old.name}. Remove that model first.")
        before = Path(old.path) if old and old.path else cache.complete_model(hub_name, True)
        path = _download(hub_name, Pulled(name, source, old.path if old else None), pulled)
        if old and old.path == str(path):
            return f"{name} is up to date."
        if before and str(before) not in pulled.paths().values():
            _delete(before, settings, in_all_snapshots=False)
    return f"Pulled {name}. The service on {settings.data_folder} offers it by that name."


def remove(settings: Settings, wanted: str) -> str:
    """Also takes the id of a model that `--model` has downloaded."""
    pulled = PulledModels(settings.data_folder)
    known = pulled.find(wanted) or Pulled(model_alias(wanted.strip()), wanted.strip())
    hub_name = on_hub(known.source)
    path = Path(known.path) if known.path else hub_name and cache.complete_model(hub_name, True)
    if not (hub_name and (path or known in pulled)):
        names = ", ".join(each.name for each in pulled) or "none"
        raise StartError(f"{wanted!r} is not a downloaded model. The pulled models are: {names}.")
    with pulled.changing(known.name):
        freed = resumable.delete_unfinished(hub_name, known.blobs)
        for each in pulled:  # Two names may have the same files.
            if each == known or (path and each.path == str(path)):
                pulled.remove(each.name)
        if path:
            freed += _delete(path, settings, in_all_snapshots=True)
    return f"Removed {known.name}, which frees {size_text(freed)}."


def _download(hub_name: HubName, start: Pulled, pulled: PulledModels) -> Path:
    """Keeps the model's record up to date, from the first byte of its weights."""
    record = start

    def on_progress(progress: resumable.Progress) -> None:
        nonlocal record
        if record is start or progress.percent != record.percent:
            pulled.write(record := start._replace(percent=progress.percent, blobs=progress.blobs))

    try:
        path = download.newest_model(hub_name, on_progress)
    except StartError as error:
        if record is not start:
            with suppress(OSError):  # The disk may be full.
                pulled.write(record._replace(error=str(error)))
        raise
    pulled.write(start._replace(path=str(path)))
    return path


def _delete(path: Path, settings: Settings, *, in_all_snapshots: bool) -> int:
    freed = delete_conversions(path, settings.cache_folder)
    return freed + cache.delete(path, in_all_snapshots=in_all_snapshots)


def _hub_name(model: Pulled) -> HubName:
    name = HubName.parse(model.source)
    assert name
    return name
