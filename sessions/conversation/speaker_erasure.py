"""Erasing one speaker from all the conversations of an API key."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from sessions.caller import Caller
from sessions.conversation.queue.places import Queue
from sessions.conversation.upkeep.idle_work import IdleWork
from sessions.engine.base import block
from sessions.records import ConversationId, Json
from sessions.store.idempotency import AlreadyDone
from sessions.store.store import Store

_AT_ONCE = 200  # Idle conversations that share their transactions. Their next turns wait for all.


@dataclass(frozen=True)
class SpeakerErasure:
    store: Store
    queue: Queue
    idle_work: IdleWork

    def erase(self, name: str, caller: Caller) -> Json:
        """Remove the speaker's messages, and the replies that drew on them."""
        try:
            self.store.raise_if_retry(caller)
            counts = list(self._erase_everywhere(name, replace(caller, idempotency_key=None)))
            result = {"messages_removed": sum(counts), "conversations": len(counts)}
            if caller.idempotency_key:
                self.store.keep_result(caller.owner, caller.idempotency_key, result)
        except AlreadyDone as done:
            return dict(done.answer)
        self.store.erase_now()
        return result

    def _erase_everywhere(self, name: str, caller: Caller) -> Iterator[int]:
        # A turn that is running may be about to store the speaker's first message.
        yield from self._erase_in(self.queue.in_use(caller.owner), name, caller)
        # A fork may copy a conversation that has yet to be reached, so look until none is new.
        done: set[int] = set()
        while (found := self.store.with_speaker(caller.owner, name)).keys() - done:
            new = [each for row_id, each in found.items() if row_id not in done]
            done.update(found)
            for start in range(0, len(new), _AT_ONCE):
                yield from self._erase_in(new[start : start + _AT_ONCE], name, caller)

    def _erase_in(self, all_ids: Sequence[ConversationId], name: str, caller: Caller) -> list[int]:
        idle, in_use = [], []
        with ExitStack() as places:
            for each in all_ids:
                if place := self.queue.join_if_free(each):
                    places.enter_context(place)
                    idle.append(each)
                else:
                    in_use.append(each)
            counts = self._remove(idle, name)
        for each in in_use:
            with self.queue.join(each, caller, generates=False, limits_line=False) as place:
                block(place.wait())
                counts += self._remove([each], name)
        return counts

    def _remove(self, conversation_ids: Sequence[ConversationId], name: str) -> list[int]:
        counts = self.store.remove_speaker(conversation_ids, name)
        for each in conversation_ids:
            self.idle_work.prepare(each)
        return counts
