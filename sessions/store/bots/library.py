"""A bot's documents, and the search in their passages.

The passages are the messages of a hidden conversation, the bot's library. So they have the same
index as messages have, and are staged, deleted and erased in the same way. A passage's id is its
message's `name`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sqlite_utils import Database

from sessions.errors import NotFound, TooLarge
from sessions.records import Bot, Message, Passage, timestamp
from sessions.store import message_rows, rows
from sessions.store.bots import vectors
from sessions.store.search import ranking, recall_blocks

_MAX_CHARACTERS = 50_000_000
_MAX_DOCUMENTS = 10_000


class Document(NamedTuple):
    title: str
    characters: int
    passages: int
    updated: str


def listed(db: Database, bot: Bot) -> list[Document]:
    sql = (
        "SELECT title, characters, end_position - start_position, updated"
        " FROM documents WHERE library = ? ORDER BY title"
    )
    return [*map(Document._make, db.execute(sql, (bot.library,)))]


def text_of(db: Database, bot: Bot, title: str) -> str | None:
    sql = "SELECT text FROM documents WHERE library = ? AND title = ?"
    row = db.execute(sql, (bot.library, title)).fetchone()
    return str(row[0]) if row else None


def unknown_document(title: str) -> NotFound:
    return NotFound(f"This bot has no document {title[:80]!r}.")


def as_messages(passages: Iterable[Passage], start: int) -> Iterator[Message]:
    for position, passage in enumerate(passages, start):
        labels = [passage.document, passage.heading]
        yield Message("system", passage.labelled, passage.id, position, metadata=labels)


def add(db: Database, bot: Bot, title: str, text: str, passages: Sequence[Passage]) -> None:
    """Replace any document of this title. A passage that stays the same keeps its vector."""
    old_ids = _remove_passages(db, bot, title)
    count, characters, start = db.execute(
        "SELECT count(*), total(characters), ifnull(max(end_position), 0)"
        " FROM documents WHERE library = ?",
        (bot.library,),
    ).fetchone()
    if count >= _MAX_DOCUMENTS or characters + len(text) > _MAX_CHARACTERS:
        limits = f"{_MAX_DOCUMENTS:,} documents and {_MAX_CHARACTERS:,} characters"
        raise TooLarge(f"A bot holds at most {limits}. Delete a document first.")
    now = timestamp()
    numbered = enumerate(as_messages(passages, start), rows.highest_id(db, "messages") + 1)
    message_rows.insert_messages(
        db, bot.library, (m._replace(id=id, created=now) for id, m in numbered)
    )
    insert_row(db, bot.library, title, text, range(start, start + len(passages)), now)
    vectors.delete(db, bot, old_ids - {passage.id for passage in passages})


def insert_row(
    db: Database, library: int, title: str, text: str, positions: range, updated: str
) -> None:
    db.execute(
        "INSERT INTO documents (library, title, start_position, end_position, characters, updated,"
        " text) VALUES (?, ?, ?, ?, ?, ?, ?)",
        (library, title, positions.start, positions.stop, len(text), updated, text),
    )


def remove(db: Database, bot: Bot, title: str) -> None:
    if not (ids := _remove_passages(db, bot, title)):
        raise unknown_document(title)
    vectors.delete(db, bot, ids)


def passages_by_id(db: Database, bot: Bot, ids: Iterable[str]) -> list[Passage]:
    """Those that still exist."""
    sql = (
        f"SELECT {message_rows.MESSAGE_COLUMNS} FROM messages INDEXED BY messages_by_speaker"
        " WHERE conversation_id = ? AND name = ?"
    )
    found = (db.execute(sql, (bot.library, id)).fetchone() for id in ids)
    return [_to_passage(message_rows.to_message(row)) for row in found if row]


def ranked(db: Database, bot: Bot, text: str, meaning: vectors.Meaning | None) -> Iterator[Passage]:
    """The passages that match, the best first."""
    blocks = recall_blocks.read(
        db, bot.library, message_rows.MIN_POSITION, message_rows.MAX_POSITION
    )
    similar = vectors.similarities(db, bot, meaning) if meaning else None
    for position in ranking.best_passages(blocks, text, similar):
        yield from map(
            _to_passage, list(message_rows.read_messages(db, bot.library, position, position + 1))
        )


def _to_passage(message: Message) -> Passage:
    labels = Passage(str(message.name), *message.metadata)
    return labels._replace(text=message.content.removeprefix(labels.labelled))


def _remove_passages(db: Database, bot: Bot, title: str) -> set[str]:
    """Remove a document, if it exists, and return the ids of its passages."""
    where = "FROM documents WHERE library = ? AND title = ?"
    span = db.execute(
        f"SELECT start_position, end_position {where}", (bot.library, title)
    ).fetchone()
    if not span:
        return set()
    db.execute(f"DELETE {where}", (bot.library, title))
    where = "FROM messages WHERE conversation_id = ? AND position >= ? AND position < ?"
    ids = {id for (id,) in db.execute(f"SELECT name {where}", (bot.library, *span))}
    db.execute(f"DELETE {where}", (bot.library, *span))
    return ids
