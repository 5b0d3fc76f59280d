"""Values in JSON-like notations: JSON itself, Python's, and Gemma 4's with its own quote token."""

import json
import re
from typing import Any

PLAIN_QUOTES = ('"', "'")

_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_SCALAR = re.compile(r"true|false|null|none|-?\d+(\.\d+)?(e[-+]?\d+)?", re.I | re.A)
_BARE_KEY = re.compile(r"[^:,{}\[\]]+")
_SPACE = re.compile(r"\s*")
# Some templates do not escape quotes, so a quote ends a string only if punctuation follows it.
_QUOTED = re.compile(r"""(["'])((?:\\.|[^\\])*?)\1(?=\s*(?:[,:)\]}]|\Z))""", re.S)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(.))", re.S)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"} | {c: c for c in "\\/\"'"}


def write_literal(value: Any, quote: str) -> str:
    """With a plain `quote`, a Python argument. With any other, Gemma 4's notation."""
    if quote in PLAIN_QUOTES:
        is_constant = value is None or isinstance(value, bool)
        return str(value) if is_constant else json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        members = (f"{key}:{write_literal(each, quote)}" for key, each in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(write_literal(each, quote) for each in value) + "]"
    return quote + value + quote if isinstance(value, str) else json.dumps(value)


def read_literal(text: str, start: int, quote: str = '"') -> tuple[Any, int]:
    """The value at `start` in any of the notations, and where it ends. Raises ValueError."""
    reader = _Reader(text, start, quote)
    try:
        return reader.value(), reader.at
    except RecursionError:
        raise ValueError("the value is nested too deeply") from None


class _Reader:
    """A recursive descent parser. `at` is its position in the text."""

    def __init__(self, text: str, at: int, quote: str) -> None:
        self._text = text
        self._quote = quote
        self.at = at

    def value(self) -> Any:
        if (string := self._string()) is not None:
            return string
        if self._skip("["):
            items = []
            while not self._skip("]"):
                items.append(self.value())
                self._skip(",")
            return items
        if self._skip("{"):
            members = {}
            while not self._skip("}"):
                key = self._key()
                members[key] = self.value()
                self._skip(",")
            return members
        word = self._match(_SCALAR)[0].lower()
        return _CONSTANTS[word] if word in _CONSTANTS else json.loads(word)

    def _key(self) -> str:
        key = self._string()
        if key is None:
            key = self._match(_BARE_KEY)[0].strip()
        if not self._skip(":"):
            raise ValueError("a key has no value")
        return key

    def _string(self) -> str | None:
        self._match(_SPACE)
        if self._text.startswith(PLAIN_QUOTES, self.at):
            decoded = _ESCAPE.sub(_unescape, self._match(_QUOTED)[2])
            # Join surrogate pairs, and replace lone surrogates.
            return decoded.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if not self._skip(self._quote):
            return None
        start = self.at
        end = self._text.index(self._quote, start)
        self.at = end + len(self._quote)
        return self._text[start:end]

    def _skip(self, expected: str) -> bool:
        self._match(_SPACE)
        is_next = self._text.startswith(expected, self.at)
        if is_next:
            self.at += len(expected)
        return is_next

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (match := pattern.match(self._text, self.at)):
            raise ValueError(f"no value at {self.at}")
        self.at = match.end()
        return match


def _unescape(escape: re.Match[str]) -> str:
    if digits := escape[1] or escape[2]:
        return chr(int(digits, 16))
    return _ESCAPED.get(escape[3], escape[0])
