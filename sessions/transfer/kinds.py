"""The kinds of file that can be imported, and telling which kind a record is."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sessions.records import Json
from sessions.transfer.formats import (
    chatgpt,
    open_webui,
    sharegpt,
    sillytavern,
    text_generation_webui,
)
from sessions.transfer.json_records import Records, in_lower_case
from sessions.transfer.omissions import Omissions
from sessions.transfer.transcript import Converted


class Kind(NamedTuple):
    """A format. Its tests get a record's fields, with the keys in lower case and without nulls."""

    name: str
    matches: Callable[[Json], bool]
    read: Callable[[Any], Converted]
    continues: Callable[[Json], bool] | None = None
    """For a format with one line for each message: whether a line belongs to the lines before it.
    `read` then gets the list of lines."""


def _is_export(fields: Json) -> bool:
    return "version" in fields and "format" in fields and "messages" in fields


EXPORT = Kind("chat-sessions exports", _is_export, lambda record: Converted(record, Counter()))
KINDS = (
    EXPORT,
    Kind("Open WebUI exports", open_webui.matches, open_webui.read),
    Kind("OpenAI or ShareGPT messages", sharegpt.matches, sharegpt.read),
    Kind("SillyTavern chats", sillytavern.matches, sillytavern.read, sillytavern.is_message),
    Kind("text-generation-webui chats", text_generation_webui.matches, text_generation_webui.read),
    Kind("ChatGPT exports", chatgpt.matches, chatgpt.read),
)
"""The first kind that matches a record reads it."""

KNOWN_KINDS = (
    "Import reads these, as JSON or JSON Lines: "
    f"{', '.join(kind.name for kind in KINDS[:-1])} and {KINDS[-1].name}."
)


def with_kinds(records: Records, omissions: Omissions) -> Iterator[tuple[str, Kind, Any]]:
    """Each conversation's location, its kind, and the value that the kind's reader takes."""
    unfinished: tuple[str, Kind, list[Any]] | None = None
    for location, value in records:
        record = {"messages": value} if isinstance(value, list) else value
        fields = in_lower_case(record)
        kind = next((kind for kind in KINDS if kind.matches(fields)), None)
        if kind is None:
            omissions.invalid(f"{location} is of no known kind.")
            continue
        if unfinished:
            _, unfinished_kind, lines = unfinished
            if kind is unfinished_kind and kind.continues and kind.continues(fields):
                lines.append(record)
                continue
            yield unfinished
            unfinished = None
        if kind.continues:
            unfinished = location, kind, [record]
        else:
            yield location, kind, record
    if unfinished:
        yield unfinished
