"""Ollama's API: its routes, its streams, and the shape of its errors."""

from sessions.web.api.ollama.models import OllamaModelRoutes
from sessions.web.api.ollama.routes import OllamaRoutes
from sessions.web.http.api import Api
from sessions.web.http.framing import JSON_LINES

OLLAMA = Api(
    route_groups=(OllamaRoutes, OllamaModelRoutes),
    paths=("/api/",),
    field_names={"json_schema": "format", "query": "prompt"},
    nested_error=str,
    framing=JSON_LINES,
)
