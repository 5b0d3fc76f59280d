"""Reading and changing one conversation's messages inside a transaction."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from typing import Any

from sqlite_utils import Database

from sessions.conversation.records import Conversation, ConversationId, Message, Reply, Window
from sessions.conversation.store import rows
from sessions.errors import Conflict, NotFound

_MIN_POSITION = -(2**63)
_MAX_POSITION = 2**63 - 1
_MESSAGE_OVERHEAD = 8  # Characters counted for each message's markup, even if it is empty.


class History:
    """A read-only view of one conversation, valid until its transaction ends."""

    def __init__(self, db: Database, conversation: Conversation, end: int = _MAX_POSITION) -> None:
        """The view hides the messages from position `end` on."""
        self._db = db
        self._end = end
        self.conversation = conversation
        with closing(self.read()) as messages:
            self.system = leading_system(messages)
        self._after_system = self.system[-1].position + 1 if self.system else _MIN_POSITION

    def read(
        self, start: int | None = None, order: str = "ASC", count: int = -1, *, whole: bool = True
    ) -> Generator[Message, None, None]:
        """Yield up to `count` messages (-1: all) whose position is at least `start`.

        With `whole=False`, only the fields that a prompt needs are read.
        """
        columns = rows.MESSAGE_COLUMNS if whole else rows.PROMPT_COLUMNS
        to_message = rows.to_message if whole else rows.to_prompt_message
        found = self._db.execute(
            f"SELECT {columns} FROM messages"
            " WHERE conversation_id = ? AND position >= ? AND position < ?"
            f" ORDER BY position {order} LIMIT ?",
            (self.conversation.id, _MIN_POSITION if start is None else start, self._end, count),
        )
        with closing(found):
            yield from map(to_message, found)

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
        return [self._insert(message._replace(position=at)) for at, message in numbered]

    def add_turn(self, query: Message | None, reply: Reply, window: Window) -> Reply:
        """Store a query and its reply. Returns the reply with both message ids."""
        position = self.next_position()
        query_id = None
        if query:
            query_id = self._insert(query._replace(position=position)).id
            position += 1
        return self._add_reply(replace(reply, query_id=query_id), position, window)

    def replace_reply(self, old: Message, reply: Reply, window: Window) -> Reply:
        self._delete([old])
        return self._add_reply(replace(reply, query_id=old.query_id), old.position, window)

    def extend_reply(self, old: Message, reply: Reply, window: Window) -> Reply:
        """Append a continuation to a stored reply, which keeps its id and its metadata."""
        added = reply.message(old.position)
        reply = replace(
            reply, query_id=old.query_id, reply_id=old.id, content=old.content + added.content
        )
        reasoning = (old.reasoning or "") + (added.reasoning or "")
        calls, stats = rows.to_json(added.tool_calls), rows.to_json(added.stats)
        self._db.execute(
            "UPDATE messages SET (content, reasoning, tool_calls, stats) = (?, ?, ?, ?)"
            " WHERE id = ?",
            (reply.content, reasoning or None, calls, stats, old.id),
        )
        self._update(**rows.window_columns(window))
        return reply

    def edit(self, message_id: int, changes: dict[str, Any]) -> Message:
        """Change a message's `content` or `metadata`."""
        old = self.message(message_id)
        new = old._replace(**changes)
        sql = "UPDATE messages SET content = ?, metadata = ? WHERE id = ?"
        self._db.execute(sql, (new.content, rows.to_json(new.metadata), new.id))
        self._note_change([old] if new.content != old.content else [])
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
        """Delete the stored response that ends at `last`. Returns whether no message is left.

        The response's messages are deleted too, unless later messages build on them.
        """
        if last.position + 1 < self.next_position():
            self._db.execute("UPDATE messages SET response = NULL WHERE id = ?", (last.id,))
            return False
        with closing(self.read(None, "DESC")) as messages:
            own = list(takewhile(lambda m: m.id == last.id or not m.response, messages))
        self.remove(own)
        return len(own) == self.conversation.message_count

    def fork(self, to: ConversationId, at: int | None) -> None:
        """Copy the conversation, up to and including the message with the id `at` if given.

        The copy keeps the context window, so its prompts reuse the original's KV cache.
        """
        if rows.find_conversation(self._db, to):
            raise Conflict("That uuid is taken. Choose another, or leave it out.", field="uuid")
        source = self if at is None else self.before(self.message(at).position + 1)
        copy = replace(source.conversation, uuid=str(to.uuid), created="", updated="")
        insert_copy(self._db, to.owner, copy, (m._replace(response=None) for m in source.read()))

    def _add_reply(self, reply: Reply, position: int, window: Window) -> Reply:
        self._update(**rows.window_columns(window))
        return replace(reply, reply_id=self._insert(reply.message(position)).id)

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

    def _insert(self, message: Message) -> Message:
        return rows.insert_message(self._db, self.conversation.id, message)

    def _delete(self, messages: Sequence[Message]) -> None:
        self._db.conn.executemany("DELETE FROM messages WHERE id = ?", [(m.id,) for m in messages])

    def _update(self, **columns: object) -> None:
        rows.update_conversation(self._db, self.conversation.id, **columns)


def leading_system(messages: Iterable[Message]) -> list[Message]:
    """The system messages at the start of `messages`, which form the system prompt."""
    return list(takewhile(lambda message: message.role == "system", messages))


def insert_copy(
    db: Database,
    owner: str,
    conversation: Conversation,
    messages: Iterable[Message],
    *,
    keep_ids: bool = False,
) -> None:
    """Insert a conversation with its messages, which get new ids unless `keep_ids` is set.

    Each reply's `query_id` follows its query to the new id.
    """

    def renumbered() -> Generator[Message, None, None]:
        new_ids: dict[int | None, int] = {}
        for next_id, message in enumerate(messages, rows.highest_id(db, "messages") + 1):
            query_id = new_ids.get(message.query_id) if message.query_id else None
            new_ids[message.id] = message.id if keep_ids else next_id
            yield message._replace(id=new_ids[message.id], query_id=query_id)

    rows.insert_messages(db, rows.insert_conversation(db, owner, conversation), renumbered())


def _window_start(window: Window | None) -> int:
    return _MIN_POSITION if window is None or window.start is None else window.start
