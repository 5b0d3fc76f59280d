from contextlib import closing

import pytest

from sessions.records import Conversation, ConversationId, Format, Message
from sessions.store.store import Store


class HandyStore(Store):
    """The store, with short forms of what the tests do most."""

    def fill(self, uuid, lines, owner="default"):
        conversation = Conversation(uuid=uuid, format=Format("model"), settings={})
        messages = [Message("user", line) if isinstance(line, str) else line for line in lines]
        name = ConversationId(uuid, owner)
        self.put(name, lambda _: conversation, messages, resume=False, idempotency_key=None)
        return name

    def messages(self, name):
        with self.history(name) as history:
            return history.page(None, -1)

    def uuids(self):
        return sorted(each.conversation.uuid for each in self.recent("default", 10_000))


@pytest.fixture
def store(tmp_path):
    with closing(HandyStore(tmp_path / "data")) as store:
        yield store
