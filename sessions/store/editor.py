"""Changing one conversation inside a transaction."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from sessions.provenance import continued, without_constraints
from sessions.records import (
    Conversation,
    Json,
    Message,
    Reply,
    Window,
    new_revision,
    timestamp,
)
from sessions.store import idempotency, message_rows, rows
from sessions.store.history import History, opening_of, window_start
from sessions.stored_response import StoredResponse
from sessions.summary import Summary, edited_summary

_TOTALS = ("tokens", "seconds")  # The stats that cover all of a reply's text.


class Editor(History):
    """A `History` that can write. Use it for one change: its attributes are not refreshed."""

    has_pinned_text = False
    """Whether the change has pinned a message, or has rewritten a pinned one."""
    has_new_pictures = False

    def reread(self) -> History:
        """The conversation as the change has left it."""
        found = self._db.query("SELECT * FROM conversations WHERE id = ?", (self.conversation.id,))
        return History(self._db, rows.to_conversation(self._db, next(found)))

    def append(self, messages: Iterable[Message], start: int | None = None) -> list[Message]:
        """Store `messages` at the end, or from position `start` on. Returns them with their ids."""
        numbered = enumerate(messages, self.next_position() if start is None else start)
        self._update()
        return self._insert(*(message._replace(position=at) for at, message in numbered))

    def add_turn(
        self,
        query: Message | None,
        reply: Reply,
        window: Window,
        response: StoredResponse | None = None,
    ) -> Reply:
        """Store a query and its reply. Returns the reply with both message ids."""
        position = self.next_position()
        query_id = None
        if query:
            query_id = self._insert(query._replace(position=position))[0].id
            position += 1
        return self._add_reply(
            replace(reply, query_id=query_id), position, window, response=response
        )

    def replace_reply(self, old: Message, reply: Reply, window: Window) -> Reply:
        self._delete([old])
        self._withdraw_summaries([old])
        reply = replace(reply, query_id=old.query_id)
        return self._add_reply(reply, old.position, window, pinned=old.pinned)

    def extend_reply(self, old: Message, reply: Reply, window: Window) -> Reply:
        """Append a continuation to a stored reply, which keeps its id and its metadata."""
        added = self._reply_message(reply, old.position, window)
        content = old.content + added.content
        message_rows.update_message(
            self._db,
            old.id,
            content=content,
            reasoning=(old.reasoning or "") + (added.reasoning or "") or None,
            tool_calls=rows.to_json(added.tool_calls),
            stats=rows.to_json(_continued_stats(old.stats or {}, added.stats or {})),
            provenance=rows.to_json(continued(old.provenance, added.provenance)),
        )
        self._withdraw_summaries([old])
        self._update(**rows.window_columns(window))
        return replace(reply, query_id=old.query_id, reply_id=old.id, content=content)

    def edit(self, message_id: int, changes: dict[str, Any]) -> Message:
        """Change a message's `content`, `reasoning`, `tool_calls`, `metadata` or `pinned`."""
        old = self.message(message_id)
        new = old._replace(**changes)
        is_rewritten = _text_of(new) != _text_of(old)
        if is_rewritten:
            new = _without_traces(new)
        columns: dict[str, object] = {
            "metadata": rows.to_json(new.metadata),
            "response": message_rows.response_column(new.response),
            "pinned": new.pinned,
        }
        self.has_pinned_text = new.pinned and (is_rewritten or not old.pinned)
        if is_rewritten:
            columns["content"] = new.content
            columns["reasoning"] = new.reasoning
            columns["tool_calls"] = rows.to_json(new.tool_calls)
            columns["stats"] = rows.to_json(new.stats)
            columns["provenance"] = rows.to_json(new.provenance)
        message_rows.update_message(self._db, new.id, **columns)
        if is_rewritten or old.metadata not in (None, new.metadata):
            idempotency.erase_quotes(self._db, self.conversation.id, [old.id])
        self._note_change([old] if is_rewritten else [])
        return new

    def remove(self, messages: Sequence[Message]) -> list[int]:
        self._delete(messages)
        self._note_change(messages)
        if messages and max(each.position for each in messages) >= self.next_position():
            self._update(**rows.window_columns(self.reread().window_of_last_reply()))
        return [message.id for message in messages]

    def undo(self) -> list[int]:
        """Remove the last message, and its query if it is a reply. Returns the removed ids.

        The leading system messages stay, so that one undo too many cannot lose the system prompt.
        """
        last = self.last(1)
        query = self._find("id = ?", last[0].query_id) if last else None
        return self.remove([query, *last] if query else last)

    def describe(self, conversation: Conversation, messages: Sequence[Message]) -> None:
        """Update a conversation's settings, and the opening messages among `messages`.

        What is unchanged is left alone, so that a bot which sends it at every start keeps its
        context window and KV cache, and its unused conversations still expire.
        """
        if _comparable_settings(conversation) != _comparable_settings(self.conversation):
            self._update(**rows.settings_columns(conversation))
        if conversation.memory.get("instruction") != self.conversation.memory.get("instruction"):
            self._update(next_summary=None, revision=new_revision())
        system, pins = opening_of(messages)
        # Only a PUT's pins have negative positions. One made later is part of the history.
        old_pins = [message for message in self.pinned() if message.position < 0]
        if pins and _comparable(pins) != _comparable(old_pins):
            self._replace_opening(self.system + old_pins, (system or self.system) + pins)
        elif system and _comparable(system) != _comparable(self.system):
            self._replace_opening(self.system, system)

    def set_turn_tools(self, tools: Sequence[Json]) -> None:
        if list(tools) != list(self.conversation.turn_tools):
            self._update(turn_tools=rows.to_json(tools or None))

    def set_metadata(self, metadata: Json) -> None:
        self._update(metadata=rows.to_json(metadata or None))

    def set_summary(self, text: str, through: int | None = None) -> None:
        """Put the user's text in place of the summary, and drop the one that was to follow it.

        The model then summarises what comes after the old summary, or after the message `through`.
        An empty text clears the waiting summary for good too.
        """
        old, waiting = self.conversation.summary, self.conversation.next_summary
        if through:
            end = self.message(through).position + 1
        elif covered := (None if text else waiting) or old:
            end = covered.end
        else:
            first = self.first_in(self.conversation.window)
            end = first.position if first else self.next_position()
        summary = edited_summary(text, end, [waiting, old])
        self._update(**rows.summary_columns(summary, None), revision=new_revision())

    def set_summaries(self, summary: Summary | None, next_summary: Summary | None) -> None:
        """This is no user's change, so `updated` stays as it is."""
        self._db.execute(
            "UPDATE conversations SET summary = :summary, next_summary = :next_summary"
            " WHERE id = :id",
            {"id": self.conversation.id, **rows.summary_columns(summary, next_summary)},
        )

    def change_summaries(self, change: Callable[[Summary], Summary]) -> None:
        if self.conversation.summary or self.conversation.next_summary:
            now = self.reread().conversation
            self.set_summaries(*(each and change(each) for each in (now.summary, now.next_summary)))

    def adopt_next_summary(self) -> None:
        if self.conversation.next_summary:
            self._update(**rows.summary_columns(self.conversation.next_summary, None))

    def drop_response(self, last: Message) -> bool:
        """Delete the stored response that ends at `last`, unless that would leave no message.

        Returns whether it did. The response's messages go too, unless later ones build on them.
        Those of a conversation's turn stay, and so does the id that their items are named after.
        """
        idempotency.erase_quotes(self._db, self.conversation.id, [last.id])
        if last.response and last.response.is_turn:
            response = message_rows.response_column(last.response.as_deleted())
            message_rows.update_message(self._db, last.id, response=response)
            return True
        if last.position + 1 < self.next_position():
            message_rows.update_message(self._db, last.id, response=None)
            return True
        previous = self._find("response IS NOT NULL AND id != ? ORDER BY position DESC", last.id)
        if previous:
            self.remove(self.page(previous.position + 1, -1))
        return previous is not None

    def set_revision(self, revision: str) -> None:
        """Take the new revision under which a reply was generated, so that its KV cache is kept."""
        self._update(revision=revision)

    def _add_reply(
        self,
        reply: Reply,
        position: int,
        window: Window,
        *,
        pinned: bool = False,
        response: StoredResponse | None = None,
    ) -> Reply:
        self._update(**rows.window_columns(window))
        message = self._reply_message(reply, position, window)._replace(
            pinned=pinned, response=response
        )
        return replace(reply, reply_id=self._insert(message)[0].id)

    def _reply_message(self, reply: Reply, position: int, window: Window) -> Message:
        """The window may start at the turn's own query, which had no id until now."""
        if reply.provenance:
            first = self.first_in(window)
            provenance = {**reply.provenance, "window_start": first.id if first else None}
            reply = replace(reply, provenance=provenance)
        return reply.message(position)

    def _replace_opening(self, old: Sequence[Message], new: Sequence[Message]) -> None:
        self._delete(old)
        self._withdraw_summaries(old)
        rest = self.page(None, 1)
        end = min(rest[0].position, 0) if rest else 0
        self.append(new, end - len(new))
        self._update(window_key=None)

    def _withdraw_summaries(self, changed: Sequence[Message]) -> None:
        """Take out of the summaries what the model wrote from one of these messages."""
        positions = [each.position for each in changed if each.position >= self._after_system]
        self.change_summaries(lambda summary: summary.after_change(positions, self.next_position()))

    def _note_change(self, messages: Sequence[Message]) -> None:
        """Mark the conversation as updated, after `messages` were edited or removed.

        The context window is reset only by a change at or before its start. Keeping it otherwise
        keeps the KV cache valid up to the changed message.
        """
        self._withdraw_summaries(messages)
        start = window_start(self.conversation.window)
        if any(message.position <= start for message in messages):
            self._update(window_key=None)
        else:
            self._update()

    def _insert(self, *messages: Message) -> list[Message]:
        now = timestamp()
        numbered = enumerate(messages, rows.highest_id(self._db, "messages") + 1)
        stored = [message._replace(id=new_id, created=now) for new_id, message in numbered]
        self.has_pinned_text |= any(message.pinned for message in stored)
        self.has_new_pictures |= any(message.images for message in stored)
        message_rows.insert_messages(self._db, self.conversation.id, stored)
        return stored

    def _delete(self, messages: Sequence[Message]) -> None:
        ids = [message.id for message in messages]
        sql = "DELETE FROM messages WHERE id IN (SELECT value FROM json_each(?))"
        self._db.execute(sql, (rows.to_json(ids),))
        idempotency.erase_quotes(self._db, self.conversation.id, ids)

    def _update(self, **columns: object) -> None:
        rows.update_conversation(self._db, self.conversation.id, **columns)


