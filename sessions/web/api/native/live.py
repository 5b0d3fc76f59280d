"""The route that clients poll to follow conversations."""

from pydantic import Field

from sessions.conversation.queue.live import live_state
from sessions.params.validation import Fields
from sessions.service import Service
from sessions.web.api.native.bodies import PageSize
from sessions.web.http.context import current_request
from sessions.web.http.routing import Route, reply_to


class LiveQuery(Fields):
    """The query string of GET /live."""

    uuid: str = Field("", description="The conversation to follow. Default: only the list.")
    limit: PageSize = Field(100, description="How many of the newest conversations `list` covers.")


class LiveRoutes:
    """GET /live."""

    def __init__(self, service: Service) -> None:
        self._store = service.store
        self._locks = service.models.locks
        self.routes = [Route("GET", "/live", self.live)]

    def live(self, body: LiveQuery) -> bytes:
        """Poll for changes, and for the text of the turns in progress."""
        context = current_request()
        context.is_poll = True
        state = live_state(self._store, self._locks, context.owner, body.uuid, body.limit)
        return reply_to(body, {"owner": context.owner, **state})
