"""Keeping messages from imitating the plain-text markup between turns, such as `USER:`.

Special tokens need none of this, as the tokenizer never makes them from a message's text.
"""

import re
from collections.abc import Iterable, Iterator

from sessions.records import Role
from sessions.tokenizer import THINK_TAGS, Tokenizer

_TAG = re.compile(r"(<+[^<>\s]+>+|\[[^\[\]\s]+\])")
_DISTINCTIVE = re.compile(r".{2,}[^\w\s]")
_LONGEST_START = 64  # Enough to know a marker by. A pattern of a megabyte takes seconds to compile.


class RoleMarkers:
    """The markers of one prompt format."""

    def __init__(self, separators: Iterable[str], tokenizer: Tokenizer) -> None:
        """`separators` are the texts that the format writes between messages."""
        lines = {line for text in separators for line in text.splitlines()}
        found = {marker.strip() for line in lines for marker in _markers_in(line, tokenizer)}
        markers = sorted(found - {"", *THINK_TAGS})
        self._anywhere = [marker for marker in markers if _DISTINCTIVE.fullmatch(marker)]
        # A marker such as ">" or "Human" is ordinary text in the middle of a line.
        plain = (marker for marker in markers if not _DISTINCTIVE.fullmatch(marker))
        others = "|".join(re.escape(marker[:_LONGEST_START]) for marker in plain)
        self._line_start = re.compile(rf"^([^\S\n]*)(?={others})", re.M) if others else None

    def defuse(self, text: str, role: Role = "user") -> str:
        """Break each marker with a backslash.

        System and assistant text is left alone: the bot would copy the backslashes from there.
        """
        if role in ("system", "assistant"):
            return text
        for marker in self._anywhere:
            if marker in text:
                text = text.replace(marker, f"{marker[:-1]}\\{marker[-1]}")
        return self._line_start.sub(r"\1\\", text) if self._line_start else text


def _markers_in(line: str, tokenizer: Tokenizer) -> Iterator[str]:
    """Beside a tag, a bare word such as ChatML's `user` marks nothing by itself."""
    parts = tokenizer.parts(line)
    if not (_TAG.search(line) or any(is_special for _, is_special in parts)):
        yield line
        return
    for plain in (text for text, is_special in parts if not is_special):
        for piece in _TAG.split(plain):
            if _TAG.fullmatch(piece) or _DISTINCTIVE.fullmatch(piece.strip()):
                yield piece
