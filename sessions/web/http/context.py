"""The state of the current request, for its handler and for its line in the log."""

import time
from dataclasses import dataclass, field

from bottle import request

from sessions.config.api_keys import DEFAULT_OWNER
from sessions.records import Reply
from sessions.web.http.api import Api

ENVIRON_KEY = "sessions.context"


@dataclass
class RequestContext:
    """Who sent a request, and how it ended."""

    api: Api = field(default_factory=Api)
    began: float = field(default_factory=time.perf_counter)
    owner: str = DEFAULT_OWNER
    error: str = ""
    """Only the error's code, because its message may quote the user."""
    reply: Reply | None = None
    counted: bool = False
    """The request counts against the limit on open requests. /health does not."""
    is_poll: bool = False
    """Its client repeats it without end, so it keeps no thread and leaves no line in the log."""

    def outcome(self) -> str:
        if self.reply is None:
            return self.error
        counts = (f"{name}={value}" for name, value in self.reply.stats().items())
        return "replayed" if self.reply.replayed else " ".join(counts)


def current_request() -> RequestContext:
    found: RequestContext = request.environ[ENVIRON_KEY]
    return found
