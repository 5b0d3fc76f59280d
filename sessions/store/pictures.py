"""The files of the messages' pictures, once for each API key. Each goes with its last message."""

from sqlite_utils import Database

from sessions.errors import NotFound
from sessions.pictures.picture import Picture
from sessions.records import Message

STAGED = "=staged "
"""Starts the owner of a conversation that is being copied. An id and the real owner follow."""


def keep(db: Database, conversation_row_id: int, message: Message) -> None:
    """Call this for each stored message with pictures."""
    sql = "SELECT owner FROM conversations WHERE id = ?"
    [owner] = db.execute(sql, (conversation_row_id,)).fetchone()
    owner = owner.split(" ", 2)[2] if owner.startswith(STAGED) else owner
    for picture in message.images:
        sql = "SELECT id FROM pictures WHERE owner = ? AND hash = ?"
        found = db.execute(sql, (owner, picture.id)).fetchone()
        row_id = found[0] if found else _insert(db, owner, picture)
        db.execute("INSERT OR IGNORE INTO picture_uses VALUES (?, ?)", (row_id, message.id))


def read(db: Database, owner: str, id: str) -> Picture:
    """Only a picture of a conversation that the owner can see."""
    found = db.execute(
        "SELECT hash, type, width, height, data FROM pictures p WHERE owner = :owner AND hash = :id"
        " AND EXISTS (SELECT 1 FROM picture_uses CROSS JOIN messages m CROSS JOIN conversations c"
        "  WHERE picture_id = p.id AND m.id = message_id AND c.id = conversation_id"
        "  AND c.owner = :owner)",
        {"owner": owner, "id": id},
    ).fetchone()
    if not found:
        raise _unknown()
    return Picture(*found)


def _insert(db: Database, owner: str, picture: Picture) -> int | None:
    if not picture.data:
        raise _unknown()
    sql = "INSERT INTO pictures (owner, hash, type, width, height, data) VALUES (?, ?, ?, ?, ?, ?)"
    values = (owner, picture.id, picture.type, picture.width, picture.height, picture.data)
    return db.execute(sql, values).lastrowid


def _unknown() -> NotFound:
    return NotFound("There is no such picture. Its message may have been deleted.")
