"""Export and import. Both work on the data folder, with or without a running server.

The keys of an export are written out here and read in `record.py`. They are a
released format, so renaming a field of a record must not change them.
"""

import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

from sqlite_utils import Database

from sessions.errors import SessionsError, StartError
from sessions.pictures.picture import data_url
from sessions.records import Conversation, ConversationId, Message, Window
from sessions.store import idempotency, message_rows, pictures, rows
from sessions.store.bots.store import all_bots
from sessions.store.history import History
from sessions.store.sqlite import bulk, erasure, faults
from sessions.store.sqlite.database import FILE_NAME, DatabaseFile
from sessions.transfer import bots
from sessions.transfer.bots import IfTaken, ImportedBot
from sessions.transfer.omissions import Omissions
from sessions.transfer.reading import Imported
from sessions.transfer.record import PLAIN_VERSION, VERSION


class ImportCounts(NamedTuple):
    """The conversations that an import stored and skipped."""

    stored: int
    skipped: int
    bots: int = 0


def export(folder: Path, out: IO[bytes], owner: str | None = None) -> int:
    """Write a consistent snapshot as JSON Lines, and return the number of conversations."""
    faults.require_database(folder / FILE_NAME)
    sql = (
        "SELECT * FROM conversations"
        f" WHERE coalesce(?, owner) = owner AND {bulk.VISIBLE} ORDER BY id"
    )
    count = 0
    with closing(DatabaseFile(folder, serving=False)) as file, file.reading() as db:
        try:
            for bot in all_bots(db, owner):
                out.writelines(bots.export_line(db, bot))
            for row in db.query(sql, (owner,)):
                out.writelines(_line(db, row["owner"], rows.to_conversation(db, row)))
                count += 1
            out.flush()
        except BrokenPipeError:  # A reader such as `head` has closed the pipe: click exits quietly.
            raise
        except OSError as error:
            raise StartError(f"Cannot write the export: {error.strerror}.") from None
    return count


def _line(db: Database, owner: str, conversation: Conversation) -> Iterator[bytes]:
    """One conversation's line, in pieces, so that only one message is in memory at a time."""
    history = History(db, conversation)
    version = VERSION if conversation.bot or history.has_pictures() else PLAIN_VERSION
    head = _encode({"version": version, **_conversation_json(owner, conversation)})
    yield head.removesuffix(b"}") + b', "messages": ['
    separator = b""
    for message in history.read():
        images = [data_url(pictures.read(db, owner, each.id)) for each in message.images]
        yield separator + _encode(_message_json(message, images))
        separator = b", "
    yield b"]}\n"


def _conversation_json(owner: str, conversation: Conversation) -> dict[str, object]:
    if_any = {
        "memory": conversation.memory,
        "summary": rows.summary_json(conversation.summary),
        "next_summary": rows.summary_json(conversation.next_summary),
        "metadata": conversation.metadata,
        "bot": conversation.bot and conversation.bot.name,
        "shared": conversation.shared,
        "timezone": conversation.timezone,
        "has_own_tools": conversation.bot and not conversation.inherits_tools,
    }
    return {
        "owner": owner,
        "uuid": conversation.uuid,
        "format": {
            "template": conversation.format.template,
            "affixes": rows.affixes_json(conversation.format.affixes),
        },
        "settings": conversation.settings,
        "overflow": conversation.overflow,
        "tools": conversation.tools,
        "created": conversation.created,
        "updated": conversation.updated,
        "window": _window_json(conversation.window),
        **{key: value for key, value in if_any.items() if value},
    }


def _window_json(window: Window | None) -> dict[str, object] | None:
    if window is None:
        return None
    return {"start": window.start, "date": window.date, "key": window.key}


def _message_json(message: Message, images: list[str]) -> dict[str, object]:
    exported = {
        "role": message.role,
        "content": message.content,
        "images": images or None,
        "name": message.name,
        "speaker": message.speaker,
        "position": message.position,
        "tool_calls": message.tool_calls,
        "tool_call_id": message.tool_call_id,
        "id": message.id,
        "created": message.created,
        "metadata": message.metadata,
        "query_id": message.query_id,
        "stats": message.stats,
        "reasoning": message.reasoning,
        "response": message.response and message.response._asdict(),
        "pinned": message.pinned or None,
        "provenance": message.provenance,
    }
    return {key: value for key, value in exported.items() if value is not None}


def _encode(value: object) -> bytes:
    # ASCII, so that no text can break a line or send an escape code to a terminal.
    return json.dumps(value).encode()


