"""Detects a chat template's tool call syntax by rendering sample calls and taking them apart."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from sessions.prompt.tools import probes
from sessions.prompt.tools.parameters import ParameterSyntax
from sessions.prompt.tools.probes import IDS, KEYS, NAMES, VALUE, Render
from sessions.prompt.tools.syntax import (
    ID,
    INDEX,
    NAME,
    NEXT_ID,
    NEXT_INDEX,
    CallSyntax,
    shared_markup,
)
from sessions.records import Json, Message

_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{KEYS[0]}":\s*"{VALUE}"\s*\}}')
_NUMBER = 7531
_ANSWER = "The answer"
_EVERY_KIND_OF_VALUE = {
    "a": "Two\nlines & more",
    "b": -1.5,
    "c": True,
    "d": ["x", {"y": 2}],
    "e": {"z": [False]},
}


def detect_syntax(
    render: Render, end_texts: Sequence[str], think_tags: Sequence[str]
) -> CallSyntax | None:
    """The syntax in which the template writes calls, or None if it has none that we can follow.

    `end_texts` are the texts of the end-of-turn tokens, and `think_tags` surround a thought.
    """
    try:
        return _Detector(render, end_texts, think_tags).syntax()
    except Exception:  # Templates raise errors of any type.
        return None


class _Detector:
    """Each method raises if the template's output is not of the form that it looks for."""

    def __init__(self, render: Render, end_texts: Sequence[str], think_tags: Sequence[str]) -> None:
        self._render = render
        self._end_texts = end_texts
        tags = "|".join(map(re.escape, think_tags))
        self._empty_thought = re.compile(rf"(?:\s*(?:{tags})\s*)*")
        self._prompt = render([probes.QUERY], probes.TOOLS, True)

    def syntax(self) -> CallSyntax:
        opening, _, after_name = self._call_text(None).partition(NAMES[0])
        if arguments := _JSON_ARGUMENTS.search(after_name):
            middle, closing = after_name[: arguments.start()], after_name[arguments.end() :]
            syntax = CallSyntax(opening, middle, None, closing)
        else:
            syntax = self._with_parameters(opening)
        with suppress(Exception):  # The template may allow only one call in a message.
            syntax = self._with_between(syntax)
        self._check(syntax)
        return replace(
            syntax,
            opening=_with_placeholders(syntax.opening),
            middle=_with_placeholders(syntax.middle),
            between=syntax.between and _with_placeholders(syntax.between),
            closing=_with_placeholders(syntax.closing),
        )

    def _with_parameters(self, opening: str) -> CallSyntax:
        """Compare calls with two strings, with two numbers, and with no arguments."""

        def markup(value: object) -> list[str]:
            text = self._call_text(dict.fromkeys(KEYS, value)).partition(NAMES[0])[2]
            return re.split("|".join([*KEYS, str(value)]), text)

        to_key, before_string, string_to_key, _, string_to_end = markup(VALUE)
        _, before_other, other_to_key, _, other_to_end = markup(_NUMBER)
        middle = shared_markup(to_key, self._call_text({}).partition(NAMES[0])[2])
        after_other = shared_markup(other_to_key, other_to_end)
        parameters = ParameterSyntax(
            first_key=to_key.removeprefix(middle),
            next_key=other_to_key.removeprefix(after_other),
            before_string=before_string,
            after_string=shared_markup(string_to_key, string_to_end),
            before_other=before_other,
            after_other=after_other,
            has_cdata="<![CDATA[" in self._call_text(_EVERY_KIND_OF_VALUE),
        )
        return CallSyntax(opening, middle, None, other_to_end.removeprefix(after_other), parameters)

    def _with_between(self, syntax: CallSyntax) -> CallSyntax:
        text = self._reply_text(probes.reply(probes.call(0), probes.call(1)))
        first, second = text.split(NAMES[1], 1)
        if syntax.parameters:
            between = first.split(VALUE + syntax.parameters.after_string)[1]
        else:
            between = _JSON_ARGUMENTS.split(first)[1]
        # Some templates number the calls, before or after the name.
        opening, middle = syntax.opening, syntax.middle
        if opening.count("0") == between.count("1") == 1:
            opening, between = opening.replace("0", INDEX), between.replace("1", NEXT_INDEX)
        if "0" in middle and second.startswith(middle.replace("0", "1")):
            middle = middle.replace("0", INDEX)
        return replace(syntax, opening=opening, middle=middle, between=between)

    def _check(self, syntax: CallSyntax) -> None:
        if not (syntax.opening.strip() and (syntax.parameters or syntax.middle.strip())):
            raise ValueError("the name is not delimited")
        if KEYS[0] in syntax.opening + syntax.middle + syntax.closing:
            raise ValueError("the arguments are written twice")
        answer = self._reply_text(Message("assistant", _ANSWER))
        if any(trigger in answer for trigger in syntax.triggers(NAMES)):
            raise ValueError("a call starts like an answer")
        rounds = [probes.QUERY, *probes.exchange(probes.call(0)), *probes.exchange(probes.call(1))]
        later = self._render(rounds, probes.TOOLS, True).split(probes.RESULT)[1]
        if not any(trigger in later for trigger in syntax.triggers(NAMES[1:])):
            raise ValueError("a later call is written differently")
        if syntax.parameters:
            text = self._call_text(_EVERY_KIND_OF_VALUE).partition(NAMES[0])[2]
            reading = syntax.parameters.read(text, syntax.middle, syntax.after_parameters, ())
            values = reading.best_values()
            if reading.end is None or values != _EVERY_KIND_OF_VALUE:
                raise ValueError("some values cannot be read back")

    def _call_text(self, arguments: Json | None) -> str:
        return self._reply_text(probes.reply(probes.call(0, arguments)))

    def _reply_text(self, reply: Message) -> str:
        """The text that the model would generate for `reply`, after any thought."""
        rendered = self._render([probes.QUERY, reply], probes.TOOLS, False)
        shared = shared_markup(self._prompt, rendered)
        if not self._empty_thought.fullmatch(self._prompt[len(shared) :]):
            # The prompt ends in text that earlier turns lack. Compare with a plain answer instead.
            plain = self._render([probes.QUERY, Message("assistant", _ANSWER)], probes.TOOLS, False)
            shared = shared_markup(plain.partition(_ANSWER)[0], rendered)
        text = self._empty_thought.sub("", rendered[len(shared) :], count=1)
        return min((text.partition(end)[0] for end in self._end_texts), key=len, default=text)


def _with_placeholders(markup: str) -> str:
    return markup.replace(NAMES[0], NAME).replace(IDS[0], ID).replace(IDS[1], NEXT_ID)
