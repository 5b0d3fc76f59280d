"""Downloads weights into the hub's cache so that an interrupted download can go on.

huggingface_hub would start again from the first byte. It finds the finished files, and links them.
"""

import hashlib
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from sessions.errors import RetryableStartError
from sessions.model_files.hub import cache
from sessions.model_files.hub.name import HubName
from sessions.plumbing.files import UNFINISHED

_SHA_256 = re.compile("[0-9a-f]{64}")


class Progress(NamedTuple):
    percent: int
    blobs: Sequence[str]
    """The names under which the cache keeps the files' data."""


OnProgress = Callable[[Progress], None]


def fetch_weights(
    name: HubName, commit: str, files: Sequence[str], on_progress: OnProgress
) -> None:
    snapshot = cache.snapshot_of(name, commit)
    urls = {
        f: hf_hub_url(name.repo, f, revision=commit) for f in files if not (snapshot / f).exists()
    }
    metadata = {file: get_hf_file_metadata(url) for file, url in urls.items()}
    total, done = sum(each.size or 0 for each in metadata.values()), 0
    blobs = {file: Path(each.etag or "").name for file, each in metadata.items()}

    def report(position: int) -> None:
        on_progress(Progress(100 * (done + position) // total, list(blobs.values())))

    for file, each in metadata.items():
        # Only the library's other transport can fetch a larger file.
        if each.size and each.etag and each.size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
            blob = cache.repo_folder(name) / "blobs" / blobs[file]
            blob.parent.mkdir(parents=True, exist_ok=True)
            with _lock(blob):
                if not blob.exists():
                    _fetch(urls[file], file, blob, each.size, report)
        done += each.size or 0


def delete_unfinished(name: HubName, blobs: Sequence[str]) -> int:
    """Delete what an interrupted download of `blobs` has left. Returns the bytes freed."""
    folder = cache.repo_folder(name)
    linked = {file.resolve() for file in folder.glob("snapshots/**/*")}
    freed = 0
    for blob in (folder / "blobs" / each for each in blobs):
        for file in (blob, blob.with_name(blob.name + UNFINISHED)):
            if file.exists() and file.resolve() not in linked:
                freed += file.stat().st_size
                file.unlink()
    return freed


def _lock(blob: Path) -> FileLock:
    """The lock that huggingface_hub takes for the same file."""
    repo = blob.parents[1]
    return FileLock(repo.parent / ".locks" / repo.name / f"{blob.name}.lock")


def _fetch(url: str, file: str, blob: Path, size: int, report: Callable[[int], None]) -> None:
    partial = blob.with_name(blob.name + UNFINISHED)
    with _ReportingFile(partial, report) as output:
        if output.tell() > size:
            output.truncate(output.seek(0))
        report(resumed_at := output.tell())
        http_get(
            url,
            output,
            resume_size=resumed_at,
            headers=build_hf_headers() | {"Accept-Encoding": "identity"},
            expected_size=size,
            displayed_filename=file,
        )
    if resumed_at and _SHA_256.fullmatch(blob.name):  # A power cut may have left garbage.
        with partial.open("rb") as whole:
            if hashlib.file_digest(whole, "sha256").hexdigest() != blob.name:
                partial.unlink()
                raise RetryableStartError(f"The resumed download of {file} is damaged. Try again.")
    partial.replace(blob)


class _ReportingFile(io.BufferedWriter):
    """Appends to a file, and reports its size."""

    def __init__(self, path: Path, report: Callable[[int], None]) -> None:
        super().__init__(io.FileIO(path, "ab"))
        self._report = report

    def write(self, data: Any) -> int:
        count = super().write(data)
        self._report(self.tell())
        return count
