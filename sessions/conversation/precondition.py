"""What a client last saw of a conversation, so that its change destroys nothing unseen."""

from contextlib import closing
from typing import NamedTuple

from sessions.errors import Conflict
from sessions.store.history import History


class Precondition(NamedTuple):
    """A field that is None is not checked."""

    last_id: int | None = None
    updated: str | None = None
    """An edited or continued message keeps its id, so only this shows such a change."""

    def check(self, history: History) -> None:
        """Raise `Conflict` if the conversation has moved on. The caller is first in its line."""
        if self.last_id is None and self.updated is None:
            return
        with closing(history.backwards(None)) as messages:
            last_id = next((message.id for message in messages), None)
        if self.last_id not in (None, last_id):
            field, change = "if_last", f"its last message is no longer {self.last_id}"
        elif self.updated not in (None, history.conversation.updated):
            field, change = "if_updated", f"it was changed at {history.conversation.updated}"
        else:
            return
        raise Conflict(
            f"The conversation has moved on: {change}. Nothing was changed. Read it again.",
            field=field,
            last_id=last_id,
        )


NO_PRECONDITION = Precondition()
