"""Generating a reply's tool calls.

The model generates only the tool's name and arguments, which are held to the declared tools and
their schemas. The server inserts the markup around them, so a call is always valid.
"""

import json
from collections.abc import Sequence

from sessions.prompt.tools.parameters import rest_of
from sessions.prompt.tools.syntax import (
    MAX_CALLS,
    CallSyntax,
    ToolOptions,
    fill,
    new_call,
    new_call_id,
    trigger_strings,
)
from sessions.reply.stages import CutShort, Stages, StageWriter
from sessions.reply.tools.arguments import ParameterGenerator
from sessions.reply.tools.json_arguments import generate_json, valid_json
from sessions.reply.tools.stray_calls import StrayCall

GAPS = ("", "\n", "\n\n")
"""The white space before markup, which is not part of the reply's text either."""


class ToolCallRunner:
    """Notices that the model starts a tool call, and generates that call and any further ones."""

    def __init__(self, writer: StageWriter, syntax: CallSyntax, options: ToolOptions) -> None:
        self._writer = writer
        self._syntax = syntax
        self._options = options
        self._schemas = options.schemas()
        # Some syntaxes have a call's id in the markup before the call.
        self._ids = [new_call_id() for _ in range(MAX_CALLS)]
        # A call of a tool that is not allowed must not come out as text. Its name is chosen again.
        self._triggers = {
            trigger: (variant, name_start if name_start in self._schemas else "")
            for variant in (syntax, *syntax.variants)
            for trigger, name_start in variant.triggers(options.names()).items()
        }
        self.stops = {gap + trigger: (gap, trigger) for gap in GAPS for trigger in self._triggers}
        """The stop strings at which free text turns into a call."""
        self.unfinished: str | None = None
        """While a call is being generated: as much of its tool's name as is known."""

    def call_if_next(self, answer_opening: str = "") -> Stages[bool]:
        """Generate calls if they are required, or if the model would start one right here.

        `answer_opening` is the markup with which the model would start an answer instead.
        """
        if self._options.must_call:
            yield from self._call_tools(self._syntax, "")
            return True
        trigger = yield from self._writer.peek([*self._triggers, *filter(None, [answer_opening])])
        if trigger in self._triggers:
            yield from self._call_tools(*self._triggers[trigger])
        return bool(self._writer.calls)

    def call_before_label(self) -> Stages[str]:
        """Generate calls if the model would start one. Otherwise, return how it would start."""
        start = yield from self._writer.glance(self._triggers)
        if trigger := next(filter(start.lstrip().startswith, self._triggers), None):
            yield from self._call_tools(*self._triggers[trigger])
        return start

    def begins_markup(self, text: str) -> bool:
        """Whether the text is the first three or more characters of a call's opening markup."""
        return len(text) > 2 and any(trigger.startswith(text) for trigger in self._triggers)

    def call_after_stop(self, stop: str) -> Stages[None]:
        """Generate calls, after free text has ended with one of `stops`."""
        gap, trigger = self.stops[stop]
        syntax, name_start = self._triggers[trigger]
        self._writer.written += gap
        yield from self._call_tools(syntax, name_start, has_gap=True)

    def make_stray_calls(self, calls: Sequence[StrayCall]) -> Stages[None]:
        """Take the calls as the model wrote them. If one is invalid, it writes them again."""
        calls = calls[: MAX_CALLS if self._may_call_several else 1]
        schemas = self._schemas
        texts = [
            valid_json(each, schemas[name]) if name in schemas else None for name, each in calls
        ]
        if None in texts:
            name = calls[0].name
            yield from self._call_tools(self._syntax, name if name in schemas else "")
            return
        for call, text in zip(calls, texts, strict=True):
            yield from self._writer.add_call(new_call(call.name, str(text)))

    @property
    def _may_call_several(self) -> bool:
        return self._options.several and not self._options.only

    def _call_tools(
        self, syntax: CallSyntax, name_start: str, *, has_gap: bool = False
    ) -> Stages[None]:
        """The model has already generated `name_start`, the start of the first tool's name.

        With `has_gap`, it has also chosen the white space before the call.
        """
        writer = self._writer
        writer.limit += writer.params.call_budget
        opening = fill(syntax.opening, self._ids, 0)
        if has_gap or writer.written.endswith("\n"):
            opening = opening.lstrip()
        writer.written += opening + name_start
        for index, id in enumerate(self._ids):
            self.unfinished = name_start
            name = self.unfinished = yield from self._generate_name(syntax, name_start)
            arguments, said = yield from self._generate_arguments(syntax, name, index)
            self.unfinished = None
            yield from writer.add_call(new_call(name, arguments, id))
            after_call, next_call = (fill(m, self._ids, index, name) for m in syntax.after_call)
            if not (yield from self._opens_another_call(after_call, next_call, said)):
                return
            name_start = ""

    def _generate_arguments(
        self, syntax: CallSyntax, name: str, index: int
    ) -> Stages[tuple[str, str]]:
        """Returns the arguments as JSON, and any markup after them that is written already."""
        writer, schema = self._writer, self._schemas[name]
        middle = fill(syntax.middle, self._ids, index, name)
        if syntax.parameters:
            closing = fill(syntax.after_parameters, self._ids, index, name)
            generator = ParameterGenerator(writer, syntax.parameters, middle, closing, schema)
            values, said = yield from generator.run()
            return json.dumps(values, ensure_ascii=False), said
        writer.written += middle
        arguments = yield from generate_json(writer, schema)
        writer.written += writer.tokenizer.escape(arguments)
        return arguments, ""

    def _opens_another_call(self, after_call: str, next_call: str, said: str) -> Stages[bool]:
        """Close the call, and open the next if the model wants one. It has written `said`."""
        writer = self._writer
        may_call = self._may_call_several and len(writer.calls) < MAX_CALLS
        rest = rest_of(after_call + next_call, said)
        if not (may_call and next_call.strip()) or rest is None:
            return False
        writer.written += rest[: -len(next_call)]
        rest = rest[-len(next_call) :]
        try:
            if rest.strip() and not (yield from writer.peek(trigger_strings(rest))):
                return False
        except CutShort:  # The calls so far are whole.
            return False
        writer.written += rest
        return True

    def _generate_name(self, syntax: CallSyntax, name: str) -> Stages[str]:
        """Extend `name` in stages, as one name may be a prefix of another."""
        writer, names = self._writer, self._schemas
        while rests := [n.removeprefix(name) for n in names if n.startswith(name) and n != name]:
            if name in names and (yield from writer.peek(_name_endings(syntax))):
                break
            shortest = [r for r in rests if not any(r != o and r.startswith(o) for o in rests)]
            if len(shortest) > 1:
                piece = yield from writer.generate_constrained(choices=shortest)
            else:
                piece = shortest[0]
            name += piece
            writer.written += piece
        return name


def _name_endings(syntax: CallSyntax) -> list[str]:
    """The first tag or character of each markup that can follow a tool's name."""
    following = [syntax.middle]
    if syntax.parameters:
        following = [syntax.middle + syntax.parameters.first_key, syntax.middle + syntax.closing]
    endings: list[str] = []
    for markup in map(str.strip, following):
        endings += trigger_strings(markup) if markup[0] in "<[" else markup[0]
    return endings
