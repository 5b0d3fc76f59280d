"""ChatGPT's conversations. A conversation's `mapping` is a tree of messages."""

import re
from itertools import groupby
from typing import Annotated, Any

from pydantic import BeforeValidator

from sessions.params.validation import Fields, aliases, fold_case
from sessions.prompt.tools.syntax import parse_json
from sessions.records import Json
from sessions.transfer.json_records import in_lower_case
from sessions.transfer.left_out import LeftOut
from sessions.transfer.markup import as_text
from sessions.transfer.transcript import Converted, Origin, Transcript
from sessions.transfer.tree import current_branch, parents_of

# Private characters enclose a reference, such as a citation, and the text that it supports.
_REFERENCE = re.compile("\ue200([^\ue200\ue201]*)\ue201|[\ue203\ue204]")
_THINKING_TOOL = "a8km123"  # The author of the first reasoning models' thoughts.
_Word = Annotated[str, BeforeValidator(fold_case)]


class _Author(Fields):
    role: _Word
    name: str | None = None


class _Part(Fields):
    content_type: str = ""
    text: str | None = None


class _Thought(Fields):
    content: str = ""
    summary: str = ""


class _Content(Fields):
    content_type: _Word = "text"
    parts: list[str | _Part | None] | None = None
    text: Any = aliases(None, "text", "result")
    thoughts: list[_Thought] = []  # noqa: RUF012
    user_profile: str = ""
    user_instructions: str = ""
    model_set_context: str = ""


class _Reference(Fields):
    matched_text: str = ""
    alt: str | None = None


class _Attachment(Fields):
    mime_type: str = aliases("", "mime_type", "mimeType")


class _Metadata(Fields):
    is_visually_hidden_from_conversation: bool = False
    model_slug: str = ""
    attachments: list[_Attachment] = []  # noqa: RUF012
    content_references: list[_Reference] = []  # noqa: RUF012


class _Message(Fields):
    author: _Author
    content: _Content = _Content()
    create_time: Any = None
    recipient: str = "all"
    metadata: _Metadata = _Metadata()

    @property
    def is_result(self) -> bool:
        return self.author.role == "tool" and self.author.name != _THINKING_TOOL


class _Conversation(Fields):
    id: str = aliases("", "conversation_id", "id")
    title: str = ""
    create_time: Any = None
    update_time: Any = None
    current_node: str | None = None
    mapping: dict[str, Any]


def matches(fields: Json) -> bool:
    return isinstance(fields.get("mapping"), dict)


def read(value: object) -> Converted:
    conversation = _Conversation.model_validate(value)
    nodes = {id: in_lower_case(node) for id, node in conversation.mapping.items()}
    parents = parents_of(nodes, "parent", "children")
    current = conversation.current_node or ""
    # Only the empty root has no parent, so any other such node has lost its branch.
    branch = current_branch(parents, current if parents.get(current) else None)
    bodies = {id: nodes[id]["message"] for id in branch if "message" in nodes[id]}
    transcript = Transcript()
    total = sum("message" in node for node in nodes.values())
    transcript.leave_out(LeftOut.OTHER_BRANCHES, total - len(bodies))
    parsed = (transcript.parse(_Message, bodies[id], f"mapping.{id}.message") for id in bodies)
    messages = filter(None, parsed)
    for are_results, run in groupby(messages, lambda message: message.is_result):
        if are_results:
            _add_results(list(run), transcript)
        else:
            for message in run:
                _add(message, transcript)
    return transcript.converted(
        Origin(conversation.title, conversation.id),
        created=conversation.create_time,
        updated=conversation.update_time,
    )


def _add(message: _Message, transcript: Transcript) -> None:
    content = message.content
    role = message.author.role
    is_reply = role in ("assistant", "tool")
    name = None if is_reply else message.author.name
    model = message.metadata.model_slug if is_reply else ""
    transcript.start(message.create_time, name, model=model)
    match content.content_type:
        case "user_editable_context":  # The custom instructions.
            texts = (content.user_profile, content.user_instructions)
            transcript.say("system", "\n\n".join(filter(None, texts)))
        case "model_editable_context":  # What ChatGPT remembers from other conversations.
            if content.model_set_context:
                transcript.leave_out(LeftOut.HIDDEN_MESSAGES)
        case "thoughts":
            for thought in content.thoughts:
                transcript.think(thought.content or thought.summary)
        case "reasoning_recap":  # Only a label, such as "Thought for 5 seconds".
            pass
        case _:
            _add_text(message, _text(message, transcript), transcript)


def _add_text(message: _Message, text: str, transcript: Transcript) -> None:
    role = message.author.role
    if role == "assistant" and message.recipient.lower() != "all":
        transcript.call(message.recipient, text)
    elif role == "tool":
        transcript.think(text)
    elif message.metadata.is_visually_hidden_from_conversation:
        if text.strip():
            transcript.leave_out(LeftOut.HIDDEN_MESSAGES)
    elif role == "assistant":
        transcript.say(role, _with_references(text, message.metadata, transcript))
    elif role in ("user", "system"):
        transcript.say(role, text)
    else:
        transcript.leave_out(LeftOut.UNKNOWN_CONTENT)


def _add_results(messages: list[_Message], transcript: Transcript) -> None:
    """One call can have several results, such as one for each page that was opened."""
    texts = [_text(message, transcript) for message in messages]
    transcript.start(messages[0].create_time)
    if transcript.open_calls == len(texts):
        for text in texts:
            transcript.result(text)
    elif transcript.open_calls or any(texts):
        transcript.result("\n\n".join(filter(None, texts)))


def _text(message: _Message, transcript: Transcript) -> str:
    for attachment in message.metadata.attachments:
        if not attachment.mime_type.startswith("image"):  # An image is among the parts too.
            transcript.leave_out(LeftOut.ATTACHMENTS)
    content = message.content
    if content.parts is None:
        if content.text is None:
            transcript.leave_out(LeftOut.for_type(content.content_type))
        return as_text(content.text)
    texts = []
    for part in filter(None, content.parts):
        if isinstance(part, str):
            texts.append(part)
        elif part.text is not None:  # The transcription of speech.
            texts.append(part.text)
        else:
            transcript.leave_out(LeftOut.for_type(part.content_type))
    return "\n".join(texts)


def _with_references(text: str, metadata: _Metadata, transcript: Transcript) -> str:
    """Replace each reference by its Markdown from the metadata, or by the name that it shows."""
    markdown = {each.matched_text: each.alt for each in metadata.content_references}

    def replacement(found: re.Match[str]) -> str:
        if found[1] is None:
            return ""
        if alt := markdown.get(found[0]):
            return alt
        kind, _, details = found[1].partition("\ue202")
        match kind, parse_json(details):
            case "entity", [_, str(name), *_]:
                return name
        is_image = kind == "i" or "image" in kind
        transcript.leave_out(LeftOut.IMAGES if is_image else LeftOut.CITATIONS)
        return ""

    return _REFERENCE.sub(replacement, text)
