"""A speaker's lines in a bot's other shared rooms, as further messages for the ranking.

The one query here decides what may leave a room. It is run for each turn, so a room that is no
longer shared, or a line that was removed, is never recalled again.
"""

from collections.abc import Iterator

from sqlite_utils import Database

from sessions.records import Message
from sessions.store import message_rows
from sessions.store.search import recall_blocks
from sessions.store.search.recall_blocks import Block

FIRST_POSITION = 2**61
"""In the ranking, such a line has this position plus its id."""

_MAX_LINES = 5000
_LINE_BYTES = 2000


def blocks(db: Database, conversation_row_id: int, speaker: str) -> Iterator[Block]:
    newest = db.execute(
        f"""
        SELECT {FIRST_POSITION} + m.id, substr(CAST(content AS BLOB), 1, {_LINE_BYTES}),
            name, m.created
        FROM conversations here
        CROSS JOIN messages m INDEXED BY lines_of_speaker
        CROSS JOIN conversations there
        WHERE here.id = :here AND speaker = :speaker AND role = 'user'
            AND there.id = m.conversation_id AND there.id != here.id
            AND there.shared AND there.owner = here.owner AND there.bot = here.bot
        ORDER BY m.id DESC LIMIT {_MAX_LINES}
        """,
        {"here": conversation_row_id, "speaker": speaker},
    )
    return recall_blocks.of_rows(reversed(newest.fetchall()))


def message(db: Database, position: int) -> Message:
    uuid, *row = db.execute(
        "SELECT (SELECT uuid FROM conversations WHERE id = conversation_id),"
        f" {message_rows.MESSAGE_COLUMNS} FROM messages WHERE id = ?",
        (position - FIRST_POSITION,),
    ).fetchone()
    return message_rows.to_message(row)._replace(room=uuid)
