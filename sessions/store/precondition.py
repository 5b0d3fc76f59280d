"""What must hold for a change to go ahead, so that it destroys nothing unseen or by mistake."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from sqlite_utils import Database

from sessions.errors import Conflict, InvalidRequest
from sessions.records import ConversationId
from sessions.store import rows
from sessions.store.history import History

VersionOf = Callable[[History], str]


class Precondition(NamedTuple):
    """What a client last saw of a conversation. A field that is None is not checked."""

    last_id: int | None = None
    updated: str | None = None
    """An edited or continued message keeps its id, so `last_id` does not show such a change."""
    version: str | None = None
    version_of_part: VersionOf | None = None
    """For a change of one part, such as a message. `version` may then be that part's."""
    near_miss: tuple[str, str] | None = None
    """An unknown field of the request, and the field that may have been meant."""

    @contextmanager
    def guarding(self, db: Database, conversation_id: ConversationId) -> Iterator[None]:
        """Check before and after a change. The caller's transaction undoes a refused one."""
        if self == NO_PRECONDITION:
            yield
            return
        before = rows.find_conversation(db, conversation_id)
        self.check(History(db, before) if before else None)
        yield
        if before and self.near_miss:
            after = rows.find_conversation(db, conversation_id)
            if not after or after.revision != before.revision:
                self.check_before_loss()

    def check(self, history: History | None) -> None:
        """Raise `Conflict` if the conversation has moved on. None stands for a missing one."""
        sent = {"if_last": self.last_id, "if_updated": self.updated, "if_version": self.version}
        conditions = {field: value for field, value in sent.items() if value is not None}
        if not conditions:
            return
        last_id = _last_id(history) if history else None
        for field, value in conditions.items():
            if value not in self._accepted(field, history, last_id):
                raise Conflict(
                    f"The conversation has moved on since {field} was read. "
                    "Nothing was changed. Read it again.",
                    field=field,
                    last_id=last_id,
                )

    def check_before_loss(self) -> None:
        """A misspelt field may be the one that was to prevent the loss."""
        if self.near_miss:
            unknown, meant = self.near_miss
            raise InvalidRequest.about(
                unknown,
                f"is not a field. Did you mean {meant}? This request would remove stored text, "
                "so nothing was changed. Correct the field, or leave it out.",
            )

    def _accepted(self, field: str, history: History | None, last_id: int | None) -> list[object]:
        if history is None:
            return [""] if field == "if_version" else []
        if field == "if_last":
            return [last_id]
        if field == "if_updated":
            return [history.conversation.updated]
        of_part = self.version_of_part(history) if self.version_of_part else None
        return [history.conversation.version, of_part]


def _last_id(history: History) -> int | None:
    with closing(history.backwards(None)) as messages:
        return next((message.id for message in messages), None)


NO_PRECONDITION = Precondition()
