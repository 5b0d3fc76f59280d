"""The routes that read and edit stored conversations."""

import re
from collections.abc import Callable
from dataclasses import asdict
from itertools import islice
from typing import Any
from uuid import uuid4

from bottle import response

from sessions.caller import Caller
from sessions.conversation.turns import Turn
from sessions.errors import InvalidRequest, NotFound
from sessions.records import ConversationId
from sessions.service import Service
from sessions.store.editor import Editor
from sessions.store.history import History
from sessions.store.precondition import VersionOf
from sessions.store.search.listing import Listed
from sessions.store.search.ranking import Search
from sessions.summary import Summary
from sessions.web.api.native.bodies import (
    MAX_PAGE_SIZE,
    AppendBody,
    CancelBody,
    EditBody,
    ForkBody,
    MatchQuery,
    MessageQuery,
    PageQuery,
    PatchBody,
    PreconditionFields,
    PreviewBody,
    SearchQuery,
    SpeakerQuery,
    SummaryBody,
)
from sessions.web.api.native.generation import retrieved_fields
from sessions.web.http.routing import KeyedCaller, Route
from sessions.web.http.streaming import json_reply, present, reply_to

Json = dict[str, Any]


class HistoryRoutes:
    """DELETE /messages, and the routes under /sessions that generate nothing."""

    def __init__(self, service: Service) -> None:
        self._store = service.store
        self._conversations = service.conversations
        self._speaker_erasure = service.speaker_erasure
        self._turns = service.turns
        self._stopper = service.stopper
        self._templates = service.templates
        self._memory = service.memory
        session_path = "/sessions/{uuid}"
        self.routes = [
            Route("GET", "/sessions", self.sessions),
            Route("GET", session_path, self.session),
            Route("PATCH", session_path, self.patch),
            Route("DELETE", session_path, self.delete),
            Route("GET", f"{session_path}/prompt", self.preview),
            Route("POST", f"{session_path}/prompt", self.preview),
            Route("GET", f"{session_path}/messages", self.messages),
            Route("POST", f"{session_path}/messages", self.append),
            Route("GET", f"{session_path}/messages/{{id}}", self.message),
            Route("PATCH", f"{session_path}/messages/{{id}}", self.edit),
            Route("DELETE", f"{session_path}/messages/{{id}}", self.remove),
            Route("GET", f"{session_path}/matches", self.matches),
            Route("POST", f"{session_path}/undo", self.undo),
            Route("POST", f"{session_path}/fork", self.fork),
            Route("POST", f"{session_path}/cancel", self.cancel),
            Route("GET", f"{session_path}/summary", self.summary),
            Route("PUT", f"{session_path}/summary", self.set_summary),
            Route("DELETE", f"{session_path}/summary", self.clear_summary),
            Route("DELETE", "/messages", self.erase_speaker),
            Route("GET", "/pictures/{id}", self.picture),
        ]

    def picture(self, id: str, caller: Caller) -> bytes:
        """Get a picture of a message, as it was sent."""
        picture = self._store.picture(caller.owner, id)
        response.content_type = picture.type
        response.set_header("X-Content-Type-Options", "nosniff")
        response.set_header("Content-Security-Policy", "default-src 'none'; sandbox")
        response.set_header("Cache-Control", "no-store")  # No erasure would reach a copy.
        return picture.data or b""

    def sessions(self, body: SearchQuery, caller: Caller) -> bytes:
        """List or search conversations, most recently used first."""
        cursor = _parse_cursor(body, r"([\dT:.Z-]+)_(\d{1,18})")
        before = (cursor[1], int(cursor[2])) if cursor else None
        found, resume = self._store.matching(
            caller.owner, body.limit + 1, before, body.q, body.everywhere
        )
        page = found[: body.limit]
        if len(found) > body.limit:
            resume = page[-1].conversation.updated, page[-1].conversation.id
        next_cursor = "{}_{}".format(*resume) if resume else None
        return reply_to(
            body, {"sessions": [_list_entry(each) for each in page], "next": next_cursor}
        )

    def session(self, uuid: str, caller: Caller) -> bytes:
        """Get a conversation's settings and its newest messages."""
        with self._store.history(caller.conversation(uuid)) as history:
            messages = history.system + history.last(MAX_PAGE_SIZE)
        conversation = history.conversation
        result = conversation.as_json() | {"version": conversation.version}
        result["revision"] = conversation.revision
        result["settings_version"] = history.settings_version()
        in_force = conversation.in_force
        if in_force.format.affixes:
            result |= asdict(in_force.format.affixes)
        result["custom_affixes"] = list(self._templates.overridden(in_force.format))
        result |= present(timezone=in_force.timezone)
        result |= {"settings": conversation.settings, "overflow": conversation.overflow}
        result["memory"] = asdict(self._memory.overridden_by(in_force.memory))
        result["stored_memory"] = conversation.memory
        if conversation.tools:
            result["tools"] = conversation.tools
        if conversation.metadata:
            result["metadata"] = conversation.metadata
        result["messages"] = [message.as_json() for message in messages]
        return json_reply(result)

    def patch(self, uuid: str, body: PatchBody, caller: KeyedCaller) -> bytes:
        """Change some of a conversation's settings, and keep the others."""
        precondition = body.precondition(History.settings_version)
        result = self._conversations.patch(
            caller.conversation(uuid), body.patch(), caller, precondition
        )
        return reply_to(body, result)

    def delete(self, uuid: str, body: PreconditionFields, caller: KeyedCaller) -> bytes:
        """Delete a conversation and its KV cache."""
        self._conversations.delete(caller.conversation(uuid), caller, body.precondition())
        return reply_to(body, {"uuid": uuid, "deleted": True})

    def preview(self, uuid: str, body: PreviewBody, caller: Caller) -> bytes:
        """Preview the prompt that /chat would build, without generating."""
        turn = Turn(caller.conversation(uuid), body.as_query(), body.sampling_params())
        chat, fitted, first, model = self._turns.preview(turn, caller)
        result: Json = {
            "text": chat.prompt.text,
            "tokens": chat.prompt.tokens,
            "dropped_messages": chat.dropped_messages,
            **retrieved_fields(*chat.retrieved),
            "window_start": first.id if first else None,
            "context_length": fitted.context,
            "reserved": fitted.free_tokens.reserved,
            "free": fitted.free_tokens.free,
            "summary": fitted.parts.fixed.summary,
            "memory": {"recall": fitted.memory.recall, "summary": fitted.memory.summary},
        }
        result["memory"] |= present(documents=fitted.memory.documents)
        if body.parts:
            parts = model.tokenizer.parts(chat.prompt.with_placeholders)
            result["parts"] = [{"text": text, "control": control} for text, control in parts]
        return reply_to(body, result)

    def messages(self, uuid: str, body: MessageQuery, caller: Caller) -> bytes:
        """List a conversation's messages, oldest first, or search them, most relevant first."""
        if body.pinned:
            with self._store.history(caller.conversation(uuid)) as history:
                pinned = [message.as_json() for message in history.pins()]
            return reply_to(body, {"messages": pinned, "next": None})
        if body.q.strip():
            return reply_to(body, self._search_messages(caller.conversation(uuid), body))
        cursor = _parse_cursor(body, r"-?\d{1,18}")
        with self._store.history(caller.conversation(uuid)) as history:
            start = int(cursor[0]) if cursor else None
            if body.after and not cursor:
                start = history.message(body.after).position + 1
            found = history.page(start, body.limit + 1)
        next_cursor = None
        if len(found) > body.limit:
            next_cursor = str(found.pop().position)
        return reply_to(body, {"messages": [each.as_json() for each in found], "next": next_cursor})

    def matches(self, uuid: str, body: MatchQuery, caller: Caller) -> bytes:
        """List the ids of the messages that a search finds in one conversation, oldest first."""
        ids = self._store.matches_in(caller.conversation(uuid), body.q, MAX_PAGE_SIZE)
        return reply_to(body, {"ids": ids})

    def message(self, uuid: str, id: str, caller: Caller) -> bytes:
        """Get one message."""
        with self._store.history(caller.conversation(uuid)) as history:
            return json_reply(history.message(_parse_message_id(id)).as_json())

    def append(self, uuid: str, body: AppendBody, caller: KeyedCaller) -> bytes:
        """Append messages without generating a reply."""

        def apply(editor: Editor) -> Json:
            added = editor.append(message.message() for message in body.messages)
            return {"messages": [message.as_json() for message in added]}

        return self._change(uuid, apply, body, caller)

    def edit(self, uuid: str, id: str, body: EditBody, caller: KeyedCaller) -> bytes:
        """Change a message's content or metadata, or pin or unpin it."""
        values = {"content": body.content, "metadata": body.metadata, "pinned": body.pinned}
        changes = {name: value for name, value in values.items() if value is not None}
        if not changes:
            raise InvalidRequest("Give content, metadata or pinned to change.", field="content")

        def apply(editor: Editor) -> Json:
            return editor.edit(_parse_message_id(id), changes).as_json()

        return self._change(uuid, apply, body, caller, _version_of_message(id))

    def remove(self, uuid: str, id: str, body: PreconditionFields, caller: KeyedCaller) -> bytes:
        """Delete a message."""

        def apply(editor: Editor) -> Json:
            return {"removed": editor.remove([editor.message(_parse_message_id(id))])}

        return self._change(uuid, apply, body, caller, _version_of_message(id))

    def undo(self, uuid: str, body: PreconditionFields, caller: KeyedCaller) -> bytes:
        """Remove the last message and, if it is a reply, its query."""

        def apply(editor: Editor) -> Json:
            return {"removed": editor.undo()}

        return self._change(uuid, apply, body, caller)

    def fork(self, uuid: str, body: ForkBody, caller: KeyedCaller) -> bytes:
        """Copy a conversation, whole or up to a message."""
        copy = caller.conversation(str(uuid4()) if body.uuid is None else body.uuid)
        forked = self._conversations.fork(caller.conversation(uuid), copy, body.at, caller)
        return reply_to(body, forked)

    def cancel(self, uuid: str, body: CancelBody, caller: KeyedCaller) -> bytes:
        """Stop a turn and store its partial reply, or withdraw a turn that has no text."""
        cancelled = self._stopper.cancel(
            caller.conversation(uuid), body.turn, caller, withdraw=body.withdraw
        )
        return reply_to(body, {"cancelled": cancelled})

    def summary(self, uuid: str, caller: Caller) -> bytes:
        """Get the rolling summary, and the one that will replace it when the window moves."""
        with self._store.history(caller.conversation(uuid)) as history:
            conversation = history.conversation
            current = _summary_entry(history, conversation.summary)
            following = _summary_entry(history, conversation.next_summary)
        current["next"] = following if conversation.next_summary else None
        return json_reply(current | {"version": conversation.summary_version})

    def set_summary(self, uuid: str, body: SummaryBody, caller: KeyedCaller) -> bytes:
        """Replace the rolling summary."""
        precondition = body.precondition(_version_of_summary)
        result = self._conversations.set_summary(
            caller.conversation(uuid), body.text.strip(), caller, precondition, body.through
        )
        return reply_to(body, result)

    def clear_summary(self, uuid: str, body: PreconditionFields, caller: KeyedCaller) -> bytes:
        """Clear the rolling summary."""
        precondition = body.precondition(_version_of_summary)
        result = self._conversations.set_summary(
            caller.conversation(uuid), "", caller, precondition
        )
        return reply_to(body, result)

    def erase_speaker(self, body: SpeakerQuery, caller: KeyedCaller) -> bytes:
        """Erase a speaker's messages, and the replies that drew on them, everywhere."""
        return reply_to(body, self._speaker_erasure.erase(body.who, caller))

    def _search_messages(self, conversation_id: ConversationId, body: MessageQuery) -> Json:
        cursor = _parse_cursor(body, r"\d{1,9}")
        start = int(cursor[0]) if cursor else 0
        end = start + body.limit
        self._store.index_for_recall(conversation_id)
        with self._store.history(conversation_id) as history:
            timezone = history.conversation.in_force.timezone
            found = list(islice(history.ranked(Search(body.q, timezone=timezone)), start, end + 1))
        return {
            "messages": [message.as_json() for message in found[: body.limit]],
            "next": str(end) if len(found) > body.limit else None,
        }

    def _change(
        self,
        uuid: str,
        apply: Callable[[Editor], Json],
        body: PreconditionFields,
        caller: Caller,
        version_of_part: VersionOf | None = None,
    ) -> bytes:
        precondition = body.precondition(version_of_part)
        result = self._conversations.change(caller.conversation(uuid), apply, caller, precondition)
        return reply_to(body, result)


def _version_of_summary(history: History) -> str:
    return history.conversation.summary_version


def _version_of_message(id: str) -> VersionOf:
    return lambda history: history.message(_parse_message_id(id)).version


def _parse_cursor(page: PageQuery, pattern: str) -> re.Match[str] | None:
    cursor = re.fullmatch(pattern, page.cursor, re.ASCII)
    if page.cursor and not cursor:
        raise InvalidRequest("cursor should be the `next` of an earlier page.", field="cursor")
    return cursor


def _parse_message_id(message_id: str) -> int:
    if not re.fullmatch(r"\d{1,18}", message_id, re.ASCII):
        raise NotFound("There is no such message. Give the `id` of one, which is a number.")
    return int(message_id)


def _summary_entry(history: History, summary: Summary | None) -> Json:
    """`through` is the id of the last message that the summary covers."""
    if not (summary and summary.text):
        return {"text": "", "through": None}
    covered = history.before(summary.end).last(1)
    return {"text": summary.text, "through": covered[0].id if covered else None}


def _list_entry(listed: Listed) -> Json:
    match = {"message_id": listed.message_id} if listed.message_id else {}
    return listed.conversation.as_json() | {"excerpt": listed.excerpt} | match
