"""Reading and changing one conversation's messages inside a transaction."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from typing import Any

from sqlite_utils import Database

from sessions.conversation.records import Conversation, Message, Reply, Window, timestamp
from sessions.conversation.store import idempotency, rows
from sessions.conversation.store.rows import MAX_POSITION, MIN_POSITION
from sessions.errors import Conflict, NotFound

_MESSAGE_OVERHEAD = 8  # Characters counted for each message's markup, even if it is empty.


class History:
    """A read-only view of one conversation, valid until its transaction ends."""

    def __init__(self, db: Database, conversation: Conversation, end: int = MAX_POSITION) -> None:
        """The view hides the messages from position `end` on."""
        self._db = db
        self.end = end
        self.conversation = conversation
        with closing(self.read()) as messages:
            self.system = leading_system(messages)
        self._after_system = self.system[-1].position + 1 if self.system else MIN_POSITION

    def read(
        self, start: int | None = None, order: str = "ASC", count: int = -1, *, whole: bool = True
    ) -> Generator[Message, None, None]:
        """`rows.read_messages`, from position `start` or from the first message."""
        start = MIN_POSITION if start is None else start
        row_id = self.conversation.id
        return rows.read_messages(self._db, row_id, start, self.end, order, count, whole=whole)

    def newest(self, start: int | None, characters: int) -> tuple[list[Message], bool]:
        """Read backwards until `characters` are exceeded and a user message is reached.

        Returns the messages, oldest first, and whether they go all the way back to `start`.
        """
        found: list[Message] = []
        since = self._after_system if start is None else start
        with closing(self.read(since, "DESC", whole=False)) as messages:
            for message in messages:
                if characters < 0 and found and found[-1].role == "user":
                    return found[::-1], False
                found.append(message)
                characters -= len(message.content) + _MESSAGE_OVERHEAD
        return found[::-1], True

    def last(self, count: int) -> list[Message]:
        """The newest messages after the leading system ones, oldest first."""
        return list(self.read(self._after_system, "DESC", count))[::-1]

    def page(self, start: int | None, count: int) -> list[Message]:
        """Up to `count` messages from position `start` on."""
        return list(self.read(start, "ASC", count))

    def since(self, start: int) -> list[Message]:
        """The leading system messages, and the others from `start` on."""
        return self.system + self.page(max(start, self._after_system), -1)

    def first_in(self, window: Window) -> Message | None:
        """The oldest message in `window`, not counting the leading system messages."""
        found = self.page(max(self._after_system, _window_start(window)), 1)
        return found[0] if found else None

    def message(self, message_id: int) -> Message:
        if not (found := self._find("id = ?", message_id)):
            raise NotFound(f"This conversation has no message {message_id}.")
        return found

    def last_reply(self) -> Message:
        if not (found := self._find("role = ? ORDER BY position DESC", "assistant")):
            raise Conflict("This conversation has no reply yet. Use /chat.")
        return found

    def awaits_reply(self) -> bool:
        """Whether the newest message, ignoring system messages, is from a user or a tool."""
        with closing(self.read(self._after_system, "DESC", whole=False)) as messages:
            return next((m.role for m in messages if m.role != "system"), None) in ("user", "tool")

    def next_position(self) -> int:
        sql = "SELECT coalesce(max(position), -1) + 1 FROM messages WHERE conversation_id = ?"
        return int(self._db.execute(sql, (self.conversation.id,)).fetchone()[0])

    def before(self, position: int) -> "History":
        """The conversation as it would be without the messages from `position` on."""
        whole = self.conversation
        sql = "SELECT count(*) FROM messages WHERE conversation_id = ? AND position >= ?"
        hidden = self._db.execute(sql, (whole.id, position)).fetchone()[0]
        window = whole.window if _window_start(whole.window) < position else None
        shorter = replace(whole, message_count=whole.message_count - hidden, window=window)
        return History(self._db, shorter, position)

    def _find(self, condition: str, value: object) -> Message | None:
        sql = f"SELECT {rows.MESSAGE_COLUMNS} FROM messages WHERE conversation_id = ?"
        found = self._db.execute(f"{sql} AND {condition} LIMIT 1", (self.conversation.id, value))
        row = found.fetchone()
        return rows.to_message(row) if row else None


class Editor(History):
    """A `History` that can write. Use it for one change: its attributes are not refreshed."""

    def append(self, messages: Iterable[Message], start: int | None = None) -> list[Message]:
        """Store `messages` at the end, or from position `start` on. Returns them with their ids."""
        numbered = enumerate(messages, self.next_position() if start is None else start)
        self._update()
        return self._insert(*(message._replace(position=at) for at, message in numbered))

    def add_turn(self, query: Message | None, reply: Reply, window: Window) -> Reply:
        """Store a query and its reply. Returns the reply with both message ids."""
        position = self.next_position()
        query_id = None
        if query:
            query_id = self._insert(query._replace(position=position))[0].id
            position += 1
        return self._add_reply(replace(reply, query_id=query_id), position, window)

    def replace_reply(self, old: Message, reply: Reply, window: Window) -> Reply:
        self._delete([old])
        return self._add_reply(replace(reply, query_id=old.query_id), old.position, window)

    def extend_reply(self, old: Message, reply: Reply, window: Window) -> Reply:
        """Append a continuation to a stored reply, which keeps its id and its metadata."""
        added = reply.message(old.position)
        content = old.content + added.content
        rows.update_message(
            self._db,
            old.id,
            content=content,
            reasoning=(old.reasoning or "") + (added.reasoning or "") or None,
            tool_calls=rows.to_json(added.tool_calls),
            stats=rows.to_json(added.stats),
        )
        self._update(**rows.window_columns(window))
        return replace(reply, query_id=old.query_id, reply_id=old.id, content=content)

    def edit(self, message_id: int, changes: dict[str, Any]) -> Message:
        """Change a message's `content` or `metadata`."""
        old = self.message(message_id)
        new = old._replace(**changes)
        is_rewritten = new.content != old.content
        if old.response and is_rewritten:  # The response's output repeats the old content.
            body = {**old.response["body"], "output": []}
            new = new._replace(response={**old.response, "body": body})
        columns = {"metadata": rows.to_json(new.metadata), "response": rows.to_json(new.response)}
        if is_rewritten:
            columns["content"] = new.content
        rows.update_message(self._db, new.id, **columns)
        if is_rewritten or old.metadata not in (None, new.metadata):
            idempotency.erase_quotes(self._db, self.conversation.id, [old.id])
        self._note_change([old] if is_rewritten else [])
        return new

    def remove(self, messages: Sequence[Message]) -> list[int]:
        self._delete(messages)
        self._note_change(messages)
        return [message.id for message in messages]

    def undo(self) -> list[int]:
        """Remove the last message, and its query if it is a reply. Returns the removed ids.

        The leading system messages stay, so that one undo too many cannot lose the system prompt.
        """
        last = self.last(1)
        query = self._find("id = ?", last[0].query_id) if last else None
        return self.remove([query, *last] if query else last)

    def describe(self, conversation: Conversation, system: Sequence[Message]) -> None:
        """Update a resumed conversation's settings and, if given, its leading system messages.

        An unchanged system prompt is left alone, so that a bot which sends it at every start keeps
        its context window and KV cache.
        """

        def comparable(messages: Sequence[Message]) -> list[object]:
            return [(m.content, m.name, rows.to_json(m.metadata)) for m in messages]

        self._update(**rows.settings_columns(conversation))
        if system and comparable(system) != comparable(self.system):
            self._delete(self.system)
            rest = self.page(None, 1)
            self.append(system, rest[0].position - len(system) if rest else 0)
            self._update(window_key=None)

    def drop_response(self, last: Message) -> bool:
        """Delete the stored response that ends at `last`, unless that would leave no message.

        Returns whether it did. The response's messages go too, unless later ones build on them.
        """
        if last.position + 1 < self.next_position():
            rows.update_message(self._db, last.id, response=None)
            return True
        previous = self._find("response IS NOT NULL AND id != ? ORDER BY position DESC", last.id)
        if previous:
            self.remove(self.page(previous.position + 1, -1))
        return previous is not None

    def set_revision(self, revision: str) -> None:
        """Take the new revision under which a reply was generated, so that its KV cache is kept."""
        self._update(revision=revision)

    def _add_reply(self, reply: Reply, position: int, window: Window) -> Reply:
        self._update(**rows.window_columns(window))
        return replace(reply, reply_id=self._insert(reply.message(position))[0].id)

    def _note_change(self, messages: Sequence[Message]) -> None:
        """Mark the conversation as updated, after `messages` were edited or removed.

        The context window is reset only by a change at or before its start. Keeping it otherwise
        keeps the KV cache valid up to the changed message.
        """
        start = _window_start(self.conversation.window)
        if any(message.position <= start for message in messages):
            self._update(window_key=None)
        else:
            self._update()

    def _insert(self, *messages: Message) -> list[Message]:
        now = timestamp()
        numbered = enumerate(messages, rows.highest_id(self._db, "messages") + 1)
        stored = [message._replace(id=new_id, created=now) for new_id, message in numbered]
        rows.insert_messages(self._db, self.conversation.id, stored)
        return stored

    def _delete(self, messages: Sequence[Message]) -> None:
        ids = [message.id for message in messages]
        sql = "DELETE FROM messages WHERE id IN (SELECT value FROM json_each(?))"
        self._db.execute(sql, (rows.to_json(ids),))
        idempotency.erase_quotes(self._db, self.conversation.id, ids)

    def _update(self, **columns: object) -> None:
        rows.update_conversation(self._db, self.conversation.id, **columns)


