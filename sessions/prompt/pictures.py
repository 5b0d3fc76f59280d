"""Pictures in a prompt's text. Each is one mark, which passes through any template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from sessions.backends.base import Vision
from sessions.pictures.picture import PLACEHOLDER, Picture
from sessions.pictures.tiles import Tile
from sessions.prompt.speakers import prompt_text
from sessions.records import Message

# No valid text has surrogates. The first few are ESCAPE_MARK and the placeholders of tool calls.
_FIRST_MARK = 0xD810
MARKS = re.compile("([\ud810-\udbff])")
MAX_MARKS = 0xDC00 - _FIRST_MARK


def pictures_in(messages: Sequence[Message]) -> list[Picture]:
    return [picture for message in messages if message.images for picture in message.images]


def size_of(pictures: Sequence[Picture], vision: Vision) -> int:
    parts = (part for each in pictures for part in vision.layout(each.width, each.height))
    return sum(part if isinstance(part, int) else len(part) for part in parts)


def with_placeholders(message: Message) -> Message:
    if not message.images:
        return message
    text = " ".join(filter(None, [*[PLACEHOLDER] * len(message.images), message.content]))
    return message._replace(content=text, images=())


def with_marks(messages: Sequence[Message]) -> list[Message]:
    """Pictures go before all of a message's text, so that a turn's context does not move them."""
    marked, count = [], 0
    for message in messages:
        if message.images:
            marks = "".join(chr(_FIRST_MARK + count + n) for n in range(len(message.images)))
            count += len(message.images)
            message = message._replace(content=marks + prompt_text(message), name=None)
        marked.append(message)
    return marked


@dataclass
class TokensWithTiles:
    vision: Vision
    pictures: Sequence[Picture]
    tokens: list[int]
    tiles: dict[int, Tile] = field(default_factory=dict)

    def add_picture(self, mark: str) -> None:
        picture, number = self.pictures[ord(mark) - _FIRST_MARK], 0
        for part in self.vision.layout(picture.width, picture.height):
            if isinstance(part, int):
                self.tiles[len(self.tokens)] = tile = Tile(picture, number, part)
                number += 1
                self.tokens += tile.cells
            else:
                self.tokens += part
