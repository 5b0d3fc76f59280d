"""Downloads a model from the hub, unless the cache has it."""

import glob
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import (
    ModelInfo,
    constants,
    errors,
    hf_hub_download,
    model_info,
    snapshot_download,
)

from sessions.errors import RetryableStartError, StartError
from sessions.model_files.hub import cache, files
from sessions.model_files.hub.name import HubName
from sessions.model_files.hub.resumable import OnProgress, fetch_weights

log = logging.getLogger(__name__)

HUB_TIMEOUT_SECONDS = 30


def hub_model(name: HubName, weights: bool, on_progress: OnProgress) -> Path:
    """The path of the model in the cache, as `find_model` returns it."""
    if model := cache.complete_model(name, weights):
        return model
    try:
        info = _info(name)
    except StartError as error:
        if model := cache.usable_model(name, weights):
            log.warning("Using the cached %s. %s", model, error)
            return model
        raise
    return _download(name, info, weights, on_progress)


def newest_model(name: HubName, on_progress: OnProgress) -> Path:
    """Download whatever the cache lacks of the model as the hub has it now."""
    return _download(name, _info(name), True, on_progress)


def _info(name: HubName) -> ModelInfo:
    with explain_hub_errors(name.location):
        return model_info(name.repo, revision=name.revision, timeout=HUB_TIMEOUT_SECONDS)


def _download(name: HubName, info: ModelInfo, weights: bool, on_progress: OnProgress) -> Path:
    def fetch(file: str) -> Path:
        with explain_hub_errors(name.location):
            return Path(hf_hub_download(name.repo, file, revision=name.revision))

    listing = [file.rfilename for file in info.siblings or []]
    model_files = files.model_files(name, listing, fetch)
    model_files += files.companions(model_files[0], listing)
    needed = model_files if weights else files.without_weights(model_files)
    if not needed:  # A GGUF model has no files besides its weights.
        return files.model_path(cache.snapshot_of(name, str(info.sha)), model_files)
    patterns = [glob.escape(file) for file in needed]
    small = files.without_weights(needed)
    with explain_hub_errors(name.location):
        fetch_weights(name, str(info.sha), [f for f in needed if f not in small], on_progress)
        snapshot = Path(
            snapshot_download(name.repo, revision=name.revision, allow_patterns=patterns)
        )
    if missing := [file for file in needed if not (snapshot / file).is_file()]:
        raise StartError(
            f"The download of {name.location} lacks {missing[0]}. Start again to resume it."
        )
    return files.model_path(snapshot, model_files)


@contextmanager
def explain_hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except StartError:
        raise
    except Exception as error:  # The hub's transports share no base class.
        kind = StartError if _is_permanent(error) else RetryableStartError
        raise kind(f"Cannot download {repo}: {_describe_hub_error(error)}") from error


def _is_permanent(error: Exception) -> bool:
    final = (
        errors.RepositoryNotFoundError
        | errors.RevisionNotFoundError
        | errors.HFValidationError
        | errors.OfflineModeIsEnabled
    )
    return isinstance(error, final) or isinstance(error.__cause__, final)


def _describe_hub_error(error: Exception) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Ask for access on its hub page, then run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            "there is no such folder here and no such model on the hub. "
            "Check the name; for a private model, run `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such branch, tag or commit. Its hub page lists them under Files."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set. Unset it, or give --model a folder or a file."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        is_refusal = status in (401, 403, 404)  # A mirror or a proxy does not say which is wrong.
        advice = "Check the name, and your access to it." if is_refusal else "Try again later."
        return f"the hub answered with status {status}. {advice}"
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
