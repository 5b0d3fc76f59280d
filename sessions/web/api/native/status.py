"""The routes that report the service's health, configuration and metrics."""

from collections.abc import Sequence
from dataclasses import asdict

from bottle import response
from pydantic import Field

from sessions.caller import Caller
from sessions.errors import Busy
from sessions.params.sampling import ChatFields
from sessions.params.validation import Fields
from sessions.reply.plan import Profile
from sessions.service import Service
from sessions.web.http.routing import Route
from sessions.web.http.streaming import json_reply
from sessions.web.metrics import Metrics
from sessions.web.openapi import document

_HANG_SECONDS = 300


class ModelQuery(Fields):
    """The query string of GET /model."""

    model: str = Field("", description="A name from /v1/models. Default: the default model.")


class StatusRoutes:
    """/health, /model, /templates, /metrics and /openapi.json."""

    def __init__(self, service: Service, metrics: Metrics, others: Sequence[Route]) -> None:
        self._service = service
        self._metrics = metrics
        self._other_routes = others
        self.routes = [
            Route("GET", "/health", self.health),
            Route("GET", "/model", self.model),
            Route("GET", "/templates", self.templates),
            Route("GET", "/metrics", self.metrics),
            Route("GET", "/openapi.json", self.openapi),
        ]

    def health(self) -> bytes:
        """Check health: 200 if model and database work, otherwise 503. No API key is needed."""
        default = self._service.models.default
        chat = default.chat
        if self._service.pool.shutdown.has_begun or default.failure:
            raise Busy("The service is stopping.")
        if self._service.thread.is_stuck(_HANG_SECONDS):
            raise Busy("The model hangs. Restart the service.")
        if chat and (outage := chat.engine.outage):
            raise Busy(outage)
        if damage := self._service.store.damage:
            raise Busy(damage)
        profile = default.profile
        return json_reply(
            {"status": "ok", **(_about(profile) if profile else {"model": default.name})}
        )

    def model(self, body: ModelQuery, caller: Caller) -> bytes:
        """Get a model's context length, LoRA adapters, and defaults with their sources."""
        model = self._service.models.for_turn(body.model)
        profile = self._service.pool.profile(model, caller.cancellation())
        defaults = profile.params.resolve()
        names = [name for name in ChatFields.model_fields if name != "model"]
        details = {
            "window_length": profile.info.window(),
            "sees_pictures": bool(profile.info.vision),
            "adapters": sorted(profile.info.adapters),
            "template": profile.format.template,
            "defaults": {name: getattr(defaults, name) for name in names},
            "sources": {name: profile.params.source_of(name) for name in names},
        }
        return json_reply(_about(profile) | details)

    def templates(self) -> bytes:
        """List the named prompt formats."""
        named = self._service.templates.named
        return json_reply({"templates": [{"name": n, **asdict(named[n])} for n in sorted(named)]})

    def metrics(self) -> bytes:
        """Get Prometheus metrics."""
        response.content_type = "text/plain; version=0.0.4; charset=utf-8"
        return self._metrics.text()

    def openapi(self) -> bytes:
        """Get this OpenAPI document."""
        return json_reply(document([*self._other_routes, *self.routes]))


def _about(profile: Profile) -> dict[str, object]:
    model = profile.info
    return {"model": profile.name, "type": model.kind, "context_length": model.context}
