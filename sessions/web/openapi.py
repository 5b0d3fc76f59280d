"""The OpenAPI document, made from the routes and their request models."""

import inspect
import re
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any, NamedTuple

from pydantic.json_schema import models_json_schema

from sessions.validation import Fields
from sessions.web.http.errors import nests_errors

_REFERENCE = "#/components/schemas/{model}"
_TEXT = {"type": "string"}
_ERROR = {
    "type": "object",
    "required": ["error", "message"],
    "properties": {"error": _TEXT, "message": _TEXT, "field": _TEXT},
}
_NESTED_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type", "code"],
            "properties": {"message": _TEXT, "type": _TEXT},
        }
    },
}


class Route(NamedTuple):
    method: str
    path: str
    handler: Callable[..., Any]
    """Its docstring is the summary."""
    fields: type[Fields] | None = None
    """The body, or for a GET the query string."""
    changes: bool = False
    """It changes a conversation, and so takes an Idempotency-Key."""
    slashes: bool = False
    """The path ends in a parameter that may hold slashes as they are."""


def document(routes: Iterable[Route]) -> dict[str, Any]:
    routes = list(routes)
    models = dict.fromkeys(route.fields for route in routes if route.fields)
    refs, found = models_json_schema([(m, "validation") for m in models], ref_template=_REFERENCE)
    # Not the class's name: two classes of one name get longer ones.
    names = {model: ref["$ref"].rpartition("/")[2] for (model, _), ref in refs.items()}
    schemas = found["$defs"] | {"Error": _ERROR, "NestedError": _NESTED_ERROR}
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operation = _operation(route, names[route.fields] if route.fields else "", schemas)
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "chat-sessions", "version": version("chat-sessions")},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, fields: str, schemas: dict[str, Any]) -> dict[str, Any]:
    def json(model: str) -> dict[str, Any]:
        return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model)}}}

    error = "NestedError" if nests_errors(route.path) else "Error"
    parameters: list[dict[str, Any]] = []
    operation = {
        "summary": inspect.getdoc(route.handler),
        "parameters": parameters,
        "responses": {
            "200": {"description": "Done."},
            "default": {"description": "An error.", "content": json(error)},
        },
    }
    for name in re.findall(r"{(\w+)}", route.path):
        parameters.append({"name": name, "in": "path", "required": True, "schema": _TEXT})
    if route.changes:
        parameters.append({"name": "Idempotency-Key", "in": "header", "schema": _TEXT})
    if route.fields and route.method == "GET":
        properties = schemas[fields]["properties"]
        parameters += [{"name": n, "in": "query", "schema": s} for n, s in properties.items()]
    elif route.fields:
        operation["requestBody"] = {"content": json(fields)}
    return operation
