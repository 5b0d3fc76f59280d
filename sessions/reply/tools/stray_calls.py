"""Reading the tool calls that a model writes without its markup, or inside its thought."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from sessions.params.validation import whole_characters
from sessions.prompt.tools.parameters import PYTHON_ARGUMENTS, Reading
from sessions.prompt.tools.syntax import MAX_CALLS, CallSyntax, fill, parse_json
from sessions.records import Json
from sessions.tokenizer import ESCAPE_MARK

_NAME_KEYS = ("name", "tool", "function")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_CALL_KEYS = {*_NAME_KEYS, *_ARGUMENT_KEYS, "type", "id"}
_OPENING = re.compile(r"\s*(?:```\w*|<[\w|]+>)?\s*\[?\s*")
_UNFINISHED_OPENING = re.compile(r"\s*(?:`{1,3}\w*|<[\w|]*)")
_BETWEEN_CALLS = re.compile(r"[\s,]*")
_JSON_START = re.compile(r'\{\s*"name"\s*:\s*"([^"]+)"\s*,\s*"(?:arguments|parameters)"')
_PYTHON_NAME = re.compile(r"[\s,]*([\w.-]+)(?=\()")
_PYTHON_END = re.compile(r"(?:\([^()\n]*)?\s*\)(?=[\]` ]*(?:\n|\Z)|,\s*[\w.-]+\()")
_CUT_OFF = re.compile(r'\{\s*"name"\s*:\s*"([\w.-]+)[",\sa-z]*|([\w.-]+)\([^)]*')
_NAME_KEY = re.compile(r'"name"\s*:\s*"\Z')
_MARKUP_LENGTH = 80  # The most characters of markup before a call's name, and after it.
_OPENING_TAIL = 10
_START_LENGTH = 200
_MAX_MENTIONS = 64


class StrayCall(NamedTuple):
    """A call of a declared tool. Its arguments are not yet checked, and None if unreadable."""

    name: str
    arguments: Any


def may_be_call(start: str, names: Sequence[str]) -> bool:
    """Whether an answer that starts so may turn out to be a call of one of these tools."""
    if not names:
        return False
    start = start[:_START_LENGTH]
    if _UNFINISHED_OPENING.fullmatch(start):
        return True
    text = _compact(_after_opening(start))
    starts = ['{"type":"function"', '{"function":', *(f'{{"{key}":' for key in _ARGUMENT_KEYS)]
    for name in names:
        starts += [f'{{"name":"{name}"', f'{{"tool":"{name}"', f"{name}("]
    return any(text.startswith(each) or each.startswith(text) for each in starts)


def calls_in_answer(answer: str, names: Sequence[str]) -> list[StrayCall]:
    """The calls that the answer opens with, in JSON or in Python."""
    if not may_be_call(answer, names):
        return []
    text = whole_characters(_after_opening(answer))
    read = _json_call if text.startswith("{") else _python_call
    calls: list[StrayCall] = []
    call, at = read(text, 0)
    while call and call.name in names and len(calls) < MAX_CALLS:
        calls.append(call)
        call, at = read(text, at)
    if not calls and (broken := _JSON_START.match(text)) and broken[1] in names:
        return [StrayCall(broken[1], None)]
    return calls


def cut_off_call(answer: str, names: Sequence[str]) -> list[StrayCall]:
    """The call that an unfinished answer has begun, if it has come as far as the tool's name."""
    if not (begun := _CUT_OFF.fullmatch(_after_opening(answer))):
        return []
    name = begun[1] or begun[2]
    return [StrayCall(name if name in names else "", None)]


def call_in_thought(thought: str, names: Sequence[str], syntax: CallSyntax) -> list[StrayCall]:
    """The last call, with or without its markup. Earlier ones are likely to be drafts."""
    openings = tuple(_compact(each.opening)[-_OPENING_TAIL:] for each in (syntax, *syntax.variants))
    any_name = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    mentions = list(re.finditer(rf"(?:{any_name})\b", thought))[-_MAX_MENTIONS:] if names else []
    for mention in reversed(mentions):
        before = thought[: mention.start()][-_MARKUP_LENGTH:]
        name, after = mention[0], whole_characters(thought[mention.end() :])
        has_markup = _compact(before).endswith(openings)
        if has_markup and syntax.parameters:
            middle, closing = (
                fill(m, [""], 0, name) for m in (syntax.middle, syntax.after_parameters)
            )
            return [StrayCall(name, _values(syntax.parameters.read(after, middle, closing, ())))]
        if has_markup or _NAME_KEY.search(before):
            brace = after.find("{", 0, _MARKUP_LENGTH)
            return [StrayCall(name, _json_at(after, brace)[0] if brace >= 0 else None)]
    return []


def _compact(markup: str) -> str:
    return "".join(markup.replace(ESCAPE_MARK, "").split())


def _json_call(text: str, at: int) -> tuple[StrayCall | None, int]:
    value, end = _json_at(text, at)
    return _as_call(value), end


def _python_call(text: str, at: int) -> tuple[StrayCall | None, int]:
    """In "roll(20) rolls a die", the call does not end its line, and so is none."""
    if not (name := _PYTHON_NAME.match(text, at)):
        return None, at
    reading = PYTHON_ARGUMENTS.read(text[name.end() :], "(", ")", ())
    if not (end := _PYTHON_END.match(text, name.end() + (reading.end or 0))):
        return None, at
    return StrayCall(name[1], _values(reading)), end.end()


def _after_opening(text: str) -> str:
    """Without a code fence or a tag, and without the bracket of a list."""
    return _OPENING.sub("", text, count=1)


def _json_at(text: str, at: int) -> tuple[Any, int]:
    """The JSON value there, or None, and where it ends."""
    gap = _BETWEEN_CALLS.match(text, at)
    try:
        return json.JSONDecoder().raw_decode(text, gap.end() if gap else at)
    except (ValueError, RecursionError):
        return None, at


def _as_call(value: Any) -> StrayCall | None:
    """An object with further keys, such as a tool's description, is no call."""
    if not (isinstance(value, dict) and value.keys() <= _CALL_KEYS):
        return None
    name = next((value[key] for key in _NAME_KEYS if key in value), None)
    if isinstance(name, dict):
        return _as_call(name)
    arguments: Any = next((value[key] for key in _ARGUMENT_KEYS if key in value), {})
    return StrayCall(str(name), parse_json(arguments) if isinstance(arguments, str) else arguments)


def _values(reading: Reading) -> Json | None:
    if reading.end is None:
        return None
    return reading.best_values()
