"""OpenAI's messages and ShareGPT's, with the tool syntaxes of LLaMA-Factory and Hermes.

`record.py` reads plain messages under either format's names, so those pass through unchanged.
"""

import ast
import json
import warnings
from typing import Any

from sessions.errors import InvalidBody
from sessions.params.validation import as_list, fold_case
from sessions.prompt.tools.syntax import parse_json
from sessions.records import Json
from sessions.transfer.json_records import MESSAGES_KEYS, ROLE_KEYS, in_lower_case
from sessions.transfer.left_out import LeftOut
from sessions.transfer.markup import split_blocks, split_thought
from sessions.transfer.record import role_of
from sessions.transfer.transcript import Converted, Transcript, tool_name

_TEXT_KEYS = ("content", "value", "text")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_UNREAD_FIELDS = {
    "images": LeftOut.IMAGES,
    "image": LeftOut.IMAGES,
    "videos": LeftOut.ATTACHMENTS,
    "audios": LeftOut.ATTACHMENTS,
    "chosen": LeftOut.ALTERNATIVES,
    "rejected": LeftOut.ALTERNATIVES,
}


def matches(fields: Json) -> bool:
    return any(key in fields for key in MESSAGES_KEYS)


def read(record: dict[str, Any]) -> Converted:
    transcript = Transcript()
    fields = in_lower_case(record)
    for key, what in _UNREAD_FIELDS.items():
        transcript.leave_out(what, len(as_list(fields.get(key) or [])))
    changed: dict[str, Any] = {}
    if fields.get("id") == "":
        changed["id"] = None
    # Data sets with tags in their messages write `tools` as text. Elsewhere a tag is just text.
    has_tags = isinstance(fields.get("tools"), str)
    if has_tags:
        changed["tools"] = _tools(fields["tools"], transcript)
    key = next(key for key in MESSAGES_KEYS if key in fields)
    if isinstance(fields[key], list):
        for index, message in enumerate(fields[key]):
            _add(message, transcript, has_tags, f"{key}[{index}]")
        changed[key] = transcript.messages()
    unchanged = {key: value for key, value in record.items() if key.lower() not in changed}
    return Converted(unchanged | changed, transcript.left_out)


