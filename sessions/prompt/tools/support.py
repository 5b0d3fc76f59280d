"""What a chat template can do with tools, as found by rendering samples."""

from collections.abc import Sequence
from dataclasses import dataclass

from sessions.prompt.tools import probes
from sessions.prompt.tools.detect_syntax import detect_syntax
from sessions.prompt.tools.families import known_syntax, with_variants
from sessions.prompt.tools.history import well_formed
from sessions.prompt.tools.syntax import CallSyntax
from sessions.records import Message

_FOREIGN_ID = "call_0123456789abcdefghijklmn"
_TEXT = "The text"


@dataclass(frozen=True, kw_only=True)
class ToolSupport:
    """A model's own tool call syntax, and what we must do in its template's place."""

    syntax: CallSyntax
    renders_tools: bool
    renders_calls: bool
    """If not, we write the calls into the message's text."""
    takes_any_id: bool = True
    takes_parallel_calls: bool = True
    misplaces_text: bool = False
    """The template puts the text of a message with calls after the calls' results."""

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        """The history in a shape that the template renders correctly."""
        messages = well_formed(
            messages, short_ids=not self.takes_any_id, parallel=self.takes_parallel_calls
        )
        opening, closing = self.syntax.around_result
        if opening:
            messages = [
                m._replace(content=opening + m.content + closing) if m.role == "tool" else m
                for m in messages
            ]
        return [*map(_text_as_thought, messages)] if self.misplaces_text else messages


def find_tool_support(
    source: str, render: probes.Render, end_texts: Sequence[str], think_tags: Sequence[str]
) -> ToolSupport | None:
    """None if the model has no syntax of its own that we know. See `detect_syntax`."""

    def rendered(*messages: Message, with_tools: bool = True) -> str:
        try:
            return render([probes.QUERY, *messages], probes.TOOLS if with_tools else (), True)
        except Exception:
            return ""

    renders_tools = probes.KEYS[0] in rendered()
    if syntax := detect_syntax(render, end_texts, think_tags):
        with_text = rendered(*probes.exchange(probes.call(0), text=_TEXT))
        return ToolSupport(
            syntax=with_variants(syntax, source),
            renders_tools=renders_tools,
            renders_calls=True,
            takes_any_id=bool(rendered(*probes.exchange(probes.call(0, id=_FOREIGN_ID)))),
            takes_parallel_calls=syntax.between is not None,
            misplaces_text=_TEXT in with_text.partition(probes.RESULT)[2],
        )
    result = Message("tool", probes.RESULT, tool_call_id=probes.IDS[0])
    renders_results = probes.RESULT in rendered(probes.reply(text=_TEXT), result, with_tools=False)
    if renders_results and (syntax := known_syntax(source)):
        return ToolSupport(syntax=syntax, renders_tools=renders_tools, renders_calls=False)
    return None


def _text_as_thought(message: Message) -> Message:
    """A thought is the only text that such a template shows before a call."""
    if not (message.tool_calls and message.content.strip()):
        return message
    thought = "\n\n".join(filter(None, [message.reasoning, message.content]))
    return message._replace(content="", reasoning=thought)
