"""Reading a file for `sessions import`: each record is converted, named and validated."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from typing import Any, NamedTuple

from pydantic import ValidationError

from sessions.config.settings import Settings
from sessions.errors import InvalidBody, SessionsError, StartError
from sessions.hashing import digest
from sessions.params.validation import first_problem
from sessions.prompt.affix_template import Templates
from sessions.records import Conversation, ConversationId, Message
from sessions.transfer.bots import ImportedBot, validate_bot
from sessions.transfer.json_records import Records, in_lower_case, read_records
from sessions.transfer.kinds import EXPORT, KNOWN_KINDS, Kind, with_kinds
from sessions.transfer.left_out import LeftOut
from sessions.transfer.omissions import Omissions
from sessions.transfer.record import validate_record
from sessions.transfer.sources import CHATGPT_GROUPS, Source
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
    is_named_by_title: bool


class _Names:
    """Gives a chat program's conversations uuids that show their titles.

    A hash keeps equal titles apart. It is the same at each import, so `--if-taken` applies.
    """

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def fields(self, origin: Origin, file_title: str, value: object) -> dict[str, Any]:
        """The record's `uuid` and `metadata`. `value` is the conversation as the file has it."""
        title = origin.title or file_title
        printable = "".join(char if char.isprintable() else " " for char in title)
        words = printable.lstrip()[:_TITLE_LENGTH_IN_UUID].split()
        uuid = " ".join([*words, digest(origin.id or value)[:8]])
        self._uses[origin.id or uuid] += 1
        if (uses := self._uses[origin.id or uuid]) > 1:  # As with an old and a new export.
            uuid += f"-{uses}"
        labels = {"title": title, "source_id": origin.id}
        metadata = {key: text[:_LABEL_LENGTH] for key, text in labels.items() if text}
        return {"uuid": uuid, "metadata": metadata}


def read_conversations(
    sources: Iterable[Source], settings: Settings, owner: str | None, omissions: Omissions
) -> Iterator[Imported | ImportedBot]:
    """Validate and yield each conversation or bot. `owner` overrides each record's owner."""
    templates = Templates(settings.template_dir)
    names = _Names()
    # An export must import whole, even if its server ran with higher limits than this one.
    unlimited = replace(settings, **dict.fromkeys(_LIMITS, sys.maxsize))  # type: ignore[arg-type]
    any_known = any_valid = False
    for source in sources:
        for location, kind, value in with_kinds(_records(source, omissions), omissions):
            any_known = True
            if kind is EXPORT:
                omissions.note_backup()
            try:
                record, left_out, origin, invalid_messages = _convert(kind, value)
                if origin:
                    record |= names.fields(origin, source.title, value)
                limits = unlimited if "version" in record else settings
                imported: Imported | ImportedBot
                if kind is EXPORT and "documents" in in_lower_case(record):
                    imported = validate_bot(location, record, templates, limits, owner)
                else:
                    validated = validate_record(record, templates, limits, owner)
                    imported = Imported(location, *validated, left_out, origin is not None)
            except SessionsError as error:
                omissions.invalid(f"{location}: {_describe(error)}")
            except RecursionError:
                omissions.invalid(f"{location} is nested too deep.")
            else:
                any_valid = True
                for problem in invalid_messages:
                    omissions.invalid(f"{location}: {problem}", LeftOut.INVALID_MESSAGES)
                yield imported
    if omissions.problems and not any_valid:
        raise StartError(omissions.problems[0] + ("" if any_known else f" {KNOWN_KINDS}"))


def _records(source: Source, omissions: Omissions) -> Records:
    for location, value in read_records(source, omissions):
        chats = in_lower_case(value).get("chats") if source.title == CHATGPT_GROUPS else None
        if isinstance(chats, list):
            omissions.leave_out(LeftOut.GROUP_CHATS, len(chats))
        else:
            yield location, value


def _convert(kind: Kind, value: object) -> Converted:
    try:
        return kind.read(value)
    except ValidationError as error:
        field, problem = first_problem(error)
        raise InvalidBody.about(field, f"{problem}.") from None


def _describe(error: SessionsError) -> str:
    is_about_whole_record = error.field == "" and error.problem
    return f"a conversation {error.problem}" if is_about_whole_record else str(error)
