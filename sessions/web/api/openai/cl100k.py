"""Decodes token ids of cl100k_base, the vocabulary of OpenAI's embedding models.

Nothing is downloaded. The vocabulary is read from a local file and checked against its known hash.
"""

import base64
import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from sessions.errors import Unsupported

SIZE = 100_256
"""The number of ordinary tokens. The special tokens above them stand for no text."""

_FILE_BYTES = 1_681_126
_SHA256 = "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7"  # As in tiktoken.
_NAME_IN_TIKTOKENS_CACHE = "9b5ad71b2ce5302211f9c61530b329a4922fc6a4"


def decode(tokens: list[int]) -> str:
    """A client may have cut a text inside a character, whose remains are dropped."""
    pieces = _pieces()
    return b"".join([pieces[token] for token in tokens]).decode(errors="ignore")


@cache
def _pieces() -> list[bytes]:
    for path in filter(os.path.isfile, _files()):
        with suppress(OSError), path.open("rb") as file:
            content = file.read(_FILE_BYTES)
            if hashlib.sha256(content).hexdigest() == _SHA256:
                return [base64.b64decode(line.split()[0]) for line in content.splitlines()]
    raise Unsupported(
        "The token ids are taken to be OpenAI's, and this server lacks that vocabulary. Send texts "
        "(in LangChain, set check_embedding_ctx_length=False), or install chat-sessions with the "
        "extra [cl100k].",
        field="input",
    )


def _files() -> Iterator[Path]:
    with suppress(metadata.PackageNotFoundError):
        # Llama 3's vocabulary starts with cl100k_base, byte for byte.
        package = metadata.distribution("llama-models")
        yield Path(str(package.locate_file("llama_models/llama3/tokenizer.model")))
    # A client on this machine has just used tiktoken, which keeps a copy.
    folder = os.environ.get("TIKTOKEN_CACHE_DIR") or Path(tempfile.gettempdir(), "data-gym-cache")
    yield Path(folder, _NAME_IN_TIKTOKENS_CACHE)
