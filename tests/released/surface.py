"""The public surface of this checkout, as a flat set of facts that can be compared."""

import inspect
import re

import click

from sessions import client
from sessions.cli import main
from tests.support.server import ROOT

_GRAMMAR = {"argument", "keyword_only", "var_keyword", "init__", "counter", "gauge", "histogram"}
"""Words that state a fact, and name nothing."""


def public_surface(server):
    """`server` is running, and has answered at least one turn."""
    return {
        "routes": sorted(_routes(server.get("/openapi.json"))),
        "metrics": sorted(_metrics(server.http.get("/metrics").text)),
        "flags": sorted(_flags(main, "sessions")),
        "variables": sorted(_variables()),
        "client": sorted(_client()),
    }


def documented_surface(server):
    """The facts all of whose names the user docs show. Only these are promised."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = " ".join(page.read_text() for page in pages if page.name != "architecture.md")
    shown = _names(text) | _GRAMMAR
    return {
        kind: [fact for fact in facts if _names(fact) <= shown]
        for kind, facts in public_surface(server).items()
    }


def _names(text):
    """A flag, its variable and its key in the file are one name."""
    words = re.findall(r"[a-z][\w-]*", text.lower())
    return {word.replace("-", "_").removeprefix("sessions_") for word in words}


def _routes(document):
    schemas = document["components"]["schemas"]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield route
            for parameter in operation["parameters"]:
                yield f"{route} {parameter['in']} {parameter['name']}"
            if "requestBody" in operation:
                reference = operation["requestBody"]["content"]["application/json"]["schema"]
                for name in schemas[reference["$ref"].rpartition("/")[2]]["properties"]:
                    yield f"{route} body {name}"


def _metrics(text):
    """Each metric with its type, and each series with its label names."""
    facts = set(re.findall(r"^# TYPE (sessions_.*)", text, re.M))
    for name, labels in re.findall(r"^(sessions_\w+)\{(.*)\}", text, re.M):
        facts.add(" ".join([name, *re.findall(r'(\w+)="', labels)]))
    return facts


def _flags(command, path):
    yield path
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for position in range(len(arguments)):
        yield f"{path} argument {position}"
    for option in command.params:
        if isinstance(option, click.Option):
            yield from (f"{path} {flag}" for flag in option.opts + option.secondary_opts)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _flags(subcommand, f"{path} {name}")


def _variables():
    """Each long flag of `serve` is also a variable."""
    for option in main.commands["serve"].params:
        for flag in option.opts:
            if flag.startswith("--"):
                yield "SESSIONS_" + flag[2:].upper().replace("-", "_")


def _client():
    for name in client.__all__:
        exported = getattr(client, name)
        yield name
        for base in exported.__mro__[1:]:
            if base.__name__ in client.__all__ or base is Exception:
                yield f"{name} is a {base.__name__}"
        for field in getattr(exported, "__annotations__", {}):
            if not field.startswith("_"):
                yield f"{name}.{field}"
        for member_name, member in inspect.getmembers(exported):
            is_ours = getattr(member, "__module__", "") or ""
            if inspect.isfunction(member) and is_ours.startswith("sessions."):
                if member_name.endswith("__") or not member_name.startswith("_"):
                    yield from _parameters(f"{name}.{member_name}", member)
            elif isinstance(member, property) and not member_name.startswith("_"):
                yield f"{name}.{member_name}"


def _parameters(name, function):
    yield name
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name.startswith("_"):
            continue
        place = position if parameter.kind < parameter.VAR_POSITIONAL else parameter.kind.name
        yield f"{name} takes {parameter.name} at {place}"
        if parameter.default is not parameter.empty:
            yield f"{name} does without {parameter.name}"
