"""Resolves `--model` to a local GGUF file or checkpoint folder, downloading it if needed."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from sessions.backends.checkpoint.files import InvalidFile, read_json
from sessions.errors import RetryableStartError, StartError

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<file>.+))?", re.ASCII)
_SPLIT_PART = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=\.gguf$)")
_HINT = "Give --model a checkpoint folder, a .gguf file, OWNER/REPO or OWNER/REPO:FILE.gguf."
_HUB_TIMEOUT_SECONDS = 30

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")
TOKENIZER_FILES = (
    "*token*.json",
    "*token*.model",
    "*.tiktoken",
    "chat_template.*",
    "merges.txt",
    "sentencepiece*.model",
    "spiece.model",
    "tekken.json",
    "vocab.*",
)
_SMALL_FILES = ("*config.json", "*.py", *TOKENIZER_FILES)
# Weight files in order of preference: the first pattern that matches is used. The wildcard patterns
# are for EXL2 and GPTQ repositories.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "output*.safetensors",
    "*model*.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*.safetensors",
)


def find_model(name: str, *, weights: bool = True) -> Path:
    """Return the path of a checkpoint folder or a .gguf file (the first part, if it is split).

    With `weights=False` only the configuration and tokenizer are downloaded, so a .gguf path may
    not exist.
    """
    # Path.expanduser raises on an unknown user.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    try:
        if name and path.exists():
            return _local_model(path.absolute())
        hub_name = _HUB_NAME.fullmatch(name)
        if not hub_name or _is_gguf(hub_name["repo"]):
            raise StartError(f"The model {str(path) if name else name!r} does not exist. {_HINT}")
        if not hub_name["file"] and path.parent.is_dir():
            raise StartError(
                f"The folder {path.parent.absolute()} holds no {path.name}. Check the name; "
                "if a hub id was meant, start from another folder."
            )
    except OSError as error:
        raise StartError(f"Cannot read the model {path}: {error.strerror}.") from error
    return _hub_model(hub_name["repo"], hub_name["file"], weights)


def model_alias(name: str) -> str:
    """A short name for the model, which is the default `model` field of replies."""
    hub_name = _HUB_NAME.fullmatch(name)
    path = os.path.expanduser((hub_name and hub_name["file"]) or name)  # noqa: PTH111
    # abspath gives "." a name and, unlike resolve, does not follow links.
    last = Path(os.path.abspath(path)).name  # noqa: PTH100
    return Path(_SPLIT_PART.sub("", last)).stem if _is_gguf(last) else last


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _split_parts(name: str) -> list[str]:
    """All file names of the GGUF model that `name` belongs to, which may be split into parts."""
    split = _SPLIT_PART.search(name)
    if not split:
        return [name]
    numbers = range(1, max(int(split["count"]), 1) + 1)
    return [_SPLIT_PART.sub(f"-{number:05}-of-{split['count']}", name) for number in numbers]


def _gguf_models(files: Collection[str]) -> list[str]:
    """The first file of each GGUF model among `files`, leaving out vision projectors."""
    return sorted(
        {_split_parts(file)[0] for file in files if _is_gguf(file) and "mmproj" not in file}
    )


def _local_model(path: Path) -> Path:
    if not path.is_dir():
        return _local_gguf(path)
    files = [file.name for file in path.iterdir()]
    models = _gguf_models(files)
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
    parts = [path.with_name(name) for name in _split_parts(path.name)]
    for part in parts:
        if not part.is_file():
            raise StartError(f"The model's file {part} is missing. Put it there.")
        with part.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise StartError(f"{part} is not a GGUF file. {_HINT}")
    return parts[0]


def _hub_model(repo: str, gguf: str | None, weights: bool) -> Path:
    if gguf and not _is_gguf(gguf):
        raise StartError(f"{gguf} is not the name of a .gguf file. {_HINT}")
    snapshot = _complete_snapshot(repo, gguf, weights) or _download(repo, gguf, weights)
    return snapshot / _split_parts(gguf)[0] if gguf else snapshot


def _complete_snapshot(repo: str, gguf: str | None, weights: bool) -> Path | None:
    """The cached download, if complete. Checked offline against huggingface_hub's file listing."""
    from huggingface_hub import constants, errors, get_cached_repo_tree

    cached = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    try:
        snapshot = cached / "snapshots" / (cached / "refs" / "main").read_text().strip()
        if gguf:
            needed = _split_parts(gguf)
        else:
            files = [file.path for file in get_cached_repo_tree(repo)]
            needed = _checkpoint_files(repo, files, snapshot.joinpath)
            needed = [name for name in needed if weights or not name.endswith(_WEIGHT_SUFFIXES)]
        return snapshot if all((snapshot / name).is_file() for name in needed) else None
    except (OSError, ValueError, StartError, errors.CachedRepoTreeNotFoundError):
        return None


