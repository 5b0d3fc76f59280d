"""A picture in a message."""

from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, field

PLACEHOLDER = "[picture]"
"""Stands for a picture in text."""


@dataclass(frozen=True)
class Picture:
    id: str
    """The SHA-256 of its file."""
    type: str
    """Its media type, as its content tells."""
    width: int
    height: int
    """Both are those of the upright picture."""
    data: bytes | None = field(default=None, compare=False, repr=False)
    """The file, unless it is in the store."""

    def as_json(self) -> dict[str, object]:
        """The API shows this, and the database stores it."""
        return {"id": self.id, "type": self.type, "width": self.width, "height": self.height}


ReadPicture = Callable[[str, str], Picture]
"""Returns a stored picture with its `data`, given the name of its API key and its id."""


def data_url(picture: Picture) -> str:
    assert picture.data
    return f"data:{picture.type};base64,{b64encode(picture.data).decode()}"
