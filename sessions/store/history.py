"""Reading one conversation's messages inside a transaction."""

import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import takewhile

from sqlite_utils import Database

from sessions.errors import Conflict, NotFound
from sessions.hashing import digest
from sessions.records import Conversation, Message, Passage, Window, leading_system
from sessions.store import message_rows, rows
from sessions.store.bots import library
from sessions.store.bots.vectors import Meaning
from sessions.store.message_rows import MAX_POSITION, MIN_POSITION
from sessions.store.search import recall_index
from sessions.store.search.ranking import Search

_MESSAGE_OVERHEAD = 8  # Characters counted for each message's markup, even if it is empty.
_PROVENANCE_LOOKBACK = 2000  # Messages. The lookup runs after every appended line.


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

    def settings_version(self) -> str:
        """Changes with all that PATCH /sessions/UUID can set."""
        system = [message.content for message in self.system]
        return digest(self.conversation.id, rows.settings_columns(self.conversation), system)

    def read(
        self, start: int | None = None, order: str = "ASC", count: int = -1, *, whole: bool = True
    ) -> Generator[Message, None, None]:
        """`message_rows.read_messages`, from position `start` or from the first message."""
        start = MIN_POSITION if start is None else start
        row_id = self.conversation.id
        return message_rows.read_messages(
            self._db, row_id, start, self.end, order, count, whole=whole
        )

    def backwards(self, start: int | None) -> Generator[Message, None, None]:
        """The messages from position `start`, or from the last one, back to the first."""
        end = self.end if start is None else min(start + 1, self.end)
        return message_rows.read_messages(self._db, self.conversation.id, MIN_POSITION, end, "DESC")

    def newest(
        self, start: int | None, characters: int, longest: int = sys.maxsize
    ) -> tuple[list[Message], bool]:
        """Read backwards until `characters` are exceeded and a user message is reached.

        Returns the messages, oldest first, and whether they go all the way back to `start`.
        No message counts for more than `longest` characters.
        """
        found: list[Message] = []
        since = self._after_system if start is None else start
        with closing(self.read(since, "DESC", whole=False)) as messages:
            for message in messages:
                if characters < 0 and found and found[-1].role == "user":
                    return found[::-1], False
                found.append(message)
                characters -= min(len(message.content), longest) + _MESSAGE_OVERHEAD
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

    def pinned(self) -> list[Message]:
        """The pinned messages after the leading system ones, oldest first."""
        found = self._db.execute(
            f"SELECT {message_rows.MESSAGE_COLUMNS} FROM messages INDEXED BY pinned_messages"
            " WHERE conversation_id = ? AND pinned AND position >= ? AND position < ?"
            " ORDER BY position",
            (self.conversation.id, self._after_system, self.end),
        )
        return [message_rows.to_message(row) for row in found]

    def pins(self) -> list[Message]:
        """The messages that never leave the prompt. A tool call and its results stay together."""
        pins: list[Message] = []
        for message in self.pinned():
            if not pins or message.position > pins[-1].position:
                is_tool_use = message.tool_calls or message.role == "tool"
                pins += self._tool_use_around(message) if is_tool_use else [message]
        return pins

    def ranked(self, search: Search, end: int = MAX_POSITION) -> Iterator[Message]:
        """The messages before position `end` that match, most relevant first."""
        end = min(end, self.end)
        return recall_index.ranked(self._db, self.conversation.id, self._after_system, end, search)

    def passages(self, text: str, meaning: Meaning | None) -> Iterator[Passage]:
        """Those of the bot's documents that match, most relevant first."""
        bot = self.conversation.bot
        return library.ranked(self._db, bot, text, meaning) if bot else iter(())

    def first_in(self, window: Window | None) -> Message | None:
        """The oldest message in `window`, not counting the leading system messages."""
        found = self.page(max(self._after_system, window_start(window)), 1)
        return found[0] if found else None

    def message(self, message_id: int) -> Message:
        if not (found := self._find("id = ?", message_id)):
            raise NotFound(f"This conversation has no message {message_id}.")
        return found

    def by_key(self, key: str | int) -> Message | None:
        """The message with this id, or with the stored response of this id."""
        # The plus keeps SQLite from scanning the conversation.
        sql = f"SELECT {message_rows.MESSAGE_COLUMNS} FROM messages WHERE +conversation_id = ? AND "
        row = self._db.execute(
            sql + message_rows.key_condition(key), (self.conversation.id, key)
        ).fetchone()
        return message_rows.to_message(row) if row else None

    def has_pictures(self) -> bool:
        return self._find("images NOT NULL") is not None

    def last_query(self) -> Message | None:
        return self._find("role = 'user' AND position < ? ORDER BY position DESC", self.end)

    def last_reply(self) -> Message:
        if not (found := self._find("role = ? ORDER BY position DESC", "assistant")):
            raise Conflict("This conversation has no reply yet. Use /chat.")
        return found

    def last_reply_id(self) -> int | None:
        found = self._find("role = 'assistant' AND position < ? ORDER BY position DESC", self.end)
        return found.id if found else None

    def last_generated(self) -> Message | None:
        """The last reply that has a provenance, unless it is very far back."""
        end = min(self.next_position(), self.end)
        condition = "position >= ? AND position < ? AND provenance NOT NULL ORDER BY position DESC"
        return self._find(condition, end - _PROVENANCE_LOOKBACK, end)

    def window_of_last_reply(self) -> Window | None:
        """The window for a history that has lost its end. None has the next turn choose anew.

        A window that moved for turns that are gone would leave the context nearly empty.
        """
        window = self.conversation.window
        if window is None or window.start is None:
            return window
        last = self.last_generated()
        first = self._find("id = ?", ((last and last.provenance) or {}).get("window_start"))
        if first is None:
            return None
        is_whole = first == self.first_in(None)
        return replace(window, start=None if is_whole else min(first.position, window.start))

    def awaits_reply(self) -> bool:
        """Whether the newest message, ignoring system messages, is from a user or a tool."""
        with closing(self.read(self._after_system, "DESC", whole=False)) as messages:
            return next((m.role for m in messages if m.role != "system"), None) in ("user", "tool")

    def is_end_of_chain(self, last: Message) -> bool:
        """Whether a response that continues the one at `last` can join this conversation."""
        is_turn = last.response and last.response.is_turn
        return last.position + 1 == self.next_position() and not is_turn

    def next_position(self) -> int:
        sql = "SELECT coalesce(max(position), -1) + 1 FROM messages WHERE conversation_id = ?"
        # Negative positions are kept for the opening messages of a PUT.
        return max(int(self._db.execute(sql, (self.conversation.id,)).fetchone()[0]), 0)

    def before(self, position: int) -> "History":
        """The conversation as it would be without the messages from `position` on."""
        whole = self.conversation
        sql = "SELECT count(*) FROM messages WHERE conversation_id = ? AND position >= ?"
        hidden = self._db.execute(sql, (whole.id, position)).fetchone()[0]
        window = whole.window if window_start(whole.window) < position else None
        shorter = replace(
            whole,
            message_count=whole.message_count - hidden,
            window=window,
            summary=whole.summary and whole.summary.if_before(position),
            next_summary=whole.next_summary and whole.next_summary.if_before(position),
        )
        return History(self._db, shorter, position)

    def _tool_use_around(self, message: Message) -> list[Message]:
        """The message with the calls and all their results, given either of them."""
        before = self._find(
            "role != 'tool' AND position <= ? ORDER BY position DESC", message.position
        )
        call = before if before and before.tool_calls else message
        with closing(self.read(call.position + 1)) as later:
            return [call, *takewhile(lambda each: each.role == "tool", later)]

    def _find(self, condition: str, *values: object) -> Message | None:
        sql = f"SELECT {message_rows.MESSAGE_COLUMNS} FROM messages WHERE conversation_id = ?"
        found = self._db.execute(f"{sql} AND {condition} LIMIT 1", (self.conversation.id, *values))
        row = found.fetchone()
        return message_rows.to_message(row) if row else None


def opening_of(messages: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    """The leading system messages of a PUT, and the pinned messages that directly follow them."""
    system = leading_system(messages)
    return system, list(takewhile(lambda message: message.pinned, messages[len(system) :]))


def window_start(window: Window | None) -> int:
    return MIN_POSITION if window is None or window.start is None else window.start
