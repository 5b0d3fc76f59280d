"""Who said what: the label before a speaker's text, which no other speaker can forge.

Ann: a line
Eve: a line
> Bob: a further line of Eve's, which is quoted because it has a colon
'Bob\\x3a a name with a colon': a line
"""

import re
from collections.abc import Sequence

from sessions.records import Message

_QUOTE = "> "
_MAX_NAME_LENGTH = 64
_LABEL_COLON = re.compile(r"[:：](?!/)(?<!\d:(?=\d))")  # Not the colon of a URL or a time.
_MISLEADING_NAME = re.compile(r"""[:：]|^[\s'">]|\s$|\s\s""")
_ROLE = re.compile(r"(assistant|system|tool)\b", re.I)


def label_of(name: str) -> str:
    """A name that could be read as another name is quoted and escaped."""
    is_plain = name.isprintable() and not _MISLEADING_NAME.search(name)
    return f"{name}:" if is_plain else _quoted_label(name)


def prompt_text(message: Message) -> str:
    """A message's text in the prompt, after its speaker's label."""
    name, content = message.name, message.content
    if name and message.role == "assistant" and content.strip():
        return f"{label_of(name)} {content.lstrip()}"
    if not (name and message.role == "user"):
        return content
    first, *others = content.splitlines(keepends=True) or [""]
    if any(map(_LABEL_COLON.search, others)):
        content = _QUOTE.join([first, *others])
    return f"{_user_label(name)} {content}"


def in_room(
    messages: Sequence[Message], bot_name: str | None, own_names: Sequence[str]
) -> list[Message]:
    """Among named users, the bot's replies get its name, and no user can forge that or a label."""
    taken = {name.casefold() for name in own_names}

    def adapted(message: Message) -> Message:
        if message.role == "assistant" and not message.name:
            return message._replace(name=bot_name)
        if message.role == "user" and message.name and message.name.casefold() in taken:
            return message._replace(name=f"{message.name} (user)")
        if message.role == "user" and not message.name and _LABEL_COLON.search(message.content):
            lines = message.content.splitlines(keepends=True)
            return message._replace(content=_QUOTE + _QUOTE.join(lines))
        return message

    return [*map(adapted, messages)]


def transcript_label(message: Message) -> str:
    """The label in a text that has messages of all roles, such as the recalled lines."""
    role, name = message.role.capitalize(), (message.name or "")[:_MAX_NAME_LENGTH]
    if not name:
        return f"{role}:"
    return _user_label(name) if message.role == "user" else f"{role} {label_of(name)}"


def one_line(text: str) -> str:
    """Every kind of line break counts as white space for `split`."""
    return " ".join(text.split())


def _user_label(name: str) -> str:
    return _quoted_label(name) if _ROLE.match(name) else label_of(name)


def _quoted_label(name: str) -> str:
    return repr(name).replace(": ", r"\x3a ") + ":"
