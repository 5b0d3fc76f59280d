"""The store's part for bots and their documents. Each method takes effect in one transaction."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from sqlite_utils import Database

from sessions.backends.embedding.base import Vectors
from sessions.caller import Caller
from sessions.errors import Conflict, UnknownBot
from sessions.records import (
    INHERITED,
    Bot,
    Conversation,
    ConversationId,
    Json,
    Passage,
    new_revision,
    timestamp,
)
from sessions.store import idempotency, message_rows, rows
from sessions.store.bots import library, passages, vectors
from sessions.store.search import recall_index
from sessions.store.sqlite import bulk
from sessions.store.sqlite.database import DatabaseFile, repeated_with_room

_IN_PROMPTS = ("name", "system", "messages", "format", "tools")


class BotStore:
    def __init__(self, file: DatabaseFile) -> None:
        self._file = file

    def find(self, owner: str, name: str) -> Bot | None:
        with self._file.reading() as db:
            return rows.find_bot(db, owner, name)

    def require(self, owner: str, name: str) -> Bot:
        with self._file.reading() as db:
            return _require(db, owner, name)

    def all(self, owner: str | None = None) -> list[Bot]:
        """Those of one owner or of all."""
        with self._file.reading() as db:
            return list(all_bots(db, owner))

    def rooms(self, bot: Bot, count: int = -1) -> list[ConversationId]:
        """Last used first."""
        sql = "SELECT uuid FROM conversations WHERE owner = ? AND bot = ?"
        with self._file.reading() as db:
            found = db.execute(f"{sql} ORDER BY updated DESC LIMIT ?", (bot.owner, bot.key, count))
            return [ConversationId(uuid, bot.owner) for (uuid,) in found]

    def room_count(self, bot: Bot) -> int:
        with self._file.reading() as db:
            return _room_count(db, bot)

    @repeated_with_room
    def put(self, caller: Caller, bot: Bot, if_updated: str | None) -> Json:
        """Create a bot, or replace all of it but its documents."""
        with self._writing(caller) as db:
            old = rows.find_bot(db, caller.owner, bot.name)
            if if_updated not in (None, old.updated if old else ""):
                problem = "The bot has changed since if_updated was read. Read it again."
                raise Conflict(problem, field="if_updated")
            if not old:
                bot = replace(
                    bot, library=rows.insert_conversation(db, bulk.LIBRARY, new_library())
                )
                write_bot(db, bot)
            elif _stored(bot) != _stored(old):
                revision = old.revision if _prompt_text(bot) == _prompt_text(old) else ""
                kept = replace(bot, created=old.created, library=old.library, revision=revision)
                write_bot(db, kept)
            return _keep(db, caller, {"name": bot.name, "created": old is None})

    @repeated_with_room
    def delete(self, caller: Caller, name: str) -> Json:
        with self._writing(caller) as db:
            bot = _require(db, caller.owner, name)
            if count := _room_count(db, bot):
                problem = f"This bot still has rooms ({count})."
                raise Conflict(f"{problem} To delete them too, add with_rooms=true.", rooms=count)
            db.execute("DELETE FROM bots WHERE owner = ? AND key = ?", (caller.owner, bot.key))
            bulk.delete(db, bot.library)
            return _keep(db, caller, {"name": bot.name, "deleted": True})

    def documents(self, bot: Bot) -> list[library.Document]:
        with self._file.reading() as db:
            return library.listed(db, bot)

    def document_text(self, bot: Bot, title: str) -> str:
        with self._file.reading() as db:
            if (text := library.text_of(db, bot, title)) is None:
                raise library.unknown_document(title)
            return text

    @repeated_with_room
    def put_document(self, caller: Caller, name: str, title: str, text: str) -> Json:
        """The same text again changes nothing, so that a bot can send it at each start."""
        pieces = passages.split(title, text)
        with self._writing(caller) as db:
            bot = _require(db, caller.owner, name)
            if text != (old := library.text_of(db, bot, title)):
                library.add(db, bot, title, text, pieces)
                _touch(db, bot)
            return _keep(db, caller, {"passages": len(pieces), "created": old is None})

    @repeated_with_room
    def delete_document(self, caller: Caller, name: str, title: str) -> Json:
        with self._writing(caller) as db:
            bot = _require(db, caller.owner, name)
            library.remove(db, bot, title)
            _touch(db, bot)
            return _keep(db, caller, {"deleted": True})

    def passages(self, bot: Bot, ids: Iterable[str]) -> list[Passage]:
        with self._file.reading() as db:
            return library.passages_by_id(db, bot, ids)

    @contextmanager
    def ranked(
        self, bot: Bot, text: str, meaning: vectors.Meaning | None
    ) -> Iterator[Iterator[Passage]]:
        """`History.passages`, for a request outside any room."""
        with self._file.reading() as db:
            yield library.ranked(db, _require(db, bot.owner, bot.name), text, meaning)

    def index(self, bot: Bot) -> None:
        """Bring the index of its words up to date. A search is only slower without that."""
        recall_index.update_row(self._file, bot.library, bulk.LIBRARY)

    def embedded(self, bot: Bot, model: str) -> int:
        with self._file.reading() as db:
            return vectors.count(db, bot, model)

    def not_embedded(
        self, bot: Bot, model: str, limit: int, before: int = message_rows.MAX_POSITION
    ) -> list[tuple[int, str, str]]:
        with self._file.reading() as db:
            return vectors.missing(db, bot, model, limit, before)

    def add_vectors(self, bot: Bot, model: str, ids: Sequence[str], found: Vectors) -> None:
        with self._file.writing_batch() as db:
            vectors.insert(db, bot, model, ids, found)

    @contextmanager
    def _writing(self, caller: Caller) -> Iterator[Database]:
        with self._file.writing(caller.owner) as db:
            idempotency.check(db, caller.owner, caller.idempotency_key)
            yield db


def all_bots(db: Database, owner: str | None) -> Iterator[Bot]:
    sql = "SELECT owner, key FROM bots WHERE coalesce(?, owner) = owner ORDER BY owner, key"
    for own, key in db.execute(sql, (owner,)).fetchall():
        yield _require(db, own, key)


def new_library() -> Conversation:
    return Conversation(uuid=new_revision(), format=INHERITED, settings={})


def write_bot(db: Database, bot: Bot) -> None:
    """What `bot` lacks of its times and its revision is made anew."""
    times = (bot.created or timestamp(), bot.updated or timestamp())
    definition = rows.to_json(rows.bot_definition(bot))
    db.execute(
        "INSERT OR REPLACE INTO bots (owner, key, definition, created, updated, revision, library)"
        " VALUES (?, ?, ?, ?, ?, ?, ?)",
        (bot.owner, bot.key, definition, *times, bot.revision or new_revision(), bot.library),
    )


def _require(db: Database, owner: str, name: str) -> Bot:
    if not (bot := rows.find_bot(db, owner, name)):
        raise UnknownBot(name)
    return bot


def _stored(bot: Bot) -> str | None:
    return rows.to_json(
        rows.bot_definition(replace(bot, settings=dict(sorted(bot.settings.items()))))
    )


def _prompt_text(bot: Bot) -> str | None:
    definition = rows.bot_definition(bot)
    return rows.to_json([*map(definition.get, _IN_PROMPTS), bot.settings.get("template_vars")])


def _room_count(db: Database, bot: Bot) -> int:
    sql = "SELECT count(*) FROM conversations WHERE owner = ? AND bot = ?"
    return int(db.execute(sql, (bot.owner, bot.key)).fetchone()[0])


def _touch(db: Database, bot: Bot) -> None:
    sql = "UPDATE bots SET updated = ? WHERE owner = ? AND key = ?"
    db.execute(sql, (timestamp(), bot.owner, bot.key))


def _keep(db: Database, caller: Caller, result: Json) -> Json:
    idempotency.keep(db, caller.conversation(""), caller.idempotency_key, result)
    return result
