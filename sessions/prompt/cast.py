"""Who the bot is in a prompt: its names, and whether it talks in a room of named users."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from sessions.records import Message

NO_NAME = "Assistant"

_MAX_NAMES = 32
_PERSONA_MESSAGES = 4
_PERSONA_LENGTH = 2000
# In "You are a cook on a ship called Betty", the name is the ship's.
_DESCRIPTION = r"an?(?: (?!(?:at|for|in|of|on|with)\b)[\w'’-]+){1,4},? (?:called|named)"
_PHRASES = (
    rf"you(?: are|['’]re)(?: {_DESCRIPTION})?",
    *("your name is", "(?:act|role-?play|speak) as"),
    *("du bist", "tu es", "vous êtes", "eres", "sei", "você é", "ты"),
)
_INTRODUCTION = re.compile(
    rf"(?i:\b(?:{'|'.join(_PHRASES)})) [\"“*]*"
    r"(?P<name>(?:(?:Dr|Mr|Mrs|Ms|Prof)\. )?\w[\w-]+(?: [A-Z][\w-]+)*)[\"”*]*"
    r"(?: *(?:[,.!;(]|$)| (?:an?|the|and|from|of|who) )",
    re.MULTILINE,
)


class Cast(NamedTuple):
    """The speakers of one prompt."""

    persona: Sequence[str]
    """The bot's own name, what the system prompt calls it ("You are Mira Vale"), and "Mira"."""
    characters: Sequence[str]
    """The names of the assistant's messages, the most recent first."""
    users: Sequence[str]
    """The names of the users' messages, likewise."""

    @classmethod
    def of(cls, system: Iterable[Message], said: Sequence[Message], bot_name: str = "") -> "Cast":
        named = [message for message in reversed(said) if message.name]

        def names(role: str) -> list[str]:
            found = dict.fromkeys(str(each.name) for each in named if each.role == role)
            return list(found)[:_MAX_NAMES]

        return cls(
            list(dict.fromkeys(filter(None, [bot_name, *persona_names(system)]))),
            names("assistant"),
            names("user"),
        )

    @property
    def is_in_room(self) -> bool:
        return bool(self.users)

    @property
    def names(self) -> list[str]:
        return [*self.persona, *self.characters]

    @property
    def speakers(self) -> list[str]:
        """The names under which a model might go on with the chat."""
        in_room = ["user", self.speaker or NO_NAME] if self.is_in_room else []
        return [*self.users, *self.characters, *in_room]

    @property
    def speaker(self) -> str | None:
        """The name that the bot's replies have in a room, unless it plays several characters.

        Without a label of its own, a small model goes on with the users' lines, as one of them.
        """
        if not self.is_in_room or len(self.characters) > 1:
            return None
        used = [name for name in self.characters if name in self.persona]
        return next(iter([*used, *self.persona, *self.characters]), NO_NAME)


def persona_names(system: Iterable[Message]) -> list[str]:
    for message in islice(system, _PERSONA_MESSAGES):
        for found in _INTRODUCTION.finditer(message.content, 0, _PERSONA_LENGTH):
            # "You are helpful." has no name, but "You are cookbot." has.
            if (name := found["name"])[0].isupper() or name[1:].endswith("bot"):
                return list(dict.fromkeys([name, name.split()[0]]))
    return []
