"""/v1/conversations: the native conversations, with their messages seen as items."""

import secrets
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from sessions.caller import Caller
from sessions.conversation.responses import stored_items
from sessions.conversation.responses.items import joined
from sessions.conversation.setup import Setup
from sessions.params.validation import Fields, Integer, fold_case
from sessions.records import Json, Message
from sessions.schemas.messages import Labels
from sessions.service import Service
from sessions.store.editor import Editor
from sessions.web.api.native.bodies import PreconditionFields
from sessions.web.api.openai.items import InputItems, item_json
from sessions.web.http.routing import KeyedCaller, Route
from sessions.web.http.streaming import json_reply

_MAX_PAGE_SIZE = 100


class NewConversationBody(Fields):
    """The body of POST /v1/conversations."""

    items: InputItems = []  # noqa: RUF012
    metadata: Labels = {}  # noqa: RUF012


class ConversationUpdateBody(Fields):
    """The metadata that replaces a conversation's."""

    metadata: Labels | None = None


class NewItemsBody(Fields):
    """The items to append to a conversation."""

    items: InputItems


class ItemsQuery(Fields):
    """The query string of a page of items."""

    order: Annotated[Literal["asc", "desc"], BeforeValidator(fold_case)] = "desc"
    limit: Annotated[Integer, Field(ge=1), AfterValidator(lambda n: min(n, _MAX_PAGE_SIZE))] = 20
    after: str | None = Field(None, description="The id of the previous page's last item.")


class ConversationRoutes:
    """The routes under /v1/conversations."""

    def __init__(self, service: Service) -> None:
        self._store = service.store
        self._conversations = service.conversations
        self._settings = service.settings
        self._cursors = stored_items.Cursors()
        path = "/v1/conversations/{uuid}"
        self.routes = [
            Route("POST", "/v1/conversations", self.create),
            Route("GET", path, self.retrieve),
            Route("POST", path, self.update),
            Route("DELETE", path, self.delete),
            Route("POST", f"{path}/items", self.add_items),
            Route("GET", f"{path}/items", self.list_items),
            Route("GET", f"{path}/items/{{id}}", self.retrieve_item),
            Route("DELETE", f"{path}/items/{{id}}", self.delete_item),
        ]

    def create(self, body: NewConversationBody, caller: KeyedCaller) -> bytes:
        """OpenAI: create a conversation."""
        messages = joined(self._resolved(body.items, caller), keeps_lone_thoughts=True)
        put = self._conversations.put(
            caller.conversation(f"conv_{secrets.token_hex(16)}"),
            Setup(messages=messages, metadata=body.metadata),
            caller,
        )
        return self.retrieve(str(put.uuid), caller)

    def retrieve(self, uuid: str, caller: Caller) -> bytes:
        """OpenAI: get a conversation."""
        with self._store.history(caller.conversation(uuid)) as history:
            conversation = history.conversation
        return json_reply(
            {
                "id": conversation.uuid,
                "object": "conversation",
                "created_at": int(datetime.fromisoformat(conversation.created).timestamp()),
                "metadata": conversation.metadata,
            }
        )

    def update(self, uuid: str, body: ConversationUpdateBody, caller: KeyedCaller) -> bytes:
        """OpenAI: replace a conversation's metadata."""

        def apply(editor: Editor) -> Json:
            if body.metadata is not None:
                editor.set_metadata(body.metadata)
            return {}

        self._conversations.change(caller.conversation(uuid), apply, caller)
        return self.retrieve(uuid, caller)

    def delete(self, uuid: str, body: PreconditionFields, caller: KeyedCaller) -> bytes:
        """OpenAI: delete a conversation, with its items and its responses."""
        self._conversations.delete(caller.conversation(uuid), caller, body.precondition())
        return json_reply({"id": uuid, "object": "conversation.deleted", "deleted": True})

    def add_items(self, uuid: str, body: NewItemsBody, caller: KeyedCaller) -> bytes:
        """OpenAI: append items without generating a reply."""
        parts = self._resolved(body.items, caller)

        def apply(editor: Editor) -> Json:
            added = stored_items.append(editor, parts)
            # By these ids, an idempotency record is erased with the text that it quotes.
            quoted = [{"id": message.id} for message, _ in added]
            return {"messages": quoted, "items": [item_json(item) for _, item in added]}

        result = self._conversations.change(caller.conversation(uuid), apply, caller)
        return _list_reply(result["items"], has_more=False)

    def list_items(self, uuid: str, body: ItemsQuery, caller: Caller) -> bytes:
        """OpenAI: list a conversation's items, newest first unless `order` is asc."""
        with self._store.history(caller.conversation(uuid)) as history:
            found = self._cursors.page(
                history, body.after, body.limit + 1, newest_first=body.order == "desc"
            )
        page = [item_json(item) for item in found[: body.limit]]
        return _list_reply(page, has_more=len(found) > body.limit)

    def retrieve_item(self, uuid: str, id: str, caller: Caller) -> bytes:
        """OpenAI: get one item."""
        with self._store.history(caller.conversation(uuid)) as history:
            _, item = stored_items.find(history, id)
        return json_reply(item_json(item))

    def delete_item(
        self, uuid: str, id: str, body: PreconditionFields, caller: KeyedCaller
    ) -> bytes:
        """OpenAI: delete one item."""

        def apply(editor: Editor) -> Json:
            self._cursors.keep(editor, id)
            stored_items.remove(editor, id)
            return {}

        self._conversations.change(caller.conversation(uuid), apply, caller, body.precondition())
        return self.retrieve(uuid, caller)

    def _resolved(self, entries: Sequence[Message | str], caller: Caller) -> list[Message]:
        limit = self._settings.max_body_bytes
        return stored_items.resolve(self._store, caller.owner, entries, limit)


def _list_reply(page: Sequence[Json], *, has_more: bool) -> bytes:
    first, last = (page[0]["id"], page[-1]["id"]) if page else (None, None)
    return json_reply(
        {"object": "list", "data": page, "first_id": first, "last_id": last, "has_more": has_more}
    )
