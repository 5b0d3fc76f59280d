"""A conversation on a service without HTTP."""

from dataclasses import replace
from types import SimpleNamespace

from sessions.caller import Caller
from sessions.config.settings import Settings
from sessions.conversation.responses.chains import ResponseRequest
from sessions.conversation.setup import Setup
from sessions.conversation.turn_prompts import Query
from sessions.conversation.turns import Turn
from sessions.models.names import Choice
from sessions.params.sampling import DEFAULT_PARAMS
from sessions.prompt.reply_start import ReplyPrefix
from sessions.prompt.tools.syntax import ToolOptions
from sessions.records import ConversationId, Message, Reply
from sessions.reply.params import NATIVE
from sessions.service import build_service
from sessions.stored_response import StoredResponse
from tests.support.scripted import ScriptedBackend, reciting

PLAIN = ToolOptions()


class Bot:
    """One conversation on a service without HTTP."""

    def __init__(self, folder, backend=None, load=None, **settings):
        self.backend = backend or ScriptedBackend(reciting(b" Fine."))
        settings = {
            "cache_dir": folder.with_name("cache"),
            "prefill_chunk": 64,
            "prefetch": False,
        } | settings
        load = load or (lambda _: self.backend)
        self.service = build_service(Settings(data_dir=folder, **settings), load)
        self.conversations = self.service.conversations
        self.conversation_id = ConversationId("room")

    @property
    def engine(self):
        chat = self.service.models.default.chat
        return chat and chat.engine

    @property
    def profile(self):
        return self.service.models.default.profile

    def put(self, *messages, **setup):
        if "settings" in setup:
            setup["settings"] = DEFAULT_PARAMS.replace(**setup["settings"])
        setup = Setup(messages=[Message(*message) for message in messages], **setup)
        return self.conversations.put(self.conversation_id, setup, Caller()).created

    def say(
        self,
        text,
        context="",
        tool_options=PLAIN,
        action="add",
        prefix="",
        reply_name=None,
        images=(),
        **fields,
    ):
        query = replace(
            _query(text, context, None, prefix, images),
            tool_options=tool_options,
            action=action,
            prefix=ReplyPrefix(prefix, name=reply_name),
        )
        params = DEFAULT_PARAMS.replace(**fields)
        *self.events, reply = self.service.turns.chat(
            Turn(self.conversation_id, query, params), Caller(self.conversation_id.owner)
        )
        assert isinstance(reply, Reply)
        return reply

    def complete(self, text, **fields):
        return self.stateless(lambda prompts, _: [prompts.for_text(text, add_bos=False)], **fields)

    def stateless(self, build, **fields):
        """`build` makes the prompt from the model's `PromptBuilder` and the parameters."""
        request = SimpleNamespace(
            sampling_params=lambda: DEFAULT_PARAMS.replace(**fields),
            to_prompt=lambda profile, params: build(profile.prompts, params),
        )
        choice = Choice(self.service.models.default)
        return self.service.stateless.reply(choice, request, NATIVE, Caller())

    def respond(self, id, text, body, **fields):
        """A response of a chain, which is stored with `body`."""
        request = ResponseRequest(
            writer=response_writer(id, body),
            model=self.service.models.default,
            input=[Message("user", text)],
            **{"params": DEFAULT_PARAMS, "tool_options": PLAIN} | fields,
        )
        return self.service.responses.respond(request, Caller())

    def plan(self, text=None, context="", name=None, prefix="", **fields):
        query, params = _query(text, context, name, prefix), DEFAULT_PARAMS.replace(**fields)
        return self.service.turns.preview(Turn(self.conversation_id, query, params), Caller())[0]

    def stored(self):
        with self.service.store.history(self.conversation_id) as history:
            return history.page(None, 10**6)


def response_writer(id, body):
    return SimpleNamespace(id=id, stored=lambda reply: StoredResponse(id, None, body))


def _query(text, context, name, prefix, images=()):
    message = None if text is None else Message("user", text, name, images=images)
    return Query(message, context, prefix=ReplyPrefix(prefix))
