"""The course of a chat reply: an optional thought, then the answer, then any tool calls.

The thought is a step of its own, so it can have a token budget, and the request's stop strings and
constraint apply only to the answer. Every family's thought comes out between `<think>` tags.
"""

from collections.abc import Collection
from typing import Any

from sessions.conversation.events import CompletionEvents
from sessions.conversation.prompt.builder import ChatPrompt
from sessions.conversation.prompt.think_syntax import THINK
from sessions.conversation.steps import CutShort, Steps, StepWriter
from sessions.conversation.tools.calling import GAPS, ToolCallRunner
from sessions.engine.base import Finished, FinishReason
from sessions.sampling_params import NO_CONSTRAINT, SamplingParams

_ANSWER_TOKENS = 256
"""Without a `think_budget`, the answer keeps this many tokens, or half of `max_length` if less."""
_MAX_BLANK_STOPS = 4
_PROSE = r'root ::= " "? [^\x00-\x20\x3C\x5B\x60\x7B] [^\x00]*'
"""Any text that starts with none of < [ ` {. It is GBNF, which the upstreams take too."""


def needs_steps(chat: ChatPrompt, params: SamplingParams) -> bool:
    """Whether one plain request to the engine is not enough for the reply."""
    is_controlled = params.think is not None or params.think_budget not in (None, -1)
    may_think = chat.start.thought == "possible" and (chat.model_thinks or is_controlled)
    return bool(chat.syntax or chat.start.text or may_think or chat.start.syntax.answer_closing)


