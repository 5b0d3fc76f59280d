"""The model's own Jinja chat template, in a sandbox that offers what transformers' does."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sessions.conversation.prompt.affix_template import shown
from sessions.conversation.records import Json, Message
from sessions.conversation.tools.detect_syntax import find_syntax
from sessions.conversation.tools.syntax import CallSyntax, escaped, has_tools, in_plain_words
from sessions.errors import InvalidRequest
from sessions.tokenizer import Tokenizer
from sessions.validation import whole_characters

Turn = dict[str, Any]

_ANY_DATE = "2000-01-01"


class JinjaTemplate:
    stops: tuple[str, ...] = ()

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        """Raises ValueError if the template cannot render even a plain exchange."""
        self._tokenizer = tokenizer
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise
        user, reply = _turn("user", "a"), _turn("assistant", "b")
        try:
            self._template = environment.from_string(source)
            self._run_repairing([user, reply, user], _ANY_DATE)
        except Exception as error:
            raise ValueError(str(error)) from None
        # Some templates refuse a system message, and some drop it, or all but the last, silently.
        first, second = _turn("system", "The first probe"), _turn("system", "The second probe")
        self._takes_system = self._shows_all([first, user])
        self._takes_several_system = self._shows_all([first, second, user])
        opening = [first] if self._takes_system else []
        self._takes_later_system = self._shows_all([*opening, user, reply, second, user])

    @property
    def syntax(self) -> CallSyntax:
        return self._own_syntax or CallSyntax().escaped(self._tokenizer.escape)

    def render(self, messages: Sequence[Message], date: str, tools: Sequence[Json] = ()) -> str:
        if (tools or has_tools(messages)) and self._own_syntax:
            # It may refuse a tool without a description, several calls at once, or some ids.
            for declared in (tools, [*map(_completed, tools)]):
                with suppress(Exception):
                    return self._run_with_tools(self._turns(messages), date, declared)
            with suppress(Exception):
                plain = in_plain_words(messages, (), self.syntax)
                return self._run_repairing(self._turns(plain), date, declared)
        try:
            plain = in_plain_words(messages, tools, self.syntax)
            return self._run_repairing(self._turns(plain), date)
        except Exception as error:
            raise InvalidRequest(
                f"The model's chat template refuses this conversation: {error}. "
                "Give the conversation a named template instead."
            ) from None

    @cached_property
    def _own_syntax(self) -> CallSyntax | None:
        def render(messages: Sequence[Message], tools: Sequence[Json], prompting: bool) -> str:
            return self._run(self._turns(messages), _ANY_DATE, tools, prompting)

        return find_syntax(render, [*map(self._tokenizer.text_of, self._tokenizer.end_tokens)])

    def _turns(self, messages: Sequence[Message]) -> list[Turn]:
        escape = self._tokenizer.escape
        turns: list[Turn] = []
        names: dict[str, str] = {}
        for message in messages:
            turn = _turn(message.role, escape(shown(message)))
            if message.tool_calls:
                names |= {call["id"]: call["function"]["name"] for call in message.tool_calls}
                turn["tool_calls"] = escaped([*map(_parsed, message.tool_calls)], escape)
            elif message.role == "tool":
                call = message.tool_call_id or ""
                turn |= escaped({"tool_call_id": call, "name": names.get(call, "")}, escape)
            if message.content or message.role != "system":
                turns.append(turn)
        return self._place_system(turns)

    def _run_with_tools(self, turns: list[Turn], date: str, tools: Sequence[Json]) -> str:
        """Mistral's put system text only into a last turn of the user, so a result loses it."""
        text, first = self._run(turns, date, tools), turns[0]
        is_lost = first["role"] == "system" and first["content"].strip() not in text
        if is_lost and turns[-1]["role"] == "tool":
            return self._run(_system_as_user(turns), date, tools)
        return text

    def _run_repairing(self, turns: list[Turn], date: str, tools: Sequence[Json] = ()) -> str:
        try:
            return self._run(turns, date, tools)
        except Exception:
            return self._run(_regular(turns), date, tools)

    def _place_system(self, turns: list[Turn]) -> list[Turn]:
        """Put system text where this template shows it, which may be a user's turn."""
        system = list(takewhile(lambda turn: turn["role"] == "system", turns))
        rest = turns[len(system) :]
        if not self._takes_later_system:
            rest = [_turn("user", t["content"]) if t["role"] == "system" else t for t in rest]
        if not self._takes_system:
            return _system_as_user(system + rest)
        return (system if self._takes_several_system else _merged(system)) + rest

    def _shows_all(self, turns: list[Turn]) -> bool:
        try:
            text = self._run(turns, _ANY_DATE)
        except Exception:
            return False
        return all(turn["content"] in text for turn in turns)

    def _run(
        self, turns: list[Turn], date: str, tools: Sequence[Json] = (), prompting: bool = True
    ) -> str:
        return self._template.render(
            messages=turns,
            tools=escaped(tools, self._tokenizer.escape) or None,
            documents=None,
            add_generation_prompt=prompting,
            bos_token=self._tokenizer.text_of(self._tokenizer.bos),
            eos_token=self._tokenizer.text_of(self._tokenizer.eos),
            strftime_now=datetime.fromisoformat(date).strftime,
        )


def _turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def _parsed(call: Json) -> Json:
    """Templates take the arguments as an object."""
    function = dict(call["function"])
    with suppress(ValueError, RecursionError):
        text = function["arguments"]
        function["arguments"] = whole_characters(json.loads(text), text)
    return {**call, "function": function}


def _completed(tool: Json) -> Json:
    blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return {**tool, "function": blank | tool["function"]}


def _system_as_user(turns: list[Turn]) -> list[Turn]:
    system = takewhile(lambda turn: turn["role"] == "system", turns)
    as_user = [_turn("user", turn["content"]) for turn in system]
    rest = turns[len(as_user) :]
    return _merged(as_user + rest[:1]) + rest[1:]


def _merged(turns: list[Turn]) -> list[Turn]:
    runs = (list(run) for _, run in groupby(turns, key=lambda turn: turn["role"]))
    return [run[-1] | {"content": "\n\n".join(turn["content"] for turn in run)} for run in runs]


def _regular(turns: list[Turn]) -> list[Turn]:
    """What the strictest templates ask for.

    At most one system message, then user and assistant in turn, the user first, and each reply
    with some text and a field for its reasoning.
    """
    turns = [turn for turn in turns if turn["role"] != "assistant" or turn["content"].strip()]
    system = list(takewhile(lambda turn: turn["role"] == "system", turns))
    rest = [
        _turn("user", t["content"]) if t["role"] == "system" else t for t in turns[len(system) :]
    ]
    if rest and rest[0]["role"] == "assistant":
        rest.insert(0, _turn("user", ""))
    reasoning = {"reasoning_content": ""}
    return [t | reasoning if t["role"] == "assistant" else t for t in _merged(system + rest)]


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and means nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012 - as Jinja declares it

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
