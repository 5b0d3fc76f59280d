"""Learns about a model's weights on the hub without downloading them."""

import io
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from sessions.errors import StartError
from sessions.model_files import gguf_names
from sessions.model_files.headers import DamagedHeader, gguf_size
from sessions.model_files.hub import cache, files
from sessions.model_files.hub.download import HUB_TIMEOUT_SECONDS, explain_hub_errors
from sessions.model_files.hub.name import HubName


def weight_bytes(name: HubName, snapshot: Path) -> int | None:
    """The size of a checkpoint's weights, if the cache has the repository's listing."""
    sizes = cache.listing(name, snapshot)
    if not sizes:
        return None
    needed = files.model_files(name, sizes, snapshot.joinpath)
    return sum(sizes[file] for file in set(needed) - set(files.without_weights(needed)))


def gguf_outline(name: HubName, model: Path, scratch: Path) -> Path:
    """A copy in `scratch` of the GGUF model whose place in the cache is `model`, without data.

    Each part is a sparse file of the full size, with only the header downloaded.
    """
    snapshot = cache.enclosing_snapshot(model.parent)
    for part in gguf_names.split_parts(model.relative_to(snapshot).as_posix()):
        url = hf_hub_url(name.repo, part, revision=snapshot.name)
        with explain_hub_errors(name.location):
            header, size = _download_header(url)
        if not header:
            raise StartError(f"{part} of {name.location} is truncated, or is not a GGUF file.")
        with (scratch / Path(part).name).open("wb") as outline:
            outline.write(header)
            outline.truncate(size)
    return scratch / model.name


def _download_header(url: str) -> tuple[bytes, int]:
    """A GGUF file's header, and the size of the whole file. Both are empty if it is damaged."""
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    with get_session().stream("GET", url, headers=headers, timeout=HUB_TIMEOUT_SECONDS) as response:
        hf_raise_for_status(response)
        body = _RecordedStream(response.iter_bytes())
        try:
            stated_size = gguf_size(body)
        except (DamagedHeader, EOFError):
            return b"", 0
        size = int(response.headers.get("Content-Length", stated_size))
        return (body.getvalue(), size) if size >= stated_size else (b"", 0)


class _RecordedStream(io.BytesIO):
    """A file that downloads as much as is read from it."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        super().__init__()
        self._chunks = chunks
        self._received = 0

    def read(self, size: int | None = -1) -> bytes:
        position = self.tell()
        while self._received < position + (size or 0) and (chunk := next(self._chunks, b"")):
            self.seek(self._received)
            self._received += self.write(chunk)
            self.seek(position)
        return super().read(size)
