"""Who sent a request."""

from dataclasses import dataclass, field

from sessions.config.api_keys import DEFAULT_OWNER
from sessions.engine.cancellation import Cancellation, DisconnectCheck
from sessions.records import ConversationId


@dataclass(frozen=True)
class IdempotencyKey:
    """Identifies a request that must take effect at most once."""

    key: str
    request: str
    """A digest of the request's method, route and body, without `may_differ_in_retry`."""
    whole_request: str = field(default="", compare=False, repr=False)
    """The digest with those fields, which the records of format 6 and earlier have."""


@dataclass(frozen=True)
class Caller:
    """All that the layers below HTTP know of a request's sender."""

    owner: str = DEFAULT_OWNER
    """The name of its API key."""
    is_disconnected: DisconnectCheck = lambda: False
    idempotency_key: IdempotencyKey | None = None

    def conversation(self, uuid: str | int) -> ConversationId:
        return ConversationId(uuid, self.owner)

    def cancellation(self) -> Cancellation:
        """A new signal, which a disconnect sets."""
        return Cancellation(self.is_disconnected)
