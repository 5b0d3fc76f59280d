"""The operations on a stored conversation: create, edit, fork and delete."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from sessions.caller import Caller
from sessions.conversation.layout import Layout
from sessions.conversation.queue.places import Queue
from sessions.conversation.setup import Patch, Setup
from sessions.conversation.turn_prompts import TurnPrompts
from sessions.conversation.upkeep.idle_work import IdleWork
from sessions.engine.base import block
from sessions.engine.cancellation import CancelReason
from sessions.engine.constraints.compile_queues import compiling_for
from sessions.errors import CannotSee, InvalidRequest, UnknownConversation
from sessions.models.kv_caches import KvCaches
from sessions.models.loader import default_format
from sessions.models.model import Model
from sessions.models.names import Models
from sessions.models.pool import Pool
from sessions.params.memory import Memory
from sessions.params.sampling import DEFAULT_PARAMS, SamplingParams
from sessions.prompt.affix_template import MODEL, Templates
from sessions.prompt.tools.syntax import ToolOptions
from sessions.records import INHERITED, Bot, Conversation, ConversationId, Format, Json, PutResult
from sessions.reply.params import compile_constraints
from sessions.reply.plan import Profile
from sessions.store.editor import Editor
from sessions.store.history import History
from sessions.store.idempotency import AlreadyDone
from sessions.store.precondition import NO_PRECONDITION, Precondition
from sessions.store.store import Store


@dataclass(frozen=True)
class Conversations:
    """A change of one conversation goes through here, to wait in line and prepare the next turn."""

    store: Store
    queue: Queue
    models: Models
    pool: Pool
    kv_caches: KvCaches
    templates: Templates
    memory: Memory
    idle_work: IdleWork

    def put(
        self,
        conversation_id: ConversationId,
        setup: Setup,
        caller: Caller,
        precondition: Precondition = NO_PRECONDITION,
    ) -> PutResult:
        """Create, replace or resume a conversation. This loads no model."""
        setup = self._without_ignored_model(setup)
        if setup.bot:
            setup = replace(setup, bot=self.store.bots.require(caller.owner, setup.bot.name))
        model = self._check(conversation_id, setup, setup.settings or DEFAULT_PARAMS, setup.bot)
        if not model.may_see and any(message.images for message in setup.messages):
            raise CannotSee

        def describe(old: Conversation | None) -> Conversation:
            return setup.applied_to(old or self._new(conversation_id, setup, model), self.templates)

        def write() -> PutResult:
            return self.store.put(
                conversation_id,
                describe,
                setup.messages,
                resume=setup.resume,
                idempotency_key=caller.idempotency_key,
                precondition=precondition,
                check=self._check_pins,
            )

        return PutResult(*self._in_line(conversation_id, write, caller))

    def described(
        self, conversation_id: ConversationId, setup: Setup
    ) -> tuple[Conversation, Model]:
        """The conversation that `put` would create, and its model."""
        setup = self._without_ignored_model(setup)
        model = self._check(conversation_id, setup, setup.settings or DEFAULT_PARAMS, None)
        return setup.applied_to(self._new(conversation_id, setup, model), self.templates), model

    def patch(
        self,
        conversation_id: ConversationId,
        patch: Patch,
        caller: Caller,
        precondition: Precondition = NO_PRECONDITION,
    ) -> Json:
        """Change the settings that `patch` names, and keep the others as they then are."""
        patch = replace(patch, setup=self._without_ignored_model(patch.setup))
        settings, bot = {}, None
        if patch.changes_settings:
            stored = self.store.conversation(conversation_id)
            settings, bot = patch.settings_over(stored.settings), stored.bot
        self._check(conversation_id, patch.setup, SamplingParams.from_stored(settings), bot)

        def apply(editor: Editor) -> Json:
            conversation = patch.applied_to(editor.conversation, self.templates)
            editor.describe(conversation, patch.system_over(editor.system))
            self._check_pins(editor.reread())
            return {"uuid": conversation_id.uuid}

        return self.change(conversation_id, apply, caller, precondition)

    def change(
        self,
        conversation_id: ConversationId,
        apply: Callable[[Editor], Json],
        caller: Caller,
        precondition: Precondition = NO_PRECONDITION,
    ) -> Json:
        """Edit the history, after the turns that arrived earlier."""

        def apply_and_check(editor: Editor) -> Json:
            result = apply(editor)
            if editor.has_pinned_text:
                self._check_pins(editor.reread())
            if (
                editor.has_new_pictures
                and not self.models.for_turn("", editor.conversation).may_see
            ):
                raise CannotSee
            return result

        def write() -> Json:
            key = caller.idempotency_key
            return self.store.change(conversation_id, apply_and_check, key, precondition)

        return dict(self._in_line(conversation_id, write, caller))

    def set_summary(
        self,
        conversation_id: ConversationId,
        text: str,
        caller: Caller,
        precondition: Precondition = NO_PRECONDITION,
        through: int | None = None,
    ) -> Json:
        """Replace the summary from the next turn on. An empty text clears it."""
        profile = None
        if text:
            model = self.models.for_turn("", self.store.conversation(conversation_id))
            profile = self.pool.profile(model, caller.cancellation())

        def apply(editor: Editor) -> Json:
            if profile:
                self._layout(profile, editor).require_room_for_summary(text)
            editor.set_summary(text, through)
            return {"uuid": conversation_id.uuid}  # A stored result would outlive the text.

        return self.change(conversation_id, apply, caller, precondition)

    def fork(
        self, conversation_id: ConversationId, to: ConversationId, at: int | None, caller: Caller
    ) -> Json:
        """Copy the conversation, whole or up to the message with the id `at`."""

        def write() -> Json:
            result = self.store.fork(conversation_id, to, at, caller.idempotency_key)
            self.idle_work.prepare(to)
            return result

        return dict(self._in_line(conversation_id, write, caller))

    def delete(
        self,
        conversation_id: ConversationId,
        caller: Caller,
        precondition: Precondition = NO_PRECONDITION,
    ) -> None:
        """Delete a conversation and its KV cache at once. A running turn fails."""
        with suppress(AlreadyDone), self.queue.preempt(conversation_id):
            self.store.delete(conversation_id, caller.idempotency_key, precondition)
            self.queue.cancel_running(conversation_id, CancelReason.DELETED)
            self.kv_caches.forget(conversation_id.cache_owner)

    def expire(self, conversation_id: ConversationId, cutoff: str) -> bool:
        """Delete a conversation, unless it is in use or was changed since `cutoff`."""
        if not (place := self.queue.join_if_free(conversation_id)):
            return False
        with place:
            try:
                self.store.delete(conversation_id, before=cutoff)
            except UnknownConversation:
                return False
            self.kv_caches.forget(conversation_id.cache_owner)
        return True

    def _in_line(
        self, conversation_id: ConversationId, write: Callable[[], Any], caller: Caller
    ) -> Any:
        """Call `write` after the earlier requests. A retry gets the first result, as JSON."""
        try:
            self.store.raise_if_retry(caller)
            with self.queue.join(conversation_id, caller, generates=False) as place:
                block(place.wait())
                result = write()
                self.idle_work.prepare(conversation_id)
                return result
        except AlreadyDone as done:
            return done.answer

    def _without_ignored_model(self, setup: Setup) -> Setup:
        """A stored name is never ignored, so one that a request may ignore is not stored."""
        given = setup.settings.given() if setup.settings else {}
        if not (given.get("model") and self.models.is_ignored(given["model"])):
            return setup
        del given["model"]
        return replace(setup, settings=DEFAULT_PARAMS.replace(**given))

    def _check(
        self,
        conversation_id: ConversationId,
        setup: Setup,
        settings: SamplingParams,
        bot: Bot | None,
    ) -> Model:
        """Returns the settings' model. If that was never loaded, the first turn checks the rest."""
        model = self.models.for_turn(
            settings.model or (bot.settings.get("model", "") if bot else "")
        )
        profile = model.profile
        with compiling_for(conversation_id.cache_owner.lane):
            compile_constraints(profile.params.resolve(settings) if profile else settings)
            ToolOptions(tools=setup.tools).compile()
        return model

    def _new(self, conversation_id: ConversationId, setup: Setup, model: Model) -> Conversation:
        format = Format(MODEL) if setup.affixes else self._format_for_new(model)
        return Conversation(
            uuid=str(conversation_id.uuid),
            format=INHERITED if setup.bot else format,
            settings={},
            metadata=setup.metadata,
        )

    def _format_for_new(self, model: Model) -> Format:
        """The format that a new conversation stores, if it names none."""
        profile = model.profile
        if profile and len(self.models.of_kind()) == 1:
            return profile.format
        # It may go on under a model that has a template.
        return default_format(model, self.templates, has_template=True)

    def _check_pins(self, history: History) -> None:
        """Without the model's tokenizer, or with unusable settings, the next turn checks."""
        if history.pinned():
            with suppress(InvalidRequest):
                if profile := self.models.for_turn("", history.conversation).profile:
                    self._layout(profile, history).require_room_beside_pins()

    def _layout(self, profile: Profile, history: History) -> Layout:
        params = profile.params.for_conversation(history.conversation)
        return TurnPrompts(profile.prompts, history, self.memory).next_layout(params)
