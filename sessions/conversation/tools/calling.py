"""Generating a reply's tool calls.

The model generates only the tool's name and arguments, under constraints. The server inserts the
markup around them, so a call is always valid.
"""

from sessions.conversation.steps import CutShort, Steps, StepWriter
from sessions.conversation.tools.syntax import CallSyntax, ToolOptions, new_call, trigger_strings

_MAX_CALLS = 16


class ToolCallRunner:
    """Notices that the model starts a tool call, and generates that call and any further ones."""

    def __init__(self, writer: StepWriter, syntax: CallSyntax, options: ToolOptions) -> None:
        self._writer = writer
        self._syntax = syntax
        self._options = options
        self._schemas = options.schemas()
        self._triggers = trigger_strings(syntax.opening, self._schemas)
        self.stops = {
            gap + trigger: (gap, trigger)
            for gap in ("", "\n", "\n\n")
            for trigger in self._triggers
        }
        """The stop strings at which free text turns into a call."""

    def call_if_next(self) -> Steps[bool]:
        """Generate calls if they are required, or if the model would start one right here."""
        if self._options.must_call:
            yield from self._call_tools("")
        elif trigger := (yield from self._writer.peek(self._triggers)):
            yield from self._call_tools(self._triggers[trigger])
        return bool(self._writer.calls)

    def call_after_stop(self, stop: str) -> Steps[None]:
        """Generate calls, after free text has ended with one of `stops`."""
        gap, trigger = self.stops[stop]
        self._writer.written += gap.removesuffix(_leading_space(self._syntax.opening))
        yield from self._call_tools(self._triggers[trigger])

    def _call_tools(self, name_start: str) -> Steps[None]:
        """The model has already generated `name_start`, the start of the first tool's name."""
        writer, syntax = self._writer, self._syntax
        after_call, next_call = syntax.after_call
        writer.written += syntax.opening + name_start
        while True:
            name = yield from self._generate_name(name_start)
            writer.written += syntax.middle
            arguments = yield from writer.generate_constrained(json_schema=self._schemas[name])
            writer.written += writer.tokenizer.escape(arguments) + after_call
            yield from writer.add_call(new_call(name, arguments))
            if not (yield from self._wants_another_call(next_call)):
                return
            writer.written += next_call
            name_start = ""

    def _wants_another_call(self, next_call: str) -> Steps[bool]:
        options = self._options
        may_call = options.several and not options.only and len(self._writer.calls) < _MAX_CALLS
        if not (may_call and next_call.strip()):
            return False
        try:
            return bool((yield from self._writer.peek(trigger_strings(next_call))))
        except CutShort:  # The calls so far are whole.
            return False

    def _generate_name(self, name: str) -> Steps[str]:
        """Extend `name` in steps, as one name may be a prefix of another."""
        writer, names, middle = self._writer, self._schemas, self._syntax.middle
        end = middle if middle[0] in "<[" else middle.strip()[0]
        while rests := [n.removeprefix(name) for n in names if n.startswith(name) and n != name]:
            if name in names and (yield from writer.peek(trigger_strings(end))):
                break
            shortest = [r for r in rests if not any(r != o and r.startswith(o) for o in rests)]
            if len(shortest) > 1:
                piece = yield from writer.generate_constrained(choices=shortest)
            else:
                piece = shortest[0]
            name += piece
            writer.written += piece
        return name


def _leading_space(text: str) -> str:
    return text.removesuffix(text.lstrip())
