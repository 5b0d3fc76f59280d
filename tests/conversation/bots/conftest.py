import pytest

from sessions.caller import Caller
from sessions.conversation.setup import Setup
from sessions.conversation.turn_prompts import Query
from sessions.conversation.turns import Turn
from sessions.params.sampling import DEFAULT_PARAMS
from sessions.records import Bot, Message


class Inn:
    """Bots and their rooms on a service without HTTP."""

    def __init__(self, service):
        self.service = service

    def put_bot(self, name="Mira", owner="default", system="You keep the inn.", **setup):
        self.service.bots.put(Bot(name=name, system=system), Setup(**setup), Caller(owner))

    def put_document(self, text, title="faq"):
        self.service.bots.put_document("Mira", title, text, Caller())

    def put_room(self, uuid="room", bot="Mira", owner="default", **setup):
        setup, caller = Setup(bot=bot and Bot(name=bot), **setup), Caller(owner)
        self.service.conversations.put(caller.conversation(uuid), setup, caller)

    def say(self, text, uuid="room", owner="default", speaker=None):
        *_, reply = self.service.turns.chat(self._turn(text, uuid, owner, speaker), Caller(owner))
        return reply

    def prompt(self, text, uuid="room", owner="default", speaker=None):
        chat, *_ = self.service.turns.preview(self._turn(text, uuid, owner, speaker), Caller(owner))
        return bytes(token for token in chat.prompt.tokens if token < 256).decode()

    def _turn(self, text, uuid, owner, speaker):
        query = Query(Message("user", text, "Ann", speaker=speaker))
        return Turn(Caller(owner).conversation(uuid), query, DEFAULT_PARAMS)


@pytest.fixture
def make_inn(make_bot):
    return lambda *args, **settings: Inn(make_bot(*args, **settings).service)


@pytest.fixture
def inn(make_inn):
    return make_inn()
