"""Pictures as the API takes them."""

import os
from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sessions.client._errors import InvalidRequest
from sessions.client._records import Json

Picture = str | bytes | os.PathLike[str]


def with_pictures(fields: Mapping[str, Any]) -> Json:
    """`images` may be one picture or several: paths, bytes or data URLs."""
    if not (images := fields.get("images")):
        return dict(fields)
    several = [images] if isinstance(images, str | bytes | os.PathLike) else images
    return {**fields, "images": [*map(_encoded, several)]}


def _encoded(picture: Picture) -> str:
    if isinstance(picture, str) and (picture.startswith("data:") or "://" in picture[:16]):
        return picture
    try:
        if isinstance(picture, str | os.PathLike):
            picture = Path(picture).expanduser().read_bytes()
    except OSError as error:
        raise InvalidRequest(f"Cannot read {picture!s:.200}: {error.strerror}.") from None
    return b64encode(picture).decode()
