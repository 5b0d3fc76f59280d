"""text-generation-webui's chats: pairs of query and reply, with metadata by role and row."""

from typing import Any

from sessions.params.validation import Fields, aliases
from sessions.records import Json
from sessions.transfer.left_out import LeftOut
from sessions.transfer.markup import split_thought
from sessions.transfer.transcript import Converted, Origin, Transcript

_BEFORE_GREETING = "<|BEGIN-VISIBLE-CHAT|>"  # Stands in for the query that a greeting lacks.


class _Attachment(Fields):
    type: str = ""


class _Function(Fields):
    name: str = ""
    arguments: Any = None


class _Call(Fields):
    id: str | None = None
    function: _Function


class _ToolStep(Fields):
    """Calls with the text before them, or one result."""

    content: str = ""
    tool_calls: list[_Call] = []  # noqa: RUF012
    tool_call_id: str | None = None


class _Metadata(Fields):
    timestamp: Any = None
    model_name: str = ""
    versions: list[Any] = []  # noqa: RUF012
    attachments: list[_Attachment] = []  # noqa: RUF012
    tool_sequence: list[_ToolStep] = []  # noqa: RUF012


class _Row(Fields):
    texts: tuple[str | None, str | None]


class _Chat(Fields):
    """`visible` has the same rows as HTML, after the extensions have changed them."""

    rows: list[Any] = aliases([], "internal", "data")
    metadata: dict[str, Any] = {}  # noqa: RUF012


def matches(fields: Json) -> bool:
    is_old_form = {"data", "data_visible"} <= fields.keys()
    return is_old_form or isinstance(fields.get("internal"), list)


def read(value: object) -> Converted:
    chat = _Chat.model_validate(value)
    metadata = {key.lower(): each for key, each in chat.metadata.items()}
    transcript = Transcript()

    def about(key: str) -> _Metadata:
        return (
            transcript.parse(_Metadata, metadata.get(key) or {}, f"metadata.{key}") or _Metadata()
        )

    for index, texts in enumerate(chat.rows):
        if not (row := transcript.parse(_Row, {"texts": texts}, f"internal[{index}]")):
            continue
        query, reply = row.texts
        about_query = about(f"user_{index}")
        _start(about_query, transcript)
        if query != _BEFORE_GREETING and (query or about_query.attachments):
            transcript.say("user", query or "")
        about_reply = about(f"assistant_{index}")
        _start(about_reply, transcript)
        for step in about_reply.tool_sequence:
            _add_step(step, transcript)
        _add_reply(reply or "", transcript)
    # A chat's title is the name of its file.
    return transcript.converted(Origin("", ""))


def _start(metadata: _Metadata, transcript: Transcript) -> None:
    transcript.start(metadata.timestamp, model=metadata.model_name)
    transcript.leave_out(LeftOut.ALTERNATIVES, len(metadata.versions) - 1)
    for attachment in metadata.attachments:
        transcript.leave_out(LeftOut.for_attachment(attachment.type))


def _add_step(step: _ToolStep, transcript: Transcript) -> None:
    if not step.tool_calls:
        transcript.result(step.content, step.tool_call_id)
        return
    _add_reply(step.content, transcript)
    for call in step.tool_calls:
        transcript.call(call.function.name, call.function.arguments, call.id)


def _add_reply(text: str, transcript: Transcript) -> None:
    thought, answer = split_thought(text, may_be_open=True)
    transcript.think(thought)
    transcript.say("assistant", answer)
