"""Erasing one speaker from all the conversations of an API key."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from sessions.caller import Caller
from sessions.conversation.queue.places import Queue
from sessions.conversation.upkeep.idle_work import IdleWork
from sessions.engine.base import block
from sessions.records import ConversationId, Json
from sessions.store.idempotency import AlreadyDone
from sessions.store.speakers import Target, Who
from sessions.store.store import Store

_AT_ONCE = 200  # Idle conversations that share their transactions. Their next turns wait for all.


@dataclass(frozen=True)
class SpeakerErasure:
    store: Store
    queue: Queue
    idle_work: IdleWork

    def erase(self, who: Who, caller: Caller) -> Json:
        """Remove the speaker's messages, and the replies that drew on them."""
        try:
            self.store.raise_if_retry(caller)
            counts = self._erase_everywhere(who, replace(caller, idempotency_key=None))
            result = {"messages_removed": counts.total(), "conversations": len(counts)}
            if caller.idempotency_key:
                self.store.keep_result(caller.owner, caller.idempotency_key, result)
        except AlreadyDone as done:
            return dict(done.answer)
        self.store.erase_now()
        return result

    def _erase_everywhere(self, who: Who, caller: Caller) -> Counter[ConversationId]:
        # Only the lines lead to the replies in other rooms, so those go first.
        quoting = self.store.quoting(caller.owner, who)
        counts = self._erase_in(list(quoting), quoting, caller)
        # A turn that is running may be about to store the speaker's first message.
        counts += self._erase_in(self.queue.in_use(caller.owner), who, caller)
        # A fork may copy a conversation that has yet to be reached, so look until none is new.
        done: set[int] = set()
        while (found := self.store.with_speaker(caller.owner, who)).keys() - done:
            new = [each for row_id, each in found.items() if row_id not in done]
            done.update(found)
            counts += self._erase_in(new, who, caller)
        return counts

    def _erase_in(
        self, all_ids: Sequence[ConversationId], target: Target, caller: Caller
    ) -> Counter[ConversationId]:
        counts = Counter[ConversationId]()
        for start in range(0, len(all_ids), _AT_ONCE):
            idle, in_use = [], []
            with ExitStack() as places:
                for each in all_ids[start : start + _AT_ONCE]:
                    if place := self.queue.join_if_free(each):
                        places.enter_context(place)
                        idle.append(each)
                    else:
                        in_use.append(each)
                counts.update(self._remove(idle, target))
            for each in in_use:
                with self.queue.join(each, caller, generates=False, limits_line=False) as place:
                    block(place.wait())
                    counts.update(self._remove([each], target))
        return counts

    def _remove(self, ids: Sequence[ConversationId], target: Target) -> dict[ConversationId, int]:
        counts = self.store.remove_speaker(ids, target)
        for each in ids:
            self.idle_work.prepare(each)
        return {ConversationId(str(each.uuid), each.owner): n for each, n in counts.items()}
