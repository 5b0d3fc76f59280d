"""All that the shared HTTP code knows of an API."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from sessions.errors import InvalidBody, SessionsError
from sessions.service import Service
from sessions.web.http.framing import SERVER_SENT_EVENTS, Framing
from sessions.web.http.routing import Route


class RouteGroup(Protocol):
    routes: list[Route]


@dataclass(frozen=True, kw_only=True)
class Api:
    route_groups: Sequence[Callable[[Service], RouteGroup]] = ()
    paths: tuple[str, ...] = ()
    """Where the conventions below apply. A path that ends in a slash stands for all below it."""
    field_names: Mapping[str, str] = field(default_factory=dict)
    """Its name for each of our fields that it names differently."""
    nested_error: Callable[[SessionsError], object] | None = None
    """Writes the value under `error`. None stands for our own flat shape."""
    beside_error: Mapping[str, object] = field(default_factory=dict)
    framing: Framing = SERVER_SENT_EVENTS

    def covers(self, path: str) -> bool:
        return any(path.startswith(own) if own.endswith("/") else path == own for own in self.paths)

    def error_body(self, error: SessionsError) -> dict[str, object]:
        own_name = self.field_names.get(error.field or "")
        if own_name and not isinstance(error, InvalidBody):
            error = error.renamed(own_name)
        if not self.nested_error:
            return error.as_json()
        return {**self.beside_error, "error": self.nested_error(error)}
