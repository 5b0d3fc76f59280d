"""The operations on a stored conversation: create, edit, fork and delete."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sessions.conversation.layout import Layout
from sessions.conversation.setup import Patch, Setup
from sessions.conversation.upkeep.idle_work import IdleWork
from sessions.engine.base import CacheOwner
from sessions.engine.cancellation import CancelReason, DisconnectCheck
from sessions.engine.constraints.compile_queues import compiling_for
from sessions.errors import InvalidRequest, UnknownConversation
from sessions.models.model import Model
from sessions.models.names import Models
from sessions.params.sampling import DEFAULT_PARAMS, SamplingParams
from sessions.prompt.affix_template import MODEL, Templates
from sessions.prompt.tools.syntax import ToolOptions
from sessions.records import (
    Conversation,
    ConversationId,
    Format,
    Json,
    PutResult,
)
from sessions.reply.generate import ReplyRunner
from sessions.reply.params import compile_constraints
from sessions.store.editor import Editor
from sessions.store.history import History
from sessions.store.idempotency import AlreadyDone, IdempotencyKey
from sessions.store.store import Store


class Conversations:
    """Every change but a turn goes through here, to take the lock and prepare the next turn."""

    def __init__(
        self, store: Store, templates: Templates, models: Models, idle_work: IdleWork
    ) -> None:
        self._store = store
        self._templates = templates
        self._models = models
        self._locks = models.locks
        self._idle_work = idle_work

    def put(
        self,
        conversation_id: ConversationId,
        setup: Setup,
        is_disconnected: DisconnectCheck,
        idempotency_key: IdempotencyKey | None = None,
    ) -> PutResult:
        """Create, replace or resume a conversation. This loads no model."""
        model = self._check(conversation_id, setup.settings or DEFAULT_PARAMS)
        _compile_tools(conversation_id, setup)

        def describe(old: Conversation | None) -> Conversation:
            if old is None:
                format = Format(MODEL) if setup.affixes else self._models.format_for_new(model)
                uuid = str(conversation_id.uuid)
                old = Conversation(uuid=uuid, format=format, settings={}, metadata=setup.metadata)
            return setup.applied_to(old, self._templates)

        def write(arrived: float) -> PutResult:
            return self._store.put(
                conversation_id,
                describe,
                setup.messages,
                resume=setup.resume,
                idempotency_key=idempotency_key,
                arrived=arrived,
                check=self._check_pins,
            )

        return PutResult(*self._write(conversation_id, write, is_disconnected, idempotency_key))

    def patch(
        self,
        conversation_id: ConversationId,
        patch: Patch,
        is_disconnected: DisconnectCheck,
        idempotency_key: IdempotencyKey | None = None,
    ) -> Json:
        """Change the settings that `patch` names, and keep the others as they then are."""
        if patch.changes_settings:
            settings = patch.settings_over(self._store.conversation(conversation_id).settings)
            self._check(conversation_id, SamplingParams.from_stored(settings))
        _compile_tools(conversation_id, patch.setup)

        def apply(editor: Editor) -> Json:
            conversation = patch.applied_to(editor.conversation, self._templates)
            editor.describe(conversation, patch.system_over(editor.system))
            self._check_pins(editor.reread())
            return {"uuid": conversation_id.uuid}

        return self.change(conversation_id, apply, is_disconnected, idempotency_key)

    def change(
        self,
        conversation_id: ConversationId,
        apply: Callable[[Editor], Json],
        is_disconnected: DisconnectCheck,
        idempotency_key: IdempotencyKey | None = None,
    ) -> Json:
        """Edit the history, after the turns that arrived earlier."""

        def apply_and_check(editor: Editor) -> Json:
            result = apply(editor)
            if editor.has_pinned_text:
                self._check_pins(editor.reread())
            return result

        def write(arrived: float) -> Json:
            return self._store.change(conversation_id, apply_and_check, idempotency_key, arrived)

        return dict(self._write(conversation_id, write, is_disconnected, idempotency_key))

    def set_summary(
        self,
        conversation_id: ConversationId,
        text: str,
        is_disconnected: DisconnectCheck,
        idempotency_key: IdempotencyKey | None = None,
    ) -> Json:
        """Replace the summary from the next turn on. An empty text clears it."""
        runner = None
        if text:
            conversation = self._store.conversation(conversation_id)
            runner = self._models.for_chat("", conversation).require_runner(is_disconnected)

        def apply(editor: Editor) -> Json:
            if runner:
                _layout(runner, editor).require_room_for_summary(text)
            editor.set_summary(text)
            return {"uuid": conversation_id.uuid}  # A stored result would outlive the text.

        return self.change(conversation_id, apply, is_disconnected, idempotency_key)

    def erase_speaker(
        self,
        owner: str,
        name: str,
        is_disconnected: DisconnectCheck,
        idempotency_key: IdempotencyKey | None = None,
    ) -> Json:
        """Remove a speaker's messages and the replies to them, one conversation after another."""
        try:
            self._store.check_idempotency_key(owner, idempotency_key)
            # A turn that is running may be about to store the speaker's first message.
            in_use = [ConversationId(uuid, owner) for uuid in self._locks.uuids_in_use(owner)]
            counts = [
                self._erase_speaker_in(conversation_id, name, is_disconnected)
                for conversation_id in dict.fromkeys(self._store.with_speaker(owner, name) + in_use)
            ]
            result = {"messages_removed": sum(counts), "conversations": sum(map(bool, counts))}
            if idempotency_key:
                self._store.keep_result(owner, idempotency_key, result)
            return result
        except AlreadyDone as done:
            return dict(done.answer)

    def fork(
        self,
        conversation_id: ConversationId,
        to: ConversationId,
        at: int | None,
        is_disconnected: DisconnectCheck,
        idempotency_key: IdempotencyKey | None = None,
    ) -> Json:
        """Copy the conversation, whole or up to the message with the id `at`."""

        def write(arrived: float) -> Json:
            result = self._store.fork(conversation_id, to, at, idempotency_key, arrived)
            self._idle_work.prepare(to)
            return result

        return dict(self._write(conversation_id, write, is_disconnected, idempotency_key))

    def delete(
        self, conversation_id: ConversationId, idempotency_key: IdempotencyKey | None = None
    ) -> None:
        """Delete a conversation and its KV cache at once. A running turn fails."""
        with suppress(AlreadyDone), self._locks.preempt(conversation_id.key):
            self._store.delete(conversation_id, idempotency_key)
            self._locks.cancel_holders(conversation_id.key, CancelReason.DELETED)
            self._models.forget(CacheOwner(*conversation_id.key))

    def expire(self, conversation_id: ConversationId, cutoff: str) -> bool:
        """Delete a conversation, unless it is in use or was changed since `cutoff`."""
        if not (lock := self._locks.try_acquire(conversation_id.key)):
            return False
        with lock:
            try:
                self._store.delete(conversation_id, before=cutoff)
            except UnknownConversation:
                return False
            self._models.forget(CacheOwner(*conversation_id.key))
        return True

    def _check(self, conversation_id: ConversationId, settings: SamplingParams) -> Model:
        """Returns the settings' model. If that was never loaded, the first turn checks the rest."""
        model = self._models.for_chat(settings.model)
        runner = model.runner
        with compiling_for(conversation_id.lane):
            compile_constraints(runner.params.resolve(settings) if runner else settings)
        return model

    def _erase_speaker_in(
        self, conversation_id: ConversationId, name: str, is_disconnected: DisconnectCheck
    ) -> int:
        def write(arrived: float) -> int:
            return sum(iter(lambda: self._store.remove_speaker(conversation_id, name), 0))

        return int(self._write(conversation_id, write, is_disconnected, None))

    def _check_pins(self, history: History) -> None:
        """Without the model's tokenizer, or with unusable settings, the next turn checks."""
        if history.pinned():
            with suppress(InvalidRequest):
                if runner := self._models.for_chat("", history.conversation).runner:
                    _layout(runner, history).require_room_beside_pins()

    def _write(
        self,
        conversation_id: ConversationId,
        write: Callable[[float], Any],
        is_disconnected: DisconnectCheck,
        idempotency_key: IdempotencyKey | None,
    ) -> Any:
        """Call `write` under the lock. A retry gets the first result instead, as JSON."""
        try:
            self._store.check_idempotency_key(conversation_id.owner, idempotency_key)
            with self._locks.enqueue(
                conversation_id.key,
                conversation_id.lane,
                is_disconnected,
                idempotency_key,
                generates=False,
            ) as lock:
                for _heartbeat in lock.wait():
                    pass
                result = write(lock.arrived)
                self._idle_work.prepare(conversation_id)
                return result
        except AlreadyDone as done:
            return done.answer


def _compile_tools(conversation_id: ConversationId, setup: Setup) -> None:
    with compiling_for(conversation_id.lane):
        ToolOptions(tools=setup.tools).compile()


def _layout(runner: ReplyRunner, history: History) -> Layout:
    return runner.prompts.layout(history, runner.params.for_conversation(history.conversation))