def import_all(
    folder: Path, records: Iterable[Imported | ImportedBot], if_taken: IfTaken, omissions: Omissions
) -> ImportCounts:
    """Store all of the records at once, or none."""
    file = DatabaseFile(folder, serving=False)
    with closing(file), tempfile.TemporaryFile(dir=folder) as validated:
        new_bots = bots.NewBots(file, if_taken)
        conversations = new_bots.taken_out_of(records, omissions)
        count, last_ids = _validate(file, conversations, if_taken, omissions, validated)
        validated.seek(0)
        reserved = _reserve_ids(file, max(last_ids, default=0))
        try:
            stored = _store(file, validated, last_ids, reserved, if_taken, new_bots)
        except BaseException:
            erasure.erase_now(file)  # What the import has staged in vain.
            with suppress(SessionsError), file.writing() as db:
                message_rows.release_message_ids(
                    db, reserved
                )  # So that a second try keeps the ids too.
            raise
        erasure.erase_now(file)  # What the import has replaced.
    return ImportCounts(stored, count - stored, new_bots.stored)


def _validate(
    file: DatabaseFile,
    records: Iterable[Imported],
    if_taken: IfTaken,
    omissions: Omissions,
    out: IO[bytes],
) -> tuple[int, list[int]]:
    """Pickle the records that are not skipped.

    Returns the number of valid records, and each pickled record's `_last_id`.
    """
    count = 0
    seen: set[ConversationId] = set()
    last_ids = []
    earlier_uuids = _uuids_by_origin(file)
    for location, conversation_id, conversation, messages, left_out, is_named_by_title in records:
        with file.reading() as db:
            is_taken = rows.find_conversation(db, conversation_id) is not None
        if is_named_by_title and not is_taken:  # The chat may have had another title.
            origin = _origin(conversation_id, conversation.metadata.get("source_id"))
            if is_taken := origin in earlier_uuids:
                conversation = replace(conversation, uuid=earlier_uuids[origin])
                conversation_id = replace(conversation_id, uuid=conversation.uuid)
        if conversation_id in seen:
            problem = f"repeats the uuid {conversation.uuid!r}. Give each its own."
            omissions.invalid(f"{location} {problem}")
            continue
        try:
            pickled = pickle.dumps((conversation_id, conversation, messages))
        except RecursionError:
            omissions.invalid(f"{location} is nested too deep.")
            continue
        count += 1
        seen.add(conversation_id)
        if is_taken and if_taken == "fail":
            raise _taken(location, conversation.uuid)
        if not (is_taken and if_taken == "skip"):
            last_ids.append(_last_id(messages))
            omissions.counts.update(left_out)
            out.write(pickled)
    return count, last_ids


def _origin(conversation_id: ConversationId, source_id: str | None) -> tuple[object, ...]:
    """What stays when a chat gets another title. The uuid's hash tells the chat from its forks."""
    return conversation_id.owner, source_id, str(conversation_id.uuid).rpartition(" ")[2]


def _uuids_by_origin(file: DatabaseFile) -> dict[tuple[object, ...], str]:
    sql = (
        "SELECT uuid, owner, json_extract(metadata, '$.source_id') AS source_id"
        " FROM conversations WHERE source_id IS NOT NULL"
    )
    with file.reading() as db:
        found = db.execute(sql)
        return {_origin(ConversationId(uuid, owner), id): uuid for uuid, owner, id in found}


def _reserve_ids(file: DatabaseFile, last_id: int) -> range:
    """Messages keep their ids only in a new database. A server must not assign them meanwhile."""
    with file.writing() as db:
        if rows.highest_id(db, "messages"):
            return range(0)
        message_rows.reserve_message_ids(db, last_id)
    return range(1, last_id + 1)


def _store(
    file: DatabaseFile,
    validated: IO[bytes],
    last_ids: list[int],
    reserved: range,
    if_taken: IfTaken,
    new_bots: bots.NewBots,
) -> int:
    """Stage the pickled records and publish them. Returns how many were not skipped."""
    with bulk.staging(file) as staging:
        for last_id in last_ids:
            conversation_id, conversation, messages = pickle.load(validated)
            own_ids = [message.id for message in messages] if last_id in reserved else []
            staging.add(conversation_id.owner, conversation, messages, own_ids)
        new_bots.stage(staging)
        with file.writing() as db:
            staging.finish(db)
            _resolve_taken(db, staging.taken(db), if_taken)
            return staging.publish(db) - new_bots.publish(db)


def _resolve_taken(db: Database, taken: list[bulk.Taken], if_taken: IfTaken) -> None:
    """A server may also have taken a uuid since the validation."""
    if taken and if_taken == "fail":
        raise _taken("The file", str(taken[0].conversation_id.uuid))
    if if_taken == "skip":
        bulk.hide(db, (each.staged_row_id for each in taken))
        return
    bulk.hide(db, (each.visible_row_id for each in taken))
    for each in taken:
        idempotency.erase_all_quotes(db, each.conversation_id)


def _taken(location: str, uuid: str) -> StartError:
    return StartError(
        f"{location} has the uuid {uuid!r}, which is taken. "
        "Add --if-taken skip or --if-taken replace."
    )


def _last_id(messages: list[Message]) -> int:
    """The highest id, or 0 if one is missing or repeated."""
    ids = {message.id for message in messages}
    return max(ids) if ids and min(ids) > 0 and len(ids) == len(messages) else 0
