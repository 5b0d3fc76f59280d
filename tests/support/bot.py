"""A conversation on a service without HTTP."""

from dataclasses import replace

from sessions.config.settings import Settings
from sessions.conversation.setup import Setup
from sessions.engine.base import CacheOwner
from sessions.params.sampling import DEFAULT_PARAMS
from sessions.prompt.builder import Query
from sessions.prompt.reply_start import ReplyPrefix
from sessions.prompt.tools.syntax import ToolOptions
from sessions.records import ConversationId, Message, Reply
from sessions.reply.generate import ReplyPlan
from sessions.service import build_service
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
        return self.service.models.default.engine

    @property
    def runner(self):
        return self.service.models.default.runner

    def put(self, *messages, **setup):
        if "settings" in setup:
            setup["settings"] = DEFAULT_PARAMS.replace(**setup["settings"])
        setup = Setup(messages=[Message(*message) for message in messages], **setup)
        return self.conversations.put(self.conversation_id, setup, lambda: False).created

    def say(
        self,
        text,
        context="",
        tool_options=PLAIN,
        action="add",
        prefix="",
        reply_name=None,
        **fields,
    ):
        query = replace(
            _query(text, context, None, prefix),
            tool_options=tool_options,
            action=action,
            prefix=ReplyPrefix(prefix, name=reply_name),
        )
        params = DEFAULT_PARAMS.replace(**fields)
        *self.events, reply = self.service.turns.chat(self.conversation_id, query, params, bool)
        assert isinstance(reply, Reply)
        return reply

    def complete(self, text, **fields):
        runner = self.runner
        prompt = runner.prompts.for_text(text, add_bos=False)
        params = runner.params.resolve(DEFAULT_PARAMS.replace(**fields))
        return runner.run_stateless(ReplyPlan([prompt], params, CacheOwner("default")), bool)

    def plan(self, text=None, context="", name=None, prefix="", **fields):
        query, params = _query(text, context, name, prefix), DEFAULT_PARAMS.replace(**fields)
        return self.service.turns.preview(self.conversation_id, query, params)[0]

    def stored(self):
        with self.service.store.history(self.conversation_id) as history:
            return history.page(None, 10**6)


def _query(text, context, name, prefix):
    message = None if text is None else Message("user", text, name)
    return Query(message, context, prefix=ReplyPrefix(prefix))
