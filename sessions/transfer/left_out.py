"""What an import can leave out of a file, for its summary."""

from enum import Enum


class LeftOut(Enum):
    """The value is the singular and the plural. `--json` prints the name in lower case."""

    IMAGES = "image", "images"
    ATTACHMENTS = "attachment", "attachments"
    OTHER_BRANCHES = "message on another branch", "messages on other branches"
    ALTERNATIVES = "swipe or other version of a message", "swipes or other versions of messages"
    HIDDEN_MESSAGES = "hidden message", "hidden messages"
    AUTHORS_NOTES = "author's note", "author's notes"
    GROUP_CHATS = "group chat", "group chats"
    CITATIONS = "citation", "citations"
    REPEATED_TOOLS = "tool with a repeated name", "tools with repeated names"
    UNREADABLE_TIMES = "unreadable time", "unreadable times"
    UNKNOWN_CONTENT = "message or part of an unknown type", "messages or parts of unknown types"
    OTHER_FILES = "other file", "other files"
    INVALID_RECORDS = "invalid record", "invalid records"
    INVALID_MESSAGES = "invalid message", "invalid messages"
    BROKEN_FILES = "unreadable rest of a file", "unreadable rests of files"

    @classmethod
    def for_type(cls, media_type: str) -> "LeftOut":
        """For a part or file that is not text, by its type, such as `image_url` or `audio/wav`."""
        if "image" in media_type.lower():
            return cls.IMAGES
        if any(word in media_type.lower() for word in ("audio", "video", "file", "document")):
            return cls.ATTACHMENTS
        return cls.UNKNOWN_CONTENT

    @classmethod
    def for_attachment(cls, media_type: str) -> "LeftOut":
        return cls.IMAGES if "image" in media_type.lower() else cls.ATTACHMENTS

    def phrase(self, count: int) -> str:
        singular, plural = self.value
        return f"{count} {singular if count == 1 else plural}"
