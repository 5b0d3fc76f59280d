"""Resolves `--model` to a local GGUF file or checkpoint folder, downloading it if needed."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sessions.errors import StartError
from sessions.model_files import gguf_names
from sessions.model_files.headers import check_not_truncated
from sessions.model_files.hub.name import HubName

_HINT = "Give --model a checkpoint folder, a .gguf file, OWNER/REPO or OWNER/REPO:Q4_K_M."
_OLLAMA_NAME = re.compile(r"\w[\w.-]*(:[\w.-]+)?")
_OLLAMA_HINT = (
    "Ollama's registry is not supported. To use a model that Ollama has downloaded, give the file "
    "after FROM in `ollama show --modelfile {}`."
)


def find_model(
    name: str, *, weights: bool = True, on_progress: Callable[[int], None] = lambda _: None
) -> Path:
    """Return the path of a checkpoint folder or a .gguf file (the first part, if it is split).

    With `weights=False` only the configuration and tokenizer are downloaded, so a .gguf path may
    not exist. `on_progress` is given the percentage of a download.
    """
    # Path.expanduser raises on an unknown user.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    try:
        if name and path.exists():
            return local_model(path.absolute())
        hub_name = HubName.parse(name)
        if not hub_name:
            problem = f"The model {str(path) if name else name!r} does not exist. {_HINT}"
            if _OLLAMA_NAME.fullmatch(name) and not gguf_names.is_gguf(name):
                problem += f" {_OLLAMA_HINT.format(name)}"
            raise StartError(problem)
        if name == hub_name.repo and path.parent.is_dir():
            raise StartError(
                f"The folder {path.parent.absolute()} holds no {path.name}. Check the name; "
                f"if a hub id was meant, write hf.co/{name}."
            )
        from sessions.model_files.hub.download import hub_model  # Its library is slow to load.

        return hub_model(hub_name, weights, lambda progress: on_progress(progress.percent))
    except OSError as error:
        raise StartError(f"Cannot read the model {path}: {error.strerror}.") from error


def present_model(name: str, *, weights: bool) -> Path | None:
    """The path that `name` stands for, or None if `find_model` would have to download it."""
    if not (hub_name := on_hub(name)):
        return Path(os.path.expanduser(name))  # noqa: PTH111
    from sessions.model_files.hub import cache

    return cache.complete_model(hub_name, weights) or cache.usable_model(hub_name, weights)


def find_companion(model: Path, kind: str) -> Path | None:
    """A GGUF model's companion: in its repository, or else in or just below its folder."""
    snapshots = [folder for folder in model.parents if folder.parent.name == "snapshots"]
    folder = snapshots[0] if snapshots else model.parent
    with suppress(OSError):
        below = [
            each for each in folder.iterdir() if snapshots or each.name.lower() == kind.strip("-")
        ]
        files = [*folder.iterdir(), *(file for each in below for file in each.rglob("*"))]
        names = [file.relative_to(folder).as_posix() for file in files]
        if found := gguf_names.companion(model.relative_to(folder).as_posix(), names, kind):
            return folder / found
    return None


def find_projector(model: Path, named: str) -> Path | None:
    if not named:
        return find_companion(model, gguf_names.PROJECTOR)
    try:
        return find_model(named)
    except StartError as error:
        raise type(error)(str(error).replace("--model", "--mmproj")) from None


def companions(model: Path) -> list[Path]:
    """The first file of each companion that a model uses. A folder has all within."""
    found = (find_companion(model, kind) for kind in gguf_names.USED_COMPANIONS)
    return list(filter(None, found)) if model.is_file() else []


def require_downloaded(name: str, *, weights: bool) -> None:
    """A model can be missing again, as after the hub's cache was cleared."""
    if not present_model(name, weights=weights):
        raise StartError(f"{name} is not downloaded. SIGHUP or a restart downloads it.")


def names_hub_model(name: str) -> bool:
    """Whether `find_model` would look on the hub. `A/B` is a path whenever a folder `A` exists."""
    hub_name = on_hub(name)
    return hub_name is not None and not (name == hub_name.repo and Path(name).parent.is_dir())


def on_hub(name: str) -> HubName | None:
    """The model on the hub that `name` stands for, or None if it is a local path."""
    # Path.exists raises on a name that is too long.
    return None if os.path.exists(name) else HubName.parse(name)  # noqa: PTH110


def model_alias(name: str) -> str:
    """A short name for the model, which is the default `model` field of replies."""
    if hub_name := on_hub(name):
        if hub_name.gguf and gguf_names.is_gguf(hub_name.gguf):
            return gguf_names.stem(hub_name.gguf)
        repo = hub_name.repo.split("/")[1]
        return f"{repo}:{hub_name.gguf}" if hub_name.gguf else repo
    # abspath gives "." a name and, unlike resolve, does not follow links.
    last = Path(os.path.abspath(os.path.expanduser(name))).name  # noqa: PTH100, PTH111
    return gguf_names.stem(last) if gguf_names.is_gguf(last) else last


def local_model(path: Path) -> Path:
    if not path.is_dir():
        return _local_gguf(path)
    files = [file.name for file in path.iterdir()]
    models = gguf_names.models(files)
    has_weights = any(file.endswith((".safetensors", ".bin")) for file in files)
    if "config.json" in files and (has_weights or not models):
        return path
    if len(models) == 1:
        return _local_gguf(path / models[0])
    if models:
        raise StartError(f"{path} holds several models: {', '.join(models)}. Give --model one.")
    if "adapter_config.json" in files:
        raise StartError(f"{path} is an adapter. Give it to --lora, and its base model to --model.")
    raise StartError(f"{path} holds neither a config.json nor a .gguf file. {_HINT}")


def _local_gguf(path: Path) -> Path:
    parts = [path.with_name(name) for name in gguf_names.split_parts(path.name)]
    for part in parts:
        if not part.is_file():
            raise StartError(f"The model's file {part} is missing. Put it there.")
        with part.open("rb") as file:
            if file.read(4) != b"GGUF":
                if gguf_names.is_gguf(part.name):
                    check_not_truncated(part)
                raise StartError(f"{part} is not a GGUF file. {_HINT}")
    return parts[0]
