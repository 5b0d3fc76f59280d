"""`sessions models pull` and `rm`. They change files, and a running service notices that."""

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
        record = Pulled(name, source, old.path if old else None)

        def on_progress(percent: int) -> None:
            nonlocal record
            if percent != record.percent:
                pulled.write(record := record._replace(percent=percent))

        path = download.newest_model(hub_name, on_progress)
        pulled.write(record._replace(path=str(path), percent=100))
        if record.path == str(path):
            return f"{name} is up to date."
        if record.path and record.path not in pulled.paths().values():
            _delete(Path(record.path), settings, in_all_snapshots=False)
    return f"Pulled {name}. The service on {settings.data_folder} offers it by that name."


def remove(settings: Settings, wanted: str) -> str:
    """Also takes the id of a model that `--model` has downloaded."""
    pulled = PulledModels(settings.data_folder)
    known = pulled.find(wanted)
    if not (hub_name := _hub_name(known) if known else on_hub(wanted.strip())):
        raise _not_pulled(wanted, pulled)
    name = known.name if known else model_alias(wanted.strip())
    with pulled.changing(name):
        path = Path(known.path) if known and known.path else cache.complete_model(hub_name, True)
        freed = resumable.delete_unfinished(hub_name)
        if not (known or path or freed):
            raise _not_pulled(wanted, pulled)
        for each in pulled:  # Two names may have the same files.
            if each == known or (path and each.path == str(path)):
                pulled.remove(each.name)
        if path:
            freed += _delete(path, settings, in_all_snapshots=True)
    return f"Removed {name}, which frees {size_text(freed)}."


def _delete(path: Path, settings: Settings, *, in_all_snapshots: bool) -> int:
    freed = delete_conversions(path, settings.cache_folder)
    return freed + cache.delete(path, in_all_snapshots=in_all_snapshots)


def _hub_name(model: Pulled) -> HubName:
    name = HubName.parse(model.source)
    assert name
    return name


def _not_pulled(wanted: str, pulled: PulledModels) -> StartError:
    names = ", ".join(each.name for each in pulled) or "none"
    return StartError(f"{wanted!r} is not a downloaded model. The pulled models are: {names}.")
