"""Reading a file for `sessions import`: each record is converted, named and validated."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pydantic import ValidationError

from sessions.config.settings import Settings
from sessions.errors import InvalidBody, SessionsError, StartError
from sessions.hashing import digest
from sessions.params.validation import first_problem, whole_characters
from sessions.prompt.affix_template import Templates
from sessions.records import Conversation, ConversationId, Message
from sessions.transfer.json_records import NotJson, read_records
from sessions.transfer.kinds import Kind, unknown_kind, with_kinds
from sessions.transfer.left_out import LeftOut
from sessions.transfer.record import validate_record
from sessions.transfer.transcript import Converted, Origin

_LIMITS = [setting.name for setting in fields(Settings) if setting.name.startswith("max_")]
_TITLE_LENGTH_IN_UUID = 60
_LABEL_LENGTH = 512


class Imported(NamedTuple):
    """A validated conversation from a file, ready to store."""

    location: str
    """Where the file has it, such as `Line 7`, or `Line 1, record 3` in a JSON list."""
    conversation_id: ConversationId
    conversation: Conversation
    messages: list[Message]
    left_out: Counter[LeftOut]


class _Names:
    """Gives a chat program's conversations uuids that show their titles.

    A hash keeps equal titles apart. It is the same at each import, so `--if-taken` applies.
    """

    def __init__(self, file: BinaryIO) -> None:
        name = getattr(file, "name", None)
        stem = Path(name).stem if isinstance(name, str) and name != "<stdin>" else ""
        self._file_title = os.fsencode(stem).decode(errors="replace")
        self._uses: Counter[str] = Counter()

    def fields(self, origin: Origin, source: object) -> dict[str, Any]:
        """The record's `uuid` and `metadata`. `source` is the conversation as the file has it."""
        title = origin.title or self._file_title
        printable = "".join(char if char.isprintable() else " " for char in title)
        words = printable.lstrip()[:_TITLE_LENGTH_IN_UUID].split()
        uuid = " ".join([*words, digest(origin.id or source)[:8]])
        self._uses[uuid] += 1
        if self._uses[uuid] > 1:  # As when an old and a new export were joined.
            uuid += f"-{self._uses[uuid]}"
        labels = {"title": title, "source_id": origin.id}
        metadata = {key: text[:_LABEL_LENGTH] for key, text in labels.items() if text}
        return {"uuid": uuid, "metadata": metadata}


def read_conversations(file: BinaryIO, settings: Settings, owner: str | None) -> Iterator[Imported]:
    """Validate and yield each conversation in `file`. `owner` overrides each record's owner."""
    templates = Templates(settings.template_dir)
    names = _Names(file)
    # An export must import whole, even if its server ran with higher limits than this one.
    unlimited = replace(settings, **dict.fromkeys(_LIMITS, sys.maxsize))  # type: ignore[arg-type]
    for location, kind, value in with_kinds(_records(file)):
        try:
            # Done for each record, because it can copy its whole value several times.
            value = json.loads(whole_characters(json.dumps(value, ensure_ascii=False)))
            record, left_out, origin = _convert(kind, value)
            if origin:
                record |= names.fields(origin, value)
            limits = unlimited if "version" in record else settings
            yield Imported(location, *validate_record(record, templates, limits, owner), left_out)
        except SessionsError as error:
            raise StartError(f"{location}: {_describe(error)}") from None
        except RecursionError:
            raise StartError(f"{location} is nested too deep.") from None


def _records(file: BinaryIO) -> Iterator[tuple[str, Any]]:
    try:
        yield from read_records(file)
    except NotJson as error:
        raise unknown_kind(f"{error}, so the file") from None


def _convert(kind: Kind, value: object) -> Converted:
    try:
        return kind.read(value)
    except ValidationError as error:
        field, problem = first_problem(error)
        raise InvalidBody.about(field, f"{problem}.") from None


def _describe(error: SessionsError) -> str:
    is_about_whole_record = error.field == "" and error.problem
    message = f"a conversation {error.problem}" if is_about_whole_record else str(error)
    # The message may quote a key from the file, so escape terminal control characters.
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message)
