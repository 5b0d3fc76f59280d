"""The route that clients poll to follow conversations."""

from pydantic import Field

from sessions.caller import Caller
from sessions.conversation.queue.live import live_state
from sessions.params.validation import Fields
from sessions.service import Service
from sessions.web.api.native.bodies import PageSize
from sessions.web.http.context import current_request
from sessions.web.http.routing import Route
from sessions.web.http.streaming import reply_to


class LiveQuery(Fields):
    """The query string of GET /live."""

    uuid: str = Field("", description="The conversation to follow. Default: only the list.")
    limit: PageSize = Field(100, description="How many of the newest conversations `list` covers.")


class LiveRoutes:
    """GET /live."""

    def __init__(self, service: Service) -> None:
        self._store = service.store
        self._queue = service.queue
        self.routes = [Route("GET", "/live", self.live)]

    def live(self, body: LiveQuery, caller: Caller) -> bytes:
        """Poll for changes, and for the text of the turns in progress."""
        current_request().is_poll = True
        state = live_state(self._store, self._queue, caller.conversation(body.uuid), body.limit)
        return reply_to(body, {"owner": caller.owner, **state})
