"""The native API. The application adds `StatusRoutes`, which describe all APIs."""

from sessions.web.api.native.bots import BotRoutes
from sessions.web.api.native.generation import GenerationRoutes
from sessions.web.api.native.history import HistoryRoutes
from sessions.web.api.native.live import LiveRoutes
from sessions.web.http.api import Api

NATIVE = Api(route_groups=(GenerationRoutes, HistoryRoutes, BotRoutes, LiveRoutes))
