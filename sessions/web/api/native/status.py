"""The routes that report the service's health, configuration and metrics."""

from collections.abc import Sequence
from dataclasses import asdict

from bottle import response

from sessions.errors import Busy
from sessions.sampling_params import ChatFields
from sessions.service import Service
from sessions.web.http.routing import Route
from sessions.web.http.streaming import json_reply
from sessions.web.metrics import Metrics
from sessions.web.openapi import document

_HANG_SECONDS = 300


class StatusRoutes:
    """/health, /model, /templates, /metrics and /openapi.json."""

    def __init__(self, service: Service, metrics: Metrics, others: Sequence[Route]) -> None:
        self._service = service
        self._metrics = metrics
        self._other_routes = others
        model = service.engine.model
        name = service.runner.model_name
        self._model_summary = {"model": name, "type": model.kind, "context_length": model.context}
        self.routes = [
            Route("GET", "/health", self.health),
            Route("GET", "/model", self.model),
            Route("GET", "/templates", self.templates),
            Route("GET", "/metrics", self.metrics),
            Route("GET", "/openapi.json", self.openapi),
        ]

    def health(self) -> bytes:
        """Check health: 200 if model and database work, otherwise 503. No API key is needed."""
        engine = self._service.engine
        if not engine.accepting:
            raise Busy("The service is stopping.")
        if engine.is_stuck(_HANG_SECONDS):
            raise Busy("The model hangs. Restart the service.")
        if engine.outage:
            raise Busy(engine.outage)
        if damage := self._service.store.damage:
            raise Busy(damage)
        return json_reply({"status": "ok", **self._model_summary})

    def model(self) -> bytes:
        """Get the model, its LoRA adapters and the server's defaults."""
        conversations = self._service.conversations
        defaults = self._service.runner.params.resolve()
        details = {
            "adapters": sorted(self._service.engine.model.adapters),
            "template": conversations.format.template,
            "defaults": {name: getattr(defaults, name) for name in ChatFields.model_fields},
        }
        return json_reply(self._model_summary | details)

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
