"""The operations on a bot and its documents."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from sessions.caller import Caller
from sessions.conversation.bots.meanings import Meanings
from sessions.conversation.bots.persona import as_bot, system_of
from sessions.conversation.conversations import Conversations
from sessions.conversation.setup import Setup
from sessions.errors import Conflict, UnknownConversation
from sessions.params.sampling import DEFAULT_PARAMS
from sessions.prompt.builder import Chat
from sessions.prompt.renderer import NO_QUERY
from sessions.prompt.tools.syntax import ToolOptions
from sessions.records import Bot, Json
from sessions.store.idempotency import AlreadyDone
from sessions.store.store import Store


@dataclass(frozen=True)
class Bots:
    """No change waits for a room's turn: each turn reads its bot anew."""

    store: Store
    conversations: Conversations
    meanings: Meanings
    rooms_to_prefetch: int

    def put(self, bot: Bot, setup: Setup, caller: Caller, if_updated: str | None = None) -> Json:
        """`bot` has the name, the system prompt and the examples. `setup` has the rest."""
        if self.conversations.models.find(bot.name):
            raise Conflict(
                f"A model is named {bot.name!r}. Give the bot another name.", field="name"
            )
        described, model = self.conversations.described(caller.conversation(""), setup)
        bot = replace(bot, owner=caller.owner).with_setup_of(described)
        if profile := model.profile:  # Raises if the template refuses it, or no query would fit.
            chat = Chat([*system_of(bot), NO_QUERY], ToolOptions(tools=bot.tools))
            params = profile.params.resolve(setup.settings or DEFAULT_PARAMS)
            profile.prompts.for_messages(bot.format, chat, params, lambda fixed: as_bot(fixed, bot))
        result = self._once(lambda: self.store.bots.put(caller, bot, if_updated))
        self._prepare_rooms(bot)
        return result

    def delete(self, name: str, caller: Caller, *, with_rooms: bool) -> Json:
        def delete() -> Json:
            self.store.raise_if_retry(caller)
            bot = self.store.bots.require(caller.owner, name)
            for room in self.store.bots.rooms(bot) if with_rooms else ():
                with suppress(UnknownConversation):
                    self.conversations.delete(room, replace(caller, idempotency_key=None))
            return self.store.bots.delete(caller, name)

        return self._once(delete)

    def put_document(self, name: str, title: str, text: str, caller: Caller) -> Json:
        result = self._once(lambda: self.store.bots.put_document(caller, name, title, text))
        bot = self.store.bots.require(caller.owner, name)
        self.store.bots.index(bot)
        self.meanings.embed_new(bot)
        return result

    def delete_document(self, name: str, title: str, caller: Caller) -> Json:
        return self._once(lambda: self.store.bots.delete_document(caller, name, title))

    def _prepare_rooms(self, bot: Bot) -> None:
        for room in reversed(self.store.bots.rooms(bot, self.rooms_to_prefetch)):
            self.conversations.idle_work.prepare(room)

    @staticmethod
    def _once(write: Callable[[], Json]) -> Json:
        """A retry gets the first result."""
        try:
            return write()
        except AlreadyDone as done:
            return dict(done.answer)
