"""The recall index: a ranked search in one conversation, and the upkeep of its stored blocks.

FTS5 is not used. Before SQLite 3.42 it cannot erase a deleted message's words, and its statistics
would span the conversations of all API keys.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from sqlite_utils import Database

from sessions.errors import Busy, DatabaseDamaged, DiskFull
from sessions.records import ConversationId, Message
from sessions.store import rows
from sessions.store.search import ranking, recall_blocks
from sessions.store.search.recall_blocks import Block, Row, Span
from sessions.store.sqlite.database import DatabaseFile

_BLOCKS_PER_WRITE = 8

_Built = tuple[Span, list[Row], Block]


def ranked(
    db: Database,
    conversation_row_id: int,
    start: int,
    end: int,
    text: str,
    speaker: str | None = None,
    for_recall: bool = False,
) -> Iterator[Message]:
    """The messages from position `start` to before `end` that match `text`, the best first.

    `speaker` is the name of whoever asks. The order depends only on the messages in the range.
    """
    blocks = recall_blocks.read(db, conversation_row_id, start, end)
    for position in ranking.best_positions(blocks, text, speaker, for_recall):
        yield from list(rows.read_messages(db, conversation_row_id, position, position + 1))


def update(
    file: DatabaseFile,
    conversation_id: ConversationId,
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Store the blocks that a conversation lacks, if possible. Call it outside any transaction."""
    with suppress(Busy, DiskFull, DatabaseDamaged):
        with file.reading() as db:
            sql = "SELECT id FROM conversations WHERE owner = ? AND uuid = ?"
            if not (found := db.execute(sql, conversation_id.key).fetchone()):
                return
            row_id = found[0]
            spans = recall_blocks.spans(db, row_id, rows.MIN_POSITION, rows.MAX_POSITION)
        gaps = [span for span in spans if span.block_id is None]
        missing = (built for gap in gaps for built in _fill(file, row_id, gap, should_stop))
        while batch := list(islice(missing, _BLOCKS_PER_WRITE)):
            with file.writing_if_free(conversation_id.owner) as db:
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
        if not source or (gap.end == rows.MAX_POSITION and not is_full):
            return
        end = source[-1][0] + 1 if is_full else gap.end
        yield Span(gap.start, end), source, recall_blocks.build(source)
        gap = Span(end, gap.end)
