"""The OpenAPI document, made from the routes and their request models."""

import inspect
import re
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from pydantic.json_schema import models_json_schema

from sessions.params.validation import Fields
from sessions.web.api.table import api_of
from sessions.web.http.routing import Route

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
            "type": ["object", "string"],
            "required": ["message", "type"],
            "properties": {"message": _TEXT, "type": _TEXT},
        }
    },
}


def document(routes: Iterable[Route]) -> dict[str, Any]:
    routes = list(routes)
    models = dict.fromkeys(r.body_type for r in routes if r.body_type and r.body_type is not Fields)
    refs, found = models_json_schema([(m, "validation") for m in models], ref_template=_REFERENCE)
    # Pydantic lengthens a schema's name if two classes share it, so read the names back.
    names = {model: ref["$ref"].rpartition("/")[2] for (model, _), ref in refs.items()}
    schemas = found["$defs"] | {"Error": _ERROR, "NestedError": _NESTED_ERROR}
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operation = _operation(route, names.get(route.body_type or Fields), schemas)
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


def _operation(route: Route, model_name: str | None, schemas: dict[str, Any]) -> dict[str, Any]:
    def json(model: str) -> dict[str, Any]:
        return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model)}}}

    error = "NestedError" if api_of(route.path).nested_error else "Error"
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
    if route.takes_idempotency_key:
        parameters.append({"name": "Idempotency-Key", "in": "header", "schema": _TEXT})
    if model_name and route.reads_query_string:
        required = schemas[model_name].get("required", ())
        for name, schema in schemas[model_name]["properties"].items():
            is_required = {"required": True} if name in required else {}
            parameters.append({"name": name, "in": "query", "schema": schema, **is_required})
    elif model_name:
        operation["requestBody"] = {"content": json(model_name)}
    return operation
