"""SillyTavern's chats: a header line, which old group chats lack, and a line for each message."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from sessions.params.validation import Fields
from sessions.records import Json
from sessions.transfer.json_records import in_lower_case
from sessions.transfer.left_out import LeftOut
from sessions.transfer.markup import split_thought
from sessions.transfer.transcript import Converted, Origin, Transcript

_Flag = Annotated[bool, BeforeValidator(lambda value: value or False)]  # As in JavaScript.
_PROGRAM = "SillyTavern System"  # The speaker of its own notices.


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
    note_interval: Any = None


class _Header(Fields):
    create_date: Any = None
    chat_metadata: _ChatMetadata = _ChatMetadata()


class _Line(Fields):
    mes: str
    name: str = ""
    is_user: _Flag = False
    is_system: _Flag = False
    send_date: Any = None
    swipes: list[Any] = []  # noqa: RUF012
    extra: _Extra = _Extra()

    @property
    def is_notice(self) -> bool:
        """A comment or help text. `is_system` also marks the lines of the story that are hidden."""
        is_spoken = self.extra.type.lower() in ("", "narrator") and self.name not in ("", _PROGRAM)
        return self.is_system and not is_spoken


def is_message(fields: Json) -> bool:
    return "mes" in fields or "is_user" in fields


def matches(fields: Json) -> bool:
    is_header = "chat_metadata" in fields or {"user_name", "character_name"} <= fields.keys()
    return is_header or is_message(fields)


def read(lines: list[Any]) -> Converted:
    transcript = Transcript()
    header = _Header()
    for index, value in enumerate(lines):
        if not is_message(in_lower_case(value)):
            header = transcript.parse(_Header, value, f"lines[{index}]") or header
        elif line := transcript.parse(_Line, value, f"lines[{index}]"):
            _add(line, transcript)
    note = header.chat_metadata.note_prompt
    if note.strip() and header.chat_metadata.note_interval == 0:  # It is switched off.
        transcript.leave_out(LeftOut.AUTHORS_NOTES)
        note = ""
    # A chat's title is the name of its file.
    return transcript.converted(Origin("", ""), system=note, created=header.create_date)


def _add(line: _Line, transcript: Transcript) -> None:
    text, extra = line.mes, line.extra
    if extra.tool_invocations:  # The text only displays these.
        transcript.start(line.send_date)
        for invocation in extra.tool_invocations:
            transcript.call(invocation.name, invocation.parameters, invocation.id)
        for invocation in extra.tool_invocations:
            transcript.result(invocation.result, invocation.id)
        return
    _count_media(extra, transcript)
    transcript.leave_out(LeftOut.ALTERNATIVES, len(line.swipes) - 1)  # `mes` is the chosen swipe.
    if line.is_notice:
        transcript.leave_out(LeftOut.HIDDEN_MESSAGES)
        return
    transcript.start(line.send_date, line.name, model=extra.model, hidden=line.is_system)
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