def leading_system(messages: Iterable[Message]) -> list[Message]:
    """The system messages at the start of `messages`, which form the system prompt."""
    return list(takewhile(lambda message: message.role == "system", messages))


class Copy:
    """Inserts a conversation with its messages, in one transaction or over several.

    The messages get new ids, and each reply's `query_id` follows its query. If `own_ids` lists the
    ids of all the messages, and none of them is in use, the messages keep them.
    """

    def __init__(self, owner: str, conversation: Conversation, own_ids: Sequence[int] = ()) -> None:
        self._owner = owner
        self._conversation = conversation
        self._own_ids = own_ids
        self._row_id: int | None = None
        self._new_ids: dict[int, int] = {}

    def write(self, db: Database, messages: Iterable[Message]) -> None:
        """Insert the next messages. The first call also inserts the conversation."""
        if self._row_id is None:
            self._row_id = rows.insert_conversation(db, self._owner, self._conversation)
            sql = "SELECT 1 FROM messages WHERE id IN (SELECT value FROM json_each(?))"
            if self._own_ids and db.execute(sql, (rows.to_json(self._own_ids),)).fetchone():
                self._own_ids = ()
        rows.insert_messages(db, self._row_id, self._renumbered(db, messages))

    def _renumbered(self, db: Database, messages: Iterable[Message]) -> Iterable[Message]:
        now = timestamp()
        for next_id, message in enumerate(messages, rows.highest_id(db, "messages") + 1):
            query_id = self._new_ids.get(message.query_id) if message.query_id else None
            new_id = self._new_ids[message.id] = message.id if self._own_ids else next_id
            yield message._replace(id=new_id, query_id=query_id, created=message.created or now)


def _window_start(window: Window | None) -> int:
    return MIN_POSITION if window is None or window.start is None else window.start
