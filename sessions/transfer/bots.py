"""Bots in an export. A bot's line is like a conversation's, with its `documents` added."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import Field
from sqlite_utils import Database

from sessions.config.settings import Settings
from sessions.errors import StartError
from sessions.params.validation import Fields
from sessions.prompt.affix_template import Templates
from sessions.records import Bot, Conversation, ConversationId, Message, timestamp
from sessions.schemas.bots import BotName, DocumentText, Title
from sessions.store import rows
from sessions.store.bots import library, passages
from sessions.store.bots.store import new_library, write_bot
from sessions.store.sqlite import bulk
from sessions.store.sqlite.database import DatabaseFile
from sessions.transfer.omissions import Omissions
from sessions.transfer.record import VERSION, Time, validate_record

T = TypeVar("T")

IfTaken = Literal["fail", "skip", "replace"]
"""What an import does with a conversation's uuid, or a bot's name, that already exists."""


class _Document(Fields):
    title: Title
    text: DocumentText
    updated: Time | None = None


class _BotFields(Fields):
    name: BotName
    system: str = ""
    documents: list[_Document] = Field(fail_fast=True)


class ImportedBot(NamedTuple):
    location: str
    bot: Bot
    documents: list[_Document]


def export_line(db: Database, bot: Bot) -> Iterator[bytes]:
    """In pieces, so that only one document is in memory at a time."""
    head = {"version": VERSION, "owner": bot.owner, **rows.bot_definition(bot)}
    head |= {"created": bot.created, "updated": bot.updated}
    yield json.dumps(head).encode().removesuffix(b"}") + b', "documents": ['
    for number, (title, _, _, updated) in enumerate(library.listed(db, bot)):
        document = {"title": title, "updated": updated, "text": library.text_of(db, bot, title)}
        yield b", " * (number > 0) + json.dumps(document).encode()
    yield b"]}\n"


def validate_bot(
    location: str,
    record: dict[str, Any],
    templates: Templates,
    settings: Settings,
    owner: str | None,
) -> ImportedBot:
    own = _BotFields.parse(record, settings)
    shared_fields = {name: value for name, value in record.items() if name.lower() != "system"}
    conversation_id, described, messages = validate_record(
        shared_fields, templates, settings, owner
    )
    bot = Bot(
        name=own.name,
        owner=conversation_id.owner,
        system=own.system,
        messages=messages,
        created=described.created,
        updated=described.updated,
    ).with_setup_of(described)
    documents = {document.title: document for document in own.documents}
    return ImportedBot(location, bot, list(documents.values()))


class _Staged(NamedTuple):
    imported: ImportedBot
    library: Conversation
    spans: list[range]
    """The positions of each document's passages."""


class NewBots:
    """The bots of an import. They appear in the same transaction as its conversations."""

    def __init__(self, file: DatabaseFile, if_taken: IfTaken) -> None:
        self._file, self._if_taken = file, if_taken
        self._imported: dict[tuple[str, str], ImportedBot] = {}
        self._staged: list[_Staged] = []
        self.stored = 0

    def taken_out_of(self, records: Iterable[T | ImportedBot], omissions: Omissions) -> Iterator[T]:
        """Keeps the bots, and yields the other records."""
        for record in records:
            if not isinstance(record, ImportedBot):
                yield record
            elif (key := (record.bot.owner, record.bot.key)) in self._imported:
                omissions.invalid(f"{record.location} repeats the bot {record.bot.name!r}.")
            else:
                with self._file.reading() as db:
                    self._old(db, record)
                self._imported[key] = record

    def stage(self, staging: bulk.Staging) -> None:
        for imported in self._imported.values():
            messages: list[Message] = []
            spans = []
            for document in imported.documents:
                start = len(messages)
                messages += library.as_messages(
                    passages.split(document.title, document.text), start
                )
                spans.append(range(start, len(messages)))
            self._staged.append(_Staged(imported, new_library(), spans))
            staging.add(bulk.LIBRARY, self._staged[-1].library, messages)

    def publish(self, db: Database) -> int:
        """Call this once the staged conversations are published. Returns how many are libraries."""
        for imported, staged, spans in self._staged:
            row_id = rows.require_conversation(db, ConversationId(staged.uuid, bulk.LIBRARY)).id
            old = self._old(db, imported)
            if old and self._if_taken == "skip":
                bulk.hide(db, [row_id])
                continue
            bulk.hide(db, [old.library] if old else [])
            write_bot(db, replace(imported.bot, library=row_id))
            for document, span in zip(imported.documents, spans, strict=True):
                updated = str(document.updated or timestamp())
                library.insert_row(db, row_id, document.title, document.text, span, updated)
            self.stored += 1
        return len(self._staged)

    def _old(self, db: Database, imported: ImportedBot) -> Bot | None:
        old = rows.find_bot(db, imported.bot.owner, imported.bot.name)
        if old and self._if_taken == "fail":
            raise StartError(
                f"{imported.location} has the bot {old.name!r}, whose name is taken. "
                "Add --if-taken skip or --if-taken replace."
            )
        return old
