"""The WSGI application: routing, access checks, CORS and the request log."""

import logging
import time
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from bottle import Bottle, HTTPError, HTTPResponse, request

from sessions.config.settings import Settings
from sessions.errors import Busy, InvalidRequest, MethodNotAllowed, NotFound, SessionsError
from sessions.service import Service
from sessions.web import page
from sessions.web.api.native.status import StatusRoutes
from sessions.web.api.table import APIS, api_of
from sessions.web.http import unknown_routes
from sessions.web.http.auth import AccessControl, authorization, is_loopback
from sessions.web.http.context import ENVIRON_KEY, RequestContext, current_request
from sessions.web.http.json_body import has_body
from sessions.web.http.routing import Route
from sessions.web.http.streaming import error_reply
from sessions.web.metrics import Metrics
from sessions.web.server.capacity import capacity_for
from sessions.web.server.client_socket import ClientSocket
from sessions.web.server.connections import ClientLimit

log = logging.getLogger(__name__)


class Application(Bottle):  # type: ignore[misc]
    """The Bottle app. It opens nothing, so it survives a fork, and answers 503 until `serve`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(autojson=False)
        self.settings = settings
        self.access = AccessControl(settings)
        self._metrics = Metrics()
        self.capacity = capacity_for(settings)
        self._requests = ClientLimit(
            self.capacity.requests, "open requests", reserve=self.capacity.reserved_requests
        )
        self._services: list[Service] = []  # Bottle refuses to set an attribute twice.
        self.router.add_filter("text", lambda _: (r"[^/]+", _decoded, quote))
        self.router.add_filter("rest", lambda _: (r".+", _decoded, quote))
        self.add_hook("before_request", self._admit)
        for path, handler in page.FILES.items():
            self.route(path, "GET", handler, name=path)

    @property
    def service(self) -> Service | None:
        return self._services[0] if self._services else None

    def serve(self, service: Service) -> None:
        self._metrics.watch(service)
        groups = [group(service) for api in APIS for group in api.route_groups]
        routes = [route for group in groups for route in group.routes]
        for route in routes + StatusRoutes(service, self._metrics, routes).routes:
            path_filter = "rest" if route.slashes else "text"
            rule = route.path.replace("{", "<").replace("}", f":{path_filter}>")
            self.route(rule, route.method, self._callback(route, service), name=route.path)
        self._services.append(service)

    def finish(self, environ: dict[str, Any], status: int) -> None:
        """Release and log a request, once its last byte has been sent."""
        context: RequestContext = environ[ENVIRON_KEY]
        if context.counted:
            self._requests.release(environ["gunicorn.socket"])
        if context.is_poll and status == 200:
            return
        route = environ.get("bottle.route")
        method, path = (route.method, route.name) if route else self._unrouted(environ)
        logged_as = ""
        if not route and status in (404, 405):
            logged_as = unknown_routes.for_log(environ["REQUEST_METHOD"], environ["PATH_INFO"])
        self.record(method, path, status, context, logged_as)

    def record(
        self, method: str, path: str, status: int, context: RequestContext, logged_as: str = ""
    ) -> None:
        """Count a request and log it. `method` and `path` are a route's, as they become labels."""
        self._metrics.count_request(method, path, status)
        if context.reply and not context.reply.replayed:
            self._metrics.count_reply(context.reply)
        milliseconds = 1000 * (time.perf_counter() - context.began)
        owner = f"key={context.owner}" if self.settings.api_key and status != 401 else ""
        target = logged_as or f"{method} {path}"
        parts = (target, str(status), f"{milliseconds:.0f}ms", owner, context.outcome())
        log.info("%s", " ".join(filter(None, parts)))

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        # A uuid may hold a slash, so routing takes the path before it is decoded.
        if target := environ.get("RAW_URI"):
            path = target.partition("?")[0] if target.startswith("/") else urlsplit(target).path
            environ["PATH_INFO"] = quote(path.encode("latin-1"), safe="/%").rstrip("/") or "/"
        environ[ENVIRON_KEY] = RequestContext(api_of("/" + environ["PATH_INFO"].lstrip("/")))
        connection = environ.get("gunicorn.socket")

        def start(status: str, headers: list[tuple[str, str]], failure: object = None) -> Any:
            context = environ[ENVIRON_KEY]
            leaves_body_unread = has_body(environ) and not context.counted
            if connection and (leaves_body_unread or context.is_poll):
                start_response.__self__.force_close()
            origin = environ.get("HTTP_ORIGIN")
            if origin and self.access.allows_origin(origin):
                headers.append(("Access-Control-Allow-Origin", origin))
                headers.append(("Access-Control-Expose-Headers", "Retry-After"))
            return start_response(status, [*headers, ("Vary", "Origin")], failure)

        body: Iterable[bytes] = self.wsgi(environ, start)
        return body

    def default_error_handler(self, error: HTTPError) -> bytes:
        if error.exception:
            return error_reply(error.exception)
        if error.status_code == 405:
            allowed = error.get_header("Allow")
            return error_reply(MethodNotAllowed(f"This route takes {allowed} only."))
        return error_reply(NotFound(unknown_routes.NO_SUCH_ROUTE))

    def _callback(self, route: Route, service: Service) -> Callable[..., Any]:
        def call(**path_parameters: str) -> Any:
            try:
                owner, sees = (
                    current_request().owner,
                    any(m.may_see for m in service.models.offered),
                )
                return route.dispatch(self.settings, owner, path_parameters, takes_pictures=sees)
            except Exception as error:
                return error_reply(error)

        return call

    def _unrouted(self, environ: dict[str, Any]) -> tuple[str, str]:
        """The route that a refused request was for, if any."""
        try:
            route, _ = self.router.match(environ)
        except HTTPError:
            return "-", "-"
        return route.method, route.name

    def _admit(self) -> None:
        environ = request.environ
        connection = environ.get("gunicorn.socket")
        local = connection.getsockname() if connection else None
        on_loopback = not isinstance(local, tuple) or is_loopback(local[0])
        try:
            self.access.check(
                environ.get("HTTP_HOST"), environ.get("HTTP_ORIGIN"), on_loopback=on_loopback
            )
            if not isinstance(connection, ClientSocket):
                raise SessionsError("Start gunicorn with -c python:sessions.web.gunicorn_config.")
            if request.method == "OPTIONS":
                raise _preflight(environ.get("HTTP_ACCESS_CONTROL_REQUEST_HEADERS", ""))
            if request.path in page.FILES:  # The page holds no data, and asks for the key itself.
                return
            if request.path != "/health":
                context = current_request()
                context.owner = self.access.owner(authorization(environ))
                context.counted = self._requests.admit(connection, context.owner)
                if not context.counted:
                    raise Busy("Too many requests are open. Try again shortly.")
            if self.service is None:
                raise Busy("The model is still loading. Try again shortly.")
        except SessionsError as error:
            raise HTTPError(exception=error) from None


def _decoded(segment: str) -> str:
    try:
        return unquote(segment, errors="strict")
    except UnicodeDecodeError:
        error = InvalidRequest("The path is not UTF-8. Percent-encode the uuid's UTF-8 bytes.")
        raise HTTPError(exception=error) from None


def _preflight(headers: str) -> HTTPResponse:
    allowed = {
        "Access-Control-Allow-Methods": "GET, PUT, POST, PATCH, DELETE",
        "Access-Control-Allow-Headers": headers,
        "Access-Control-Max-Age": "600",
    }
    return HTTPResponse(status=204, headers=allowed)
