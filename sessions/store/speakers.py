"""Finding and removing the messages of one speaker, with the replies to them."""

from contextlib import closing

from sqlite_utils import Database

from sessions.records import Message
from sessions.store import rows
from sessions.store.editor import Editor
from sessions.store.sqlite import bulk

_BY_NAME = "FROM messages INDEXED BY messages_by_speaker WHERE name = :name"


def uuids_with(db: Database, owner: str, name: str) -> list[str]:
    found = db.execute(
        "SELECT uuid FROM conversations c WHERE owner = :owner"
        f" AND EXISTS (SELECT 1 {_BY_NAME} AND conversation_id = c.id)",
        {"owner": owner, "name": name},
    )
    return [uuid for (uuid,) in found]


def remove_batch(db: Database, editor: Editor, name: str) -> list[int]:
    """Remove the speaker's oldest messages, and return the ids. A reply goes with its query."""
    found = db.execute(
        f"SELECT {rows.MESSAGE_COLUMNS} {_BY_NAME} AND conversation_id = :id ORDER BY position",
        {"id": editor.conversation.id, "name": name},
    )
    batch: dict[int, Message] = {}
    size = 0
    with closing(found):
        for message in map(rows.to_message, found):
            for each in (message, *_replies_to(editor, message)):
                batch[each.id] = each
                size += bulk.size_of(each)
            if size >= bulk.BATCH_BYTES:
                break
    if not batch:
        return []
    editor.change_summaries(lambda summary: summary.without_mentions(name))
    return editor.remove(list(batch.values()))


def _replies_to(editor: Editor, query: Message) -> list[Message]:
    """The replies and tool results between a user message and the next.

    A reply to an appended line has no `query_id`, so the order decides.
    """
    if query.role != "user":
        return []
    replies = []
    with closing(editor.read(query.position + 1)) as later:
        for message in later:
            if message.role == "user" or message.query_id not in (None, query.id):
                break
            if message.role != "system":
                replies.append(message)
    return replies
