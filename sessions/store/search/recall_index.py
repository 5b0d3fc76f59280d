"""The recall index: a ranked search in one conversation, and the upkeep of its stored blocks.

FTS5 is not used. Before SQLite 3.42 it cannot erase a deleted message's words, and its statistics
would span the conversations of all API keys.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice

from sqlite_utils import Database

from sessions.errors import Busy, DatabaseDamaged, DiskFull
from sessions.records import ConversationId, Message
from sessions.store import message_rows
from sessions.store.search import other_rooms, ranking, recall_blocks
from sessions.store.search.ranking import Search
from sessions.store.search.recall_blocks import Block, Row, Span
from sessions.store.sqlite.database import DatabaseFile

_BLOCKS_PER_WRITE = 8

_Built = tuple[Span, list[Row], Block]


def ranked(
    db: Database, conversation_row_id: int, start: int, end: int, search: Search
) -> Iterator[Message]:
    """The messages from position `start` to before `end` that match, the best first.

    The order depends only on the messages that are searched.
    """
    blocks = recall_blocks.read(db, conversation_row_id, start, end)
    if search.speaker:
        blocks = chain(other_rooms.blocks(db, conversation_row_id, search.speaker), blocks)
    for position in ranking.best_positions(blocks, search):
        if position >= other_rooms.FIRST_POSITION:
            yield other_rooms.message(db, position)
        else:
            yield from list(
                message_rows.read_messages(db, conversation_row_id, position, position + 1)
            )


def update(
    file: DatabaseFile,
    conversation_id: ConversationId,
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Store the blocks that a conversation lacks, if possible. Call it outside any transaction."""
    with suppress(Busy, DatabaseDamaged):
        with file.reading() as db:
            sql = "SELECT id FROM conversations WHERE owner = ? AND uuid = ?"
            found = db.execute(sql, conversation_id.key).fetchone()
        if found:
            update_row(file, found[0], conversation_id.owner, should_stop)


def update_row(
    file: DatabaseFile, row_id: int, owner: str, should_stop: Callable[[], bool] = lambda: False
) -> None:
    with suppress(Busy, DiskFull, DatabaseDamaged):
        with file.reading() as db:
            spans = recall_blocks.spans(
                db, row_id, message_rows.MIN_POSITION, message_rows.MAX_POSITION
            )
        gaps = [span for span in spans if span.block_id is None]
        missing = (built for gap in gaps for built in _fill(file, row_id, gap, should_stop))
        while batch := list(islice(missing, _BLOCKS_PER_WRITE)):
            with file.writing_if_free(owner) as db:
                for span, source, block in batch:
                    if recall_blocks.next_rows(db, row_id, span)[0] == source:
                        recall_blocks.store(db, row_id, span, block)


def _fill(
    file: DatabaseFile, row_id: int, gap: Span, should_stop: Callable[[], bool]
) -> Iterator[_Built]:
    """Build the blocks of a gap. The newest messages wait until they fill one."""
    while not should_stop():
        with file.reading() as db:
            source, is_full = recall_blocks.next_rows(db, row_id, gap)
        if not source or (gap.end == message_rows.MAX_POSITION and not is_full):
            return
        end = source[-1][0] + 1 if is_full else gap.end
        yield Span(gap.start, end), source, recall_blocks.build(source)
        gap = Span(end, gap.end)