def _first(fields: Json, keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _tools(text: str, transcript: Transcript) -> list[Any]:
    tools = _literal(text.strip()) or []
    if not isinstance(tools, list | dict):
        raise InvalidBody.about("tools", "should be a list of tools, or the JSON text of one.")
    names = set()
    kept = []
    for tool in as_list(tools):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            function["name"] = tool_name(function["name"])
            if function["name"] in names:
                transcript.leave_out(LeftOut.REPEATED_TOOLS)
                continue
            names.add(function["name"])
        kept.append(tool)
    return kept


def _add(message: object, transcript: Transcript, has_tags: bool, field: str) -> None:
    fields = in_lower_case(message)
    role = role_of(_first(fields, ROLE_KEYS))
    content = _first(fields, _TEXT_KEYS)
    is_result = role == "observation" or (role == "tool" and (has_tags or transcript.open_calls))
    is_reply = role == "assistant" and not fields.get("tool_calls")
    is_tagged = has_tags and is_reply and isinstance(content, str) and "<" in content
    has_other_parts = isinstance(content, list) and not all(map(_is_plain_part, content))
    if not (role == "function_call" or is_result or is_tagged or has_other_parts):
        transcript.keep(message)
        return
    read_keys = (*ROLE_KEYS, *_TEXT_KEYS)
    others = {key: each for key, each in fields.items() if key not in read_keys}
    transcript.start_with({key: each for key, each in others.items() if key != "tool_calls"})
    calls: list[Json] = []
    # These two roles can also have a list of calls or results in place of text.
    if isinstance(content, list) and role not in ("function_call", "observation"):
        content, calls = _read_parts(content, transcript, field)
    if is_reply:
        _add_reply(content, calls, transcript, has_tags)
        return
    transcript.leave_out(LeftOut.UNKNOWN_CONTENT, len(calls))
    if is_result:
        _add_results(content, transcript, others.get("tool_call_id"))
    elif role == "function_call":
        _add_function_call(content, transcript, field)
    else:
        transcript.keep(others | {"role": role, "content": content})


def _is_plain_part(part: object) -> bool:
    if not isinstance(part, dict):
        return True
    return fold_case(part.get("type") or "text") in _TEXT_PART_TYPES and "text" in part


def _read_parts(parts: list[Any], transcript: Transcript, field: str) -> tuple[str, list[Json]]:
    """The text and the calls among the parts. Thoughts go to `transcript`."""
    texts = []
    calls = []
    for part in parts:
        fields = in_lower_case(part) if isinstance(part, dict) else {"text": part}
        kind = str(fold_case(fields.get("type") or "text"))
        value = _first(fields, ("text", "value"))
        if kind == "tool_call":
            calls += _required_calls(value, field)
        elif kind not in (*_TEXT_PART_TYPES, "reasoning"):
            what = LeftOut.for_type(kind)
            if what is LeftOut.UNKNOWN_CONTENT and value:  # A misspelt type would lose its text.
                raise InvalidBody.about(field, f"has text in a part of the unknown type {kind!r}.")
            transcript.leave_out(what)
        elif not isinstance(value, str):
            raise InvalidBody.about(field, f"should have text or value in each {kind} part.")
        elif kind == "reasoning":
            transcript.think(value)
        else:
            texts.append(value)
    return "".join(texts), calls


def _add_reply(text: str, calls: list[Json], transcript: Transcript, has_tags: bool) -> None:
    if has_tags:
        thought, text = split_thought(text)
        transcript.think(thought)
        text, tagged_calls = _split_calls(text)
        calls = tagged_calls + calls
    transcript.say("assistant", text)
    for call in calls:
        transcript.call(call["name"], _first(call, ("arguments", "parameters")))


def _add_function_call(content: object, transcript: Transcript, field: str) -> None:
    """One call or a list of calls, perhaps after a thought or in tags."""
    if isinstance(content, str):
        thought, content = split_thought(content)
        transcript.think(thought)
        if not _calls(content) and _split_calls(content)[1]:
            _add_reply(content, [], transcript, has_tags=True)
            return
    _add_reply("", _required_calls(content, field), transcript, has_tags=False)


def _split_calls(text: str) -> tuple[str, list[Json]]:
    """The text without its `<tool_call>` blocks, and their calls. An unreadable block stays."""
    texts = []
    calls = []
    for before, inside in split_blocks(text, "<tool_call>", "</tool_call>"):
        texts.append(before)
        if found := _calls(inside):
            calls += found
        elif inside is not None:
            texts.append(f"<tool_call>{inside}</tool_call>")
    return ("".join(texts).strip() if calls else text), calls


def _calls(value: object) -> list[Json]:
    calls = as_list(_literal(value) if isinstance(value, str) else value)
    are_calls = all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in calls)
    return calls if are_calls else []


def _required_calls(value: object, field: str) -> list[Json]:
    if calls := _calls(value):
        return calls
    raise InvalidBody.about(field, 'should have its call as {"name": ..., "arguments": ...}.')


def _add_results(content: object, transcript: Transcript, call_id: str | None) -> None:
    """One message can hold the results of parallel calls, in tags or as a list."""
    results: list[object] = [content]
    if isinstance(content, str) and not call_id:
        blocks = list(split_blocks(content, "<tool_response>", "</tool_response>"))
        if len(blocks) > 1 and not any(outside.strip() for outside, _ in blocks):
            results = [_unwrapped(inside.strip()) for _, inside in blocks if inside is not None]
    if results == [content] and transcript.open_calls > 1 and not call_id:
        listed = parse_json(content) if isinstance(content, str) else content
        if isinstance(listed, list) and len(listed) == transcript.open_calls:
            results = [_unwrapped(each) for each in listed]
    for result in results:
        transcript.result(result, call_id)


def _unwrapped(result: object) -> object:
    """The `content` of a result that also names its call."""
    value = _literal(result) if isinstance(result, str) else result
    if isinstance(value, dict) and {"content"} < value.keys() <= {
        "content",
        "name",
        "tool_call_id",
    }:
        return value["content"]
    return result


def _literal(text: str) -> Any:
    """The value of JSON, or of a Python literal as Hermes also writes. Else the text itself."""
    value = parse_json(text)
    if value is not text:
        return value
    try:
        with warnings.catch_warnings(action="ignore"):  # Of unknown escapes in the literal.
            return parse_json(json.dumps(ast.literal_eval(text.strip())))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text
