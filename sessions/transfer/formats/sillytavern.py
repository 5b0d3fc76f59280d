"""SillyTavern's chats: a header line, which old group chats lack, and a line for each message."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from sessions.params.validation import Fields
from sessions.records import Json
from sessions.transfer.left_out import LeftOut
from sessions.transfer.markup import split_thought
from sessions.transfer.transcript import Converted, Origin, Transcript

_Flag = Annotated[bool, BeforeValidator(lambda value: value or False)]  # As in JavaScript.


class _Invocation(Fields):
    id: str | None = None
    name: str = ""
    parameters: Any = None
    result: Any = None


class _Media(Fields):
    type: str = "image"


class _Extra(Fields):
    type: str = ""
    reasoning: str = ""
    model: str = ""
    tool_invocations: list[_Invocation] = []  # noqa: RUF012
    media: list[_Media] = []  # noqa: RUF012
    files: list[Any] = []  # noqa: RUF012
    # Older versions have these in place of `media` and `files`.
    image: Any = None
    image_swipes: list[Any] = []  # noqa: RUF012
    video: Any = None
    file: Any = None


class _ChatMetadata(Fields):
    note_prompt: str = ""


class _Line(Fields):
    """A message, or the header, which has no `mes`."""

    mes: str | None = None
    name: str = ""
    is_user: _Flag = False
    is_system: _Flag = False
    send_date: Any = None
    swipes: list[Any] = []  # noqa: RUF012
    extra: _Extra = _Extra()
    create_date: Any = None
    chat_metadata: _ChatMetadata = _ChatMetadata()


class _Chat(Fields):
    lines: list[_Line]


def is_message(fields: Json) -> bool:
    return "mes" in fields or "is_user" in fields


def matches(fields: Json) -> bool:
    is_header = "chat_metadata" in fields or {"user_name", "character_name"} <= fields.keys()
    return is_header or is_message(fields)


def read(value: object) -> Converted:
    lines = _Chat.model_validate({"lines": value}).lines
    transcript = Transcript()
    if lines[0].chat_metadata.note_prompt.strip():
        transcript.leave_out(LeftOut.AUTHORS_NOTES)
    for line in lines:
        if line.mes is not None:
            _add(line, line.mes, transcript)
    # A chat's title is the name of its file.
    return transcript.converted(Origin("", ""), created=lines[0].create_date)


def _add(line: _Line, text: str, transcript: Transcript) -> None:
    extra = line.extra
    if extra.tool_invocations:  # The text only displays these.
        transcript.start(line.send_date)
        for invocation in extra.tool_invocations:
            transcript.call(invocation.name, invocation.parameters, invocation.id)
        for invocation in extra.tool_invocations:
            transcript.result(invocation.result, invocation.id)
        return
    _count_media(extra, transcript)
    transcript.leave_out(LeftOut.ALTERNATIVES, len(line.swipes) - 1)  # `mes` is the chosen swipe.
    if line.is_system:  # The flag means that the program keeps the message out of its prompts.
        transcript.leave_out(LeftOut.HIDDEN_MESSAGES)
        return
    transcript.start(line.send_date, line.name, extra.model)
    if extra.type.lower() == "narrator":
        transcript.say("system", text)
    elif line.is_user:
        transcript.say("user", text)
    else:
        thought, answer = split_thought(text)
        transcript.think(extra.reasoning)
        transcript.think(thought)
        transcript.say("assistant", answer)


def _count_media(extra: _Extra, transcript: Transcript) -> None:
    for media in extra.media:
        transcript.leave_out(LeftOut.for_attachment(media.type))
    if extra.image:
        transcript.leave_out(LeftOut.IMAGES, len(extra.image_swipes) or 1)
    attachments = [each for each in (*extra.files, extra.file, extra.video) if each]
    transcript.leave_out(LeftOut.ATTACHMENTS, len(attachments))
