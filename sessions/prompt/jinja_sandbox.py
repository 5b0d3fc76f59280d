"""Jinja's sandbox, with the helpers that transformers gives to chat templates."""

import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sessions.prompt.tools.syntax import escaped
from sessions.tokenizer import ESCAPE_MARK

_SPELLED_MARK = ascii(ESCAPE_MARK).strip("'")
_BACKSLASH_OR_MARK = re.compile(rf"\\\\|{re.escape(_SPELLED_MARK)}")


def compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    tree = environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        _break_once_done(loop)
    return environment.from_string(tree)


def _break_once_done(loop: nodes.For) -> None:
    """Leave a loop whose whole body is skipped once a flag is set, as nothing can unset it then.

    Gemma 4's template searches like that for each message, which would take quadratic time.
    """
    match loop:
        case nodes.For(
            target=nodes.Name(name=counter),
            iter=nodes.Call(node=nodes.Name(name="range")),
            body=[nodes.If() as step],
            else_=[],
        ):
            match step.test:
                case nodes.Getattr(node=nodes.Name(name=name)) if name not in (counter, "loop"):
                    step.body = step.body or [nodes.Break()]
                case nodes.Not(node=nodes.Getattr(node=nodes.Name(name=name))):
                    if name not in (counter, "loop") and not step.elif_:
                        step.else_ = step.else_ or [nodes.Break()]


def template_value(value: Any, escape: Callable[[str], str]) -> Any:
    """A copy of a JSON value that stays plain text, even if a template prints it with `repr`."""
    return escaped(value, lambda text: _EscapedText(escape(text)))


class _EscapedText(str):
    """A string whose `repr` keeps escape marks as they are."""

    def __repr__(self) -> str:
        return _with_marks_restored(super().__repr__())


def _with_marks_restored(quoted: str) -> str:
    return _BACKSLASH_OR_MARK.sub(lambda m: ESCAPE_MARK if m[0] == _SPELLED_MARK else m[0], quoted)


class _GenerationTag(Extension):
    """Accepts and ignores `{% generation %}`, which only marks text for training."""

    tags = {"generation"}  # noqa: RUF012 - as Jinja declares it

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, which escapes HTML characters."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
    return _with_marks_restored(text) if ensure_ascii else text


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
