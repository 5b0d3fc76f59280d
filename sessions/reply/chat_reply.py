"""The course of a chat reply: an optional thought, then the answer, then any tool calls.

The thought is a stage of its own, so it can have a token budget, and the request's stop strings and
constraint apply only to the answer. Every family's thought comes out between `<think>` tags.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from sessions.engine.base import Finished, FinishReason
from sessions.params.sampling import NO_CONSTRAINT, SamplingParams
from sessions.prompt.builder import ChatPrompt
from sessions.prompt.think_syntax import THINK
from sessions.reply.answer import Answer, own_labels
from sessions.reply.events import CompletionEvents
from sessions.reply.stages import CutShort, Stages, StageWriter
from sessions.reply.tools.calling import GAPS, ToolCallRunner
from sessions.reply.tools.stray_calls import (
    StrayCall,
    call_in_thought,
    cut_off_call,
)

_ANSWER_TOKENS = 256
"""Without a `think_budget`, the answer keeps this many tokens, or half of `max_length` if less."""
_MAX_BLANK_STOPS = 4
_THOUGHT_STAGE: dict[str, Any] = {**NO_CONSTRAINT, "stop_regex": (), "self_repeat_penalty": 0.0}
_PROSE = r'root ::= " "? [^\x00-\x20\x3C\x5B\x60\x7B] [^\x00]*'
"""Any text that starts with none of < [ ` {. It is GBNF, which the upstreams take too."""


def needs_stages(chat: ChatPrompt, params: SamplingParams) -> bool:
    """Whether one plain request to the engine is not enough for the reply."""
    is_controlled = params.think is not None or params.think_budget not in (None, -1)
    may_think = chat.start.thought == "possible" and (chat.model_thinks or is_controlled)
    has_markup = chat.syntax or chat.start.syntax.answer_closing or own_labels(chat)
    return bool(has_markup or chat.start.text or may_think)


class ChatReply:
    """Generates one completion of a chat prompt in stages."""

    def __init__(self, writer: StageWriter, chat: ChatPrompt) -> None:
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
        self._answer = Answer(writer, chat)
        self._thought_call: list[StrayCall] = []
        self._ended_in_thought = False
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
            yield from self._answer.release()
        finished = replace(self._writer.finished(reason), name=self._answer.name)
        if self._tools and self._tools.unfinished is not None and reason == "length":
            call = f"call of {self._tools.unfinished}" if self._tools.unfinished else "tool call"
            advice = "Raise max_length or call_budget, or make room in the context."
            finished = replace(finished, warning=f"The length limit cut off a {call}. {advice}")
        yield finished

    def _reply(self) -> Stages[FinishReason]:
        start, prefix = self._chat.start, self._chat.prefix
        if prefix.text and prefix.is_returned:
            yield from self._writer.show(prefix.text)
        if start.thought == "open":
            yield from self._think("" if prefix.text else start.text)
        elif self._may_think and (yield from self._opens_thought()):
            yield from self._open_and_think()
        return (yield from self._answer_or_call())

    def _opens_thought(self) -> Stages[bool]:
        """Ask the model, unless the answer's first stage can find that out at no extra cost."""
        opening = self._syntax.opening
        stop_would_hit = any(str(stop) in opening for stop in self._params.stop)
        if not (self._is_forced or self._answer_opening or self._answer.label or stop_would_hit):
            return False
        self._may_think = False
        if self._skips_thought:
            # Without an empty thought, such a model would start one instead of a call.
            return bool(self._tools and self._answer_opening)
        if self._is_forced and not (self._params.think or self._answer_opening):
            return False
        if self._answer.label and not (self._chat.model_thinks or self._params.think):
            return False
        if self._answer.label:
            start = yield from self._writer.glance([opening.lstrip()])
            return start.lstrip().startswith(opening.lstrip())
        return bool((yield from self._writer.peek([opening])))

    def _open_and_think(self) -> Stages[None]:
        self._may_think = False
        self._may_skip_blank = True
        self._writer.written += self._syntax.opening
        yield from self._think(THINK.opening)

    def _think(self, shown_opening: str) -> Stages[None]:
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
            gap = syntax.gap if self._is_forced or self._answer.label else ""
        else:
            writer.keep_sampled_tokens()
            writer.written += f"\n{syntax.closing}"
            yield from writer.show(f"\n{THINK.closing}")
            gap = syntax.gap
        writer.written += syntax.after_closing + gap
        yield from writer.show(gap)

    def _generate_thought(self) -> Stages[bool]:
        """Return whether the model closed the thought itself."""
        writer, closing = self._writer, self._syntax.closing
        budget = self._thought_budget()
        if budget <= 0:
            return False
        thought = yield from writer.generate_text(
            budget, heal=self._take_healing(), stop=[closing], **_THOUGHT_STAGE
        )
        if thought.reason == "cancelled":
            raise CutShort("cancelled")
        if thought.reason == "length" and (thought.tokens < budget or not writer.tokens_left):
            raise CutShort("length")
        if self._tools and self._chat.syntax:
            text, names = writer.tokenizer.decode(thought.ids), self._answer.tool_names
            self._thought_call = call_in_thought(text, names, self._chat.syntax)
            self._ended_in_thought = thought.reason == "eos"
        return thought.stop_text == closing

    def _thought_budget(self) -> int:
        writer, budget = self._writer, self._params.think_budget
        if self._skips_thought:
            return 0
        if budget is None:
            return writer.tokens_left - min(writer.limit // 2, _ANSWER_TOKENS)
        return writer.limit if budget == -1 else budget

    def _answer_or_call(self) -> Stages[FinishReason]:
        writer, tools = self._writer, self._tools
        if self._chat.syntax and self._chat.syntax.is_plain_text:  # A call is part of the answer.
            writer.written += self._answer_opening
            self._answer_opening = ""
        self._answer.begin()
        if self._is_done_after_thought():
            return (yield from self._call_instead(self._thought_call))
        if self._is_forced or self._answer_opening:
            # The text could not lead into a call, so the model chooses between them first.
            if tools and (yield from tools.call_if_next(self._answer_opening)):
                return "tool_calls"
            writer.written += self._answer_opening
            tools = None
        if self._answer.label:
            start = (yield from tools.call_before_label()) if tools else ""
            if writer.calls:
                return "tool_calls"
            yield from self._answer.write_label(start)
        said = yield from self._generate_answer(tools.stops if tools else ())
        is_calling = bool(tools and said.stop_text in tools.stops)
        if calls := self._stray_calls(said, is_calling=is_calling):
            return (yield from self._call_instead(calls))
        yield from self._answer.release()
        if tools and is_calling:
            yield from tools.call_after_stop(str(said.stop_text))
            return "tool_calls"
        ends = (self._syntax.answer_closing, *self._markup_stops, *self._answer.other_lines)
        return "eos" if said.stop_text in ends else said.reason

    def _generate_answer(self, call_stops: Collection[str]) -> Stages[Finished]:
        """Generate text up to its end or tool markup. It may turn out to start with a thought.

        If it starts with markup that leads to no call, it is generated again as prose.
        """
        writer, opening = self._writer, self._syntax.opening
        blank_stops = 0
        as_prose: dict[str, Any] = {}
        while True:
            stops = [*self._params.stop, *dict.fromkeys([*call_stops, *self._markup_stops])]
            stops += self._answer.other_lines
            if self._may_think:
                stops.append(opening)
            if self._syntax.answer_closing:
                stops.append(self._syntax.answer_closing)
            written = writer.written
            said = yield from writer.generate_text(
                heal=self._take_healing(), stop=stops, **as_prose
            )
            stop = said.stop_text or ""
            has_text = bool(self._answer.text.strip())
            is_stray = stop in self._markup_stops and stop not in call_stops and not has_text
            if not self._tools and self._answer.calls():
                self._answer.discard()
                writer.written = written
                is_stray = True
            if is_stray and not (as_prose or self._answer.has_prefix):
                as_prose = {"grammar": _PROSE, "ignore_eos": False}
                continue
            is_blank = not (has_text or self._chat.start.thought == "over")
            if self._may_think and stop == opening:
                if is_blank:
                    yield from self._answer.release()
                    yield from self._open_and_think()
                    self._answer.begin()
                    if self._is_done_after_thought():
                        return replace(said, stop_text=None)
                    continue
                self._may_think = False  # In the middle of an answer, the tag is only text.
            elif stop in self._answer.other_lines and (yield from self._answer.is_listing(stop)):
                self._answer.other_lines = []
            elif is_blank and self._may_skip_blank and stop.isspace():
                # The white space around a thought is not part of the answer.
                blank_stops += 1
                if blank_stops > _MAX_BLANK_STOPS:
                    return said
            else:
                return said
            writer.written += stop
            yield from writer.show(stop)

    def _stray_calls(self, said: Finished, *, is_calling: bool) -> list[StrayCall]:
        """Calls without their markup, in a thought that no answer follows, or only just begun."""
        answer, tools = self._answer, self._tools
        text = answer.text.strip()
        if not tools:
            return []
        if not text:
            return [] if is_calling or said.reason == "cancelled" else self._thought_call
        if (calls := answer.calls()) or not (said.reason == "length" and answer.may_be_call):
            return calls
        return (
            [StrayCall("", None)]
            if tools.begins_markup(text)
            else cut_off_call(text, answer.tool_names)
        )

    def _is_done_after_thought(self) -> bool:
        """Asked for an answer after a call that ends its reply, a model would invent the result."""
        return self._ended_in_thought and bool(self._thought_call)

    def _call_instead(self, calls: list[StrayCall]) -> Stages[FinishReason]:
        assert self._tools
        self._answer.discard()
        yield from self._tools.make_stray_calls(calls)
        return "tool_calls"

    def _take_healing(self) -> bool:
        """Only the first stage needs token healing."""
        heals, self._heals = self._heals, False
        return heals
