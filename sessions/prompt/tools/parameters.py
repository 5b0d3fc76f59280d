"""Arguments that are written parameter by parameter, not as one JSON object.

One description covers `<parameter=city>Oslo</parameter>`, `city:<|"|>Oslo<|"|>` and `city="Oslo"`.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sessions.prompt.tools.literals import read_literal, write_literal
from sessions.records import Json

_UNDECLARED_KEY = r"""[^\s<>"'=:,(){}][^\n<>"'=:,(){}]{0,127}?"""
_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.S)


@dataclass(frozen=True)
class Reading:
    """What was read from a call's parameters."""

    values: dict[str, list[Any]]
    """The possible meanings of each value, best first. Empty for a value that is unreadable."""
    end: int | None
    """Where the call's closing markup starts. None if the text is unfinished or malformed."""

    def best_values(self) -> dict[str, Any]:
        """The best meaning of each value. Every value must be readable."""
        return {key: meanings[0] for key, meanings in self.values.items()}


@dataclass(frozen=True, kw_only=True)
class ParameterSyntax:
    """A parameter is `first_key` or `next_key`, the key, and the value in its markup."""

    first_key: str
    next_key: str
    before_string: str
    after_string: str
    before_other: str
    """This and `after_other` surround a value that is not a string."""
    after_other: str
    has_cdata: bool = False
    """A string may be wrapped in an XML CDATA section."""

    @property
    def markup(self) -> str:
        """All of the markup, to look for special tokens in."""
        return "".join(value for value in vars(self).values() if isinstance(value, str))

    @property
    def quote(self) -> str | None:
        """The quote around strings, if values are literals and not bare text between tags."""
        is_quoted = self.before_string == self.before_other + self.after_string
        return self.after_string if is_quoted and not self.after_other else None

    def write(self, arguments: Json) -> str:
        written = []
        for key, value in arguments.items():
            if self.quote:
                written.append(key + self.before_other + write_literal(value, self.quote))
            elif isinstance(value, str):
                written.append(key + self.before_string + value + self.after_string)
            else:
                text = json.dumps(value, ensure_ascii=False)
                written.append(key + self.before_other + text + self.after_other)
        return self.first_key + self.next_key.join(written) if written else ""

    def could_begin(self, text: str, middle: str, closing: str, keys: Collection[str]) -> bool:
        """Whether `text` is the start of the markup up to the first value, or of an empty call."""
        starts = [closing]
        for before in (self.before_string, self.before_other):
            starts += [self.first_key + key + before for key in keys]
        return any(rest_of(middle + start, text) is not None for start in starts)

    def read(self, text: str, middle: str, closing: str, keys: Collection[str]) -> Reading:
        """Read `middle`, the parameters and `closing`. White space around markup may vary.

        `keys` are the declared keys, which may hold any character.
        """
        values: dict[str, list[Any]] = {}
        if not (opened := re.match(_loose(middle), text)):
            return Reading(values, None)
        at = opened.end()
        key = "|".join([*map(re.escape, keys), _UNDECLARED_KEY])
        before = _loose(self.before_other, then_value=True)
        if not self.quote:
            before = f"(?P<string>{_loose(self.before_string, then_value=True)})|{before}"
        while not re.compile(_loose(closing)).match(text, at):
            to_key = _loose(self.next_key if values else self.first_key)
            header = re.compile(rf"{to_key}\s*(?P<key>{key})(?:{before})").match(text, at)
            if not header:
                return Reading(values, None)
            try:
                values[header["key"]], at = self._read_value(text, header, closing)
            except ValueError:
                return Reading(values | {header["key"]: []}, None)
        return Reading(values, at)

    def _read_value(self, text: str, header: re.Match[str], closing: str) -> tuple[list[Any], int]:
        start = header.end()
        if self.quote:
            value, end = read_literal(text, start, self.quote)
            return _meanings(value, is_string=True) if isinstance(value, str) else [value], end
        after = self.after_string if header["string"] else self.after_other
        # Values are not escaped, so the closing tag counts only if more markup follows it.
        padding = re.escape(after.removesuffix(after.lstrip()))
        follows = f"{_loose(self.next_key)}|{_loose(closing)}"
        ending = re.compile(rf"(?:{padding})?{re.escape(after.strip())}(?={follows})")
        if not (found := ending.search(text, start)):
            raise ValueError("the value has no end")
        value = text[start : found.start()]
        if self.has_cdata and (section := _CDATA.fullmatch(value)):
            return _meanings(section[1], is_string=True), found.end()
        is_string = bool(header["string"]) and self.before_string != self.before_other
        return _meanings(value, is_string=is_string), found.end()


PYTHON_ARGUMENTS = ParameterSyntax(
    first_key="",
    next_key=", ",
    before_string='="',
    after_string='"',
    before_other="=",
    after_other="",
)


def _meanings(text: str, *, is_string: bool) -> list[Any]:
    """`7` can be a number or a string, and only the schema can tell which."""
    with suppress(ValueError):
        value, end = read_literal(text, 0)
        if not (isinstance(value, str) or text[end:].strip()):
            return [text, value] if is_string else [value, text]
    return [text]


def _loose(markup: str, *, then_value: bool = False) -> str:
    """A pattern for `markup`, with any white space before each of its tags and words.

    With `then_value`, the white space that `markup` ends with is matched too, but no more.
    """
    words = re.findall(r"<[^<>\s]*>|[^<\s]+|<", markup)
    pattern = "".join(rf"\s*{re.escape(word)}" for word in words)
    padding = markup[len(markup.rstrip()) :]
    return f"{pattern}(?:{re.escape(padding)})?" if then_value else pattern


def rest_of(markup: str, said: str) -> str | None:
    """What remains of `markup` after `said`, or None if they differ in more than white space."""
    rest = markup
    for character in said:
        if not character.isspace():
            rest = rest.lstrip()
        if rest.startswith(character):
            rest = rest[1:]
        elif not character.isspace():
            return None
    return rest
