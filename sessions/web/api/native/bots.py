"""The routes under /bots."""

from dataclasses import asdict
from typing import Any

from pydantic import Field

from sessions.caller import Caller
from sessions.errors import InvalidRequest, NotFound
from sessions.params.validation import Fields
from sessions.records import Bot
from sessions.schemas.bots import BotName, DocumentText, Title
from sessions.schemas.messages import Messages, Text
from sessions.service import Service
from sessions.store.rows import bot_definition
from sessions.web.api.native.bodies import FormatFields
from sessions.web.http.routing import KeyedCaller, Route
from sessions.web.http.streaming import json_reply, reply_to

_SENT_BACK = ("name", "created", "updated", "room_count", "document_count")


class BotBody(FormatFields):
    """All of a bot but its documents. A field that is left out gets its default."""

    system: Text = Field("", description="The system prompt.")
    messages: Messages = Field([], description="Example dialogue, which is in every prompt.")
    if_updated: str | None = Field(None, description='The bot\'s `updated`, or "" for a new bot.')

    def bot(self, name: str) -> Bot:
        for number, message in enumerate(self.messages):
            if message.role == "system":
                problem = "should not be system. Give that text in `system`."
                raise InvalidRequest.about(f"messages[{number}].role", problem)
            if message.images:
                problem = "should be left out. Pin a message with pictures in a room instead."
                raise InvalidRequest.about(f"messages[{number}].images", problem)
        for unknown, meant in self.near_misses():
            if unknown not in _SENT_BACK:  # The PUT would drop what the meant field has now.
                raise InvalidRequest.about(unknown, f"is not a field. Did you mean {meant}?")
        return Bot(name=name, system=self.system, messages=[m.message() for m in self.messages])


class BotDeletion(Fields):
    """The query string of DELETE /bots/NAME."""

    with_rooms: bool = Field(False, description="Also delete its rooms, with their messages.")


class DocumentBody(Fields):
    """A document."""

    text: DocumentText = Field(description="Plain text or Markdown.")


class _Path(Fields):
    name: BotName
    title: Title = ""


class BotRoutes:
    """Bots and their documents."""

    def __init__(self, service: Service) -> None:
        self._settings = service.settings
        self._store = service.store.bots
        self._bots = service.bots
        bot, document = "/bots/{name}", "/bots/{name}/documents/{title}"
        self.routes = [
            Route("GET", "/bots", self.list_bots),
            Route("GET", bot, self.get_bot),
            Route("PUT", bot, self.put_bot),
            Route("DELETE", bot, self.delete_bot),
            Route("GET", f"{bot}/documents", self.list_documents),
            Route("GET", document, self.get_document),
            Route("PUT", document, self.put_document),
            Route("DELETE", document, self.delete_document),
            Route("GET", f"{bot}/passages/{{id}}", self.get_passage),
        ]

    def list_bots(self, caller: Caller) -> bytes:
        """List the API key's bots."""
        return json_reply({"bots": list(map(self._entry, self._store.all(caller.owner)))})

    def get_bot(self, name: str, caller: Caller) -> bytes:
        """Get a bot, in the form that PUT takes."""
        bot = self._bot(name, caller)
        definition = bot_definition(bot)
        del definition["format"]
        affixes = self._bots.conversations.templates.overridden(bot.format)
        definition["template"] = bot.format.template
        definition |= {affix: asdict(bot.format)["affixes"][affix] for affix in affixes}
        return json_reply(definition | self._entry(bot))

    def put_bot(self, name: str, body: BotBody, caller: KeyedCaller) -> bytes:
        """Create a bot, or replace all but its documents. Its rooms follow at their next turns."""
        bot = body.bot(self._path(name).name)
        return reply_to(body, self._bots.put(bot, body.setup(), caller, body.if_updated))

    def delete_bot(self, name: str, body: BotDeletion, caller: KeyedCaller) -> bytes:
        """Delete a bot and its documents."""
        result = self._bots.delete(self._path(name).name, caller, with_rooms=body.with_rooms)
        return reply_to(body, result)

    def list_documents(self, name: str, caller: Caller) -> bytes:
        """List a bot's documents, and count the passages that have been embedded."""
        bot = self._bot(name, caller)
        documents = [document._asdict() for document in self._store.documents(bot)]
        return json_reply({"documents": documents, "embedded": self._bots.meanings.embedded(bot)})

    def get_document(self, name: str, title: str, caller: Caller) -> bytes:
        """Get a document's text."""
        title = self._path(name, title=title).title
        text = self._store.document_text(self._bot(name, caller), title)
        return json_reply({"title": title, "text": text})

    def put_document(self, name: str, title: str, body: DocumentBody, caller: KeyedCaller) -> bytes:
        """Add or replace a document."""
        path = self._path(name, title=title)
        result = self._bots.put_document(path.name, path.title, body.text, caller)
        return reply_to(body, {"title": path.title, **result})

    def delete_document(self, name: str, title: str, caller: KeyedCaller) -> bytes:
        """Delete a document."""
        path = self._path(name, title=title)
        result = self._bots.delete_document(path.name, path.title, caller)
        return json_reply({"title": path.title, **result})

    def get_passage(self, name: str, id: str, caller: Caller) -> bytes:
        """Get one of the `sources` in a reply's provenance."""
        for passage in self._store.passages(self._bot(name, caller), [id]):
            return json_reply(passage._asdict())
        raise NotFound("There is no such passage. Its document may have changed.")

    def _path(self, name: str, **title: str) -> _Path:
        return _Path.parse({"name": name, **title}, self._settings)

    def _bot(self, name: str, caller: Caller) -> Bot:
        return self._store.require(caller.owner, self._path(name).name)

    def _entry(self, bot: Bot) -> dict[str, Any]:
        return {
            "name": bot.name,
            "created": bot.created,
            "updated": bot.updated,
            "room_count": self._store.room_count(bot),
            "document_count": len(self._store.documents(bot)),
        }
