"""Open WebUI's exports of one chat or of all. A chat's `history` is a tree of messages."""

import html
import re
from itertools import pairwise
from typing import Annotated, Any

from pydantic import BeforeValidator

from sessions.params.validation import Fields, aliases
from sessions.prompt.tools.syntax import parse_json
from sessions.records import Json, Role
from sessions.transfer.json_records import in_lower_case
from sessions.transfer.left_out import LeftOut
from sessions.transfer.markup import as_text, split_blocks, split_thought
from sessions.transfer.record import role_of
from sessions.transfer.transcript import Converted, Origin, Transcript
from sessions.transfer.tree import current_branch, parents_of

_BLOCK_OPENING = '<details type="'
_ATTRIBUTE = re.compile(r'\s(\w+)="([^"]*)"')
_QUOTE_MARK = re.compile(r"^> ?", re.M)


class _Part(Fields):
    type: str = "text"
    text: str | None = None


class _Item(Fields):
    """A stage of a reply, in the form of the Responses API."""

    type: str = ""
    content: str | list[_Part] = ""
    summary: str | list[_Part] = ""
    name: str = ""
    call_id: str | None = None
    arguments: Any = None
    code: str = ""
    output: Any = None


class _Output(Fields):
    output: str | list[_Part] = ""


class _File(Fields):
    type: str = ""
    content_type: str = ""


class _Message(Fields):
    # The program's server saves a reply piece by piece, and can miss its role and its parent.
    role: Annotated[Role, BeforeValidator(role_of)] = "assistant"
    content: str | list[_Part] = ""
    timestamp: Any = None
    model: str = ""
    output: list[_Item] = []  # noqa: RUF012
    files: list[_File] = []  # noqa: RUF012
    sources: list[Any] = aliases([], "sources", "citations")


class _History(Fields):
    messages: dict[str, Any] = {}  # noqa: RUF012
    current: str | None = aliases(None, "currentId", "currentid")


class _Params(Fields):
    system: str = ""


class _Chat(Fields):
    id: str = ""
    title: str = ""
    history: _History = _History()
    messages: list[Any] = []  # noqa: RUF012
    params: _Params = _Params()
    system: str = ""
    timestamp: Any = None


class _Export(_Chat):
    """A row of the program's database around the chat. Older exports have the bare chat."""

    chat: _Chat | None = None
    created_at: Any = None
    updated_at: Any = None


def matches(fields: Json) -> bool:
    if fields.keys() & {"messages", "conversations", "conversation"}:
        # Only its empty id tells a bare chat from a record in OpenAI's format.
        has_empty_id = fields.get("uuid", fields.get("id")) == ""
        return has_empty_id and "messages" in fields and "title" in fields
    inner = in_lower_case(fields.get("chat", fields.get("history")))
    return "history" in inner or "messages" in inner


def read(value: object) -> Converted:
    export = _Export.model_validate(value)
    chat = export.chat or export
    transcript = Transcript()
    bodies = {f"messages[{index}]": body for index, body in enumerate(chat.messages)}
    if tree := {id: body for id, body in chat.history.messages.items() if body}:
        branch = current_branch(_parents(tree), chat.history.current)
        bodies = {f"history.messages.{id}": tree[id] for id in branch}
        transcript.leave_out(LeftOut.OTHER_BRANCHES, len(tree) - len(branch))
    for field, body in bodies.items():
        if message := transcript.parse(_Message, body, field):
            _add(message, transcript)
    chat_id = export.id or chat.id
    is_temporary = chat_id.partition(":")[0] == "local"  # Such chats share an id.
    return transcript.converted(
        Origin(export.title or chat.title, "" if is_temporary else chat_id),
        system=chat.params.system or chat.system,
        created=export.created_at or chat.timestamp,
        updated=export.updated_at,
    )


def _parents(tree: Json) -> dict[str, str | None]:
    """A message that has lost its parent follows the one that was saved before it."""
    nodes = {id: in_lower_case(body) for id, body in tree.items()}
    parents = parents_of(nodes, "parentid", "childrenids")
    for previous, id in pairwise(nodes):
        is_root = role_of(nodes[id].get("role")) in ("user", "system") and not nodes[id].get(
            "parentid"
        )
        if parents[id] is None and not is_root:
            parents[id] = previous
    return parents


def _add(message: _Message, transcript: Transcript) -> None:
    transcript.start(message.timestamp, model=message.model)
    for file in message.files:
        transcript.leave_out(LeftOut.for_attachment(file.type + file.content_type))
    transcript.leave_out(LeftOut.CITATIONS, len(message.sources))
    if message.role != "assistant":
        transcript.say(message.role, _text(message.content, transcript))
    elif message.output:  # `content` then holds only a rendering of these items, or nothing.
        for item in message.output:
            _add_item(item, transcript)
    else:
        _add_rendered_reply(_text(message.content, transcript), transcript)


def _text(content: str | list[_Part], transcript: Transcript) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.text is None:
            transcript.leave_out(LeftOut.for_type(part.type))
    return "".join(part.text or "" for part in content)


def _add_item(item: _Item, transcript: Transcript) -> None:
    match item.type.lower():
        case "message":
            transcript.say("assistant", _text(item.content, transcript))
        case "reasoning":
            transcript.think(_text(item.content or item.summary, transcript))
        case "function_call":
            transcript.call(item.name, item.arguments, item.call_id)
        case "function_call_output":
            output = _Output.model_validate({"output": item.output}).output
            transcript.result(_text(output, transcript), item.call_id)
        case "open_webui:code_interpreter":
            transcript.call("code_interpreter", {"code": item.code})
            transcript.result(item.output)
        case _:
            transcript.leave_out(LeftOut.UNKNOWN_CONTENT)


def _add_rendered_reply(content: str, transcript: Transcript) -> None:
    """Thoughts and calls are HTML `details` blocks between the pieces of the answer."""
    thought, content = split_thought(content)
    transcript.think(thought)
    texts = []
    has_steps = False
    for before, block in split_blocks(content, _BLOCK_OPENING, "</details>"):
        texts.append(before)
        if block is None:
            break
        if block.startswith(('reasoning"', 'tool_calls"', 'code_interpreter"')):
            transcript.say("assistant", "".join(texts).strip())
            _add_block(block, transcript)
            texts = []
            has_steps = True
        else:
            texts.append(f"{_BLOCK_OPENING}{block}</details>")
    transcript.say("assistant", "".join(texts).strip() if has_steps else content)


def _add_block(block: str, transcript: Transcript) -> None:
    tag, _, body = block.partition(">")
    attributes = {name: html.unescape(value) for name, value in _ATTRIBUTE.findall(tag)}
    body = html.unescape(body.split("</summary>", 1)[-1].strip())
    if block.startswith("reasoning"):
        transcript.think(_QUOTE_MARK.sub("", body))
    elif block.startswith("code_interpreter"):
        transcript.call("code_interpreter", {"code": body})
        transcript.result(parse_json(attributes.get("output", "")))
    else:  # The arguments and the result are JSON, usually of a string.
        arguments = as_text(parse_json(attributes.get("arguments", "")))
        transcript.call(attributes.get("name", ""), arguments, attributes.get("id"))
        if attributes.get("done") != "false":
            transcript.result(parse_json(attributes.get("result", body)))