def _without_traces(rewritten: Message) -> Message:
    """Without what repeats or counts the old text."""
    stats, response, provenance = rewritten.stats, rewritten.response, rewritten.provenance
    return rewritten._replace(
        stats=stats and _without_totals(stats) | {"edited": True},
        response=response and response.without_output(),
        provenance=provenance and without_constraints(provenance),
    )


def _continued_stats(old: Json, added: Json) -> Json:
    if not all(isinstance(old.get(name), int | float) for name in _TOTALS):
        return _without_totals({**old, **added})
    return {**added, **{name: round(old[name] + added[name], 4) for name in _TOTALS}}


def _without_totals(stats: Json) -> dict[str, Any]:
    return {name: value for name, value in stats.items() if name not in _TOTALS}


def _text_of(message: Message) -> object:
    return message.content, message.reasoning, message.tool_calls


def _comparable_settings(conversation: Conversation) -> object:
    in_order = dict(sorted(conversation.settings.items()))
    return rows.settings_columns(replace(conversation, settings=in_order))


def _comparable(messages: Sequence[Message]) -> list[object]:
    """What a PUT says about its messages. A tool call without an id gets a new one each time."""
    return [
        (
            message.role,
            message.content,
            message.name,
            message.speaker,
            [picture.id for picture in message.images],
            message.reasoning,
            rows.to_json(message.metadata),
            [call["function"] for call in message.tool_calls or ()],
        )
        for message in messages
    ]