def _download(repo: str, gguf: str | None, weights: bool) -> Path:
    from huggingface_hub import hf_hub_download, model_info, snapshot_download

    def fetch(name: str) -> Path:
        with _explain_hub_errors(repo):
            return Path(hf_hub_download(repo, name))

    with _explain_hub_errors(repo):
        listing = model_info(repo, timeout=_HUB_TIMEOUT_SECONDS).siblings or []
    files = [file.rfilename for file in listing]
    needed = _gguf_files(repo, files, gguf) if gguf else _checkpoint_files(repo, files, fetch)
    if not weights:
        needed = [name for name in needed if not name.endswith(_WEIGHT_SUFFIXES)]
    with _explain_hub_errors(repo):
        snapshot = Path(snapshot_download(repo, allow_patterns=list(map(glob.escape, needed))))
    if missing := [name for name in needed if not (snapshot / name).is_file()]:
        raise StartError(f"The download of {repo} lacks {missing[0]}. Start again to resume it.")
    return snapshot


def _gguf_files(repo: str, files: Collection[str], gguf: str) -> list[str]:
    if missing := [name for name in _split_parts(gguf) if name not in files]:
        models = ", ".join(_gguf_models(files))
        advice = f"Choose one of: {models}." if models else f"It has no GGUF files; try -m {repo}."
        raise StartError(f"{repo} has no file {missing[0]}. {advice}")
    return _split_parts(gguf)


def _checkpoint_files(repo: str, files: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """The files to download: configuration, tokenizer, and the weights in one format only."""
    top = [file for file in files if "/" not in file]
    weights = next(filter(None, (_matching(top, [pattern]) for pattern in _WEIGHTS)), [])
    if not weights or "config.json" not in top:
        raise StartError(_why_no_checkpoint(repo, files))
    if weights[0].endswith(".index.json"):
        shards = _shards(repo, fetch(weights[0]))
        # An EXL2 repository often keeps the index of the model that it was made from.
        is_stale = not set(shards) <= set(files)
        exl2_files = _matching(top, ["output*.safetensors"])
        weights += exl2_files if is_stale and exl2_files else shards
    templates = [f for f in files if PurePosixPath(f).match("additional_chat_templates/*.jinja")]
    needed = [*_matching(top, _SMALL_FILES), *templates, *weights]
    if missing := [name for name in needed if name not in files]:
        raise StartError(f"{repo} lacks {missing[0]}, which its index names. Choose another model.")
    return needed


def _matching(files: Collection[str], patterns: Collection[str]) -> list[str]:
    return [file for file in files if any(fnmatchcase(file, pattern) for pattern in patterns)]


def _shards(repo: str, index: Path) -> list[str]:
    try:
        return sorted(set(read_json(index)["weight_map"].values()))
    except InvalidFile as error:
        raise StartError(f"The {index.name} of {repo} is damaged. Choose another model.") from error


def _why_no_checkpoint(repo: str, files: Collection[str]) -> str:
    if models := _gguf_models(files):
        return f"{repo} holds GGUF files: {', '.join(models)}. Name one: -m {repo}:{models[0]}"
    if "adapter_config.json" in files:
        return f"{repo} is an adapter. Download it for --lora, and give --model its base model."
    return (
        f"{repo} has no config.json with weights on its main branch. "
        "Choose another model, or download the branch you want and give --model its folder."
    )


@contextmanager
def _explain_hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's transports share no base class.
        kind = StartError if _is_permanent(error) else RetryableStartError
        raise kind(f"Cannot download {repo}: {_describe_hub_error(error)}") from error


def _is_permanent(error: Exception) -> bool:
    from huggingface_hub import errors

    final = errors.RepositoryNotFoundError | errors.HFValidationError | errors.OfflineModeIsEnabled
    return isinstance(error, final) or isinstance(error.__cause__, final)


def _describe_hub_error(error: Exception) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Ask for access on its hub page, then run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            "there is no such folder here and no such model on the hub. "
            "Check the name; for a private model, run `hf auth login`."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set. Unset it, or give --model a folder or a file."
    if isinstance(error, errors.HfHubHTTPError):
        return f"the hub answered with status {error.response.status_code}. Try again later."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return (
            f"cannot write to {constants.HF_HUB_CACHE} ({error.strerror}). "
            "Set HF_HOME to a writable folder with enough room."
        )
    reason = " ".join(str(error).split()) or type(error).__name__
    return (
        f"no connection to the hub, or it broke ({reason}). "
        "Check the network and start again, or give --model a folder or a file."
    )