class ChatReply:
    """Generates one completion of a chat prompt in steps."""

    def __init__(self, writer: StepWriter, chat: ChatPrompt) -> None:
        self._writer = writer
        self._chat = chat
        self._syntax = chat.start.syntax
        self._params = params = writer.params
        self._tools = None
        if chat.syntax and not chat.tool_options.forbids_calls:
            self._tools = ToolCallRunner(writer, chat.syntax, chat.tool_options)
        self._markup_stops: list[str] = []
        if chat.syntax and not params.constraint:
            markup = chat.syntax.markup(chat.tool_options.names())
            markup = [text for text in markup if text not in params.stop]
            self._markup_stops = [gap + text for gap in GAPS for text in markup]
        self._is_forced = chat.tool_options.must_call or bool(params.constraint)
        self._answer_opening = "" if chat.start.thought == "over" else self._syntax.answer_opening
        # An inline thought would break a constraint on the text.
        self._skips_thought = (
            params.think is False
            or params.think_budget == 0
            or (params.reasoning == "inline" and bool(params.constraint))
        )
        self._may_think = chat.start.thought == "possible"
        self._may_skip_blank = chat.model_thinks or chat.start.thought == "open"
        # Most tokens start with a space, so a prefix that ends in one needs token healing.
        self._heals = params.token_healing or chat.prefix.text.endswith(" ")

    def run(self) -> CompletionEvents:
        try:
            reason = yield from self._reply()
        except CutShort as cut:
            reason = cut.reason
        yield self._writer.finished(reason)

    def _reply(self) -> Steps[FinishReason]:
        start, prefix = self._chat.start, self._chat.prefix
        if prefix.text and prefix.is_returned:
            yield from self._writer.show(prefix.text)
        if start.thought == "open":
            yield from self._think("" if prefix.text else start.text)
        elif self._may_think and (yield from self._opens_thought()):
            yield from self._open_and_think()
        return (yield from self._answer())

    def _opens_thought(self) -> Steps[bool]:
        """Ask the model, unless the answer's first step can find that out at no extra cost."""
        opening = self._syntax.opening
        stop_would_hit = any(str(stop) in opening for stop in self._params.stop)
        if not (self._is_forced or self._answer_opening or stop_would_hit):
            return False
        self._may_think = False
        if self._skips_thought:
            # Without an empty thought, such a model would start one instead of a call.
            return bool(self._tools and self._answer_opening)
        if self._is_forced and not (self._params.think or self._answer_opening):
            return False
        return bool((yield from self._writer.peek([opening])))

    def _open_and_think(self) -> Steps[None]:
        self._may_think = False
        self._may_skip_blank = True
        self._writer.written += self._syntax.opening
        yield from self._think(THINK.opening)

    def _think(self, shown_opening: str) -> Steps[None]:
        """Generate the open thought up to its end or its budget, and close it."""
        writer, syntax = self._writer, self._syntax
        if self._skips_thought and not self._chat.prefix.text:
            writer.written += f"{syntax.closing}{syntax.after_closing}{syntax.gap}"
            return
        yield from writer.show(shown_opening)
        if (yield from self._generate_thought()):
            writer.written += syntax.closing
            writer.keep_sampled_tokens()
            yield from writer.show(THINK.closing)
            gap = syntax.gap if self._is_forced else ""
        else:
            writer.keep_sampled_tokens()
            writer.written += f"\n{syntax.closing}"
            yield from writer.show(f"\n{THINK.closing}")
            gap = syntax.gap
        writer.written += syntax.after_closing + gap
        yield from writer.show(gap)

    def _generate_thought(self) -> Steps[bool]:
        """Return whether the model closed the thought itself."""
        writer, closing = self._writer, self._syntax.closing
        budget = self._thought_budget()
        if budget <= 0:
            return False
        thought = yield from writer.generate_text(
            budget, heal=self._take_healing(), stop=[closing], stop_regex=(), **NO_CONSTRAINT
        )
        if thought.reason == "cancelled":
            raise CutShort("cancelled")
        if thought.reason == "length" and (thought.tokens < budget or not writer.tokens_left):
            raise CutShort("length")
        return thought.stop_text == closing

    def _thought_budget(self) -> int:
        writer, budget = self._writer, self._params.think_budget
        if self._skips_thought:
            return 0
        if budget is None:
            return writer.tokens_left - min(writer.limit // 2, _ANSWER_TOKENS)
        return writer.limit if budget == -1 else budget

    def _answer(self) -> Steps[FinishReason]:
        writer, tools = self._writer, self._tools
        if self._chat.syntax and self._chat.syntax.is_plain_text:  # A call is part of the answer.
            writer.written += self._answer_opening
            self._answer_opening = ""
        if self._is_forced or self._answer_opening:
            # The text could not lead into a call, so the model chooses between them first.
            if tools and (yield from tools.call_if_next(self._answer_opening)):
                return "tool_calls"
            writer.written += self._answer_opening
            tools = None
        said = yield from self._generate_answer(tools.stops if tools else ())
        if tools and said.stop_text in tools.stops:
            yield from tools.call_after_stop(said.stop_text)
            return "tool_calls"
        is_over = said.stop_text in (self._syntax.answer_closing, *self._markup_stops)
        return "eos" if is_over else said.reason

    def _generate_answer(self, call_stops: Collection[str]) -> Steps[Finished]:
        """Generate text up to its end or tool markup. It may turn out to start with a thought.

        If it starts with markup that leads to no call, it is generated again as prose.
        """
        writer, opening = self._writer, self._syntax.opening
        text_before = len(writer.text)
        blank_stops = 0
        as_prose: dict[str, Any] = {}
        while True:
            stops = [*self._params.stop, *dict.fromkeys([*call_stops, *self._markup_stops])]
            if self._may_think:
                stops.append(opening)
            if self._syntax.answer_closing:
                stops.append(self._syntax.answer_closing)
            said = yield from writer.generate_text(
                heal=self._take_healing(), stop=stops, **as_prose
            )
            stop = said.stop_text or ""
            has_text = bool(writer.text[text_before:].strip())
            is_stray = stop in self._markup_stops and stop not in call_stops
            if is_stray and not (has_text or as_prose or self._prefix_answers()):
                as_prose = {"grammar": _PROSE, "ignore_eos": False}
                continue
            is_blank = not (has_text or self._chat.start.thought == "over")
            if self._may_think and stop == opening:
                if is_blank:
                    yield from self._open_and_think()
                    text_before = len(writer.text)
                    continue
                self._may_think = False  # In the middle of an answer, the tag is only text.
            elif is_blank and self._may_skip_blank and stop.isspace():
                # The white space around a thought is not part of the answer.
                blank_stops += 1
                if blank_stops > _MAX_BLANK_STOPS:
                    return said
            else:
                return said
            writer.written += stop
            yield from writer.show(stop)

    def _prefix_answers(self) -> bool:
        """Whether the given start of the reply reaches into the answer."""
        return self._chat.start.thought == "over" and bool(self._chat.prefix.text)

    def _take_healing(self) -> bool:
        """Only the first step needs token healing."""
        heals, self._heals = self._heals, False
        return heals
