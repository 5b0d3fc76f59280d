"""Separating a leading think block from the answer, while the text streams."""

from sessions.records import Message
from sessions.tokenizer import THINK_TAGS

OPENING, CLOSING = THINK_TAGS


class Splitter:
    """Splits streamed text into reasoning and answer. White space around the tags is dropped."""

    def __init__(self, before: str = "") -> None:
        """`before` is text that the stream continues. Nothing of it is returned."""
        self._state = "undecided"
        self._held = ""
        self.feed(before)
        self._held = ""

    def feed(self, piece: str, *, last: bool = False) -> tuple[str, str]:
        """Return more of the reasoning and more of the answer. `last` holds nothing back."""
        text = self._held + piece
        self._held = reasoning = ""
        if self._state == "undecided":
            if text.lstrip().startswith(OPENING):
                self._state = "opened"
                text = text.lstrip().removeprefix(OPENING)
            elif last or not OPENING.startswith(text.lstrip()):
                self._state = "answer"
            else:
                self._held = text
        if self._state == "opened" and (text := text.lstrip()):
            self._state = "thinking"
        if self._state == "thinking":
            thought, closed, text = text.partition(CLOSING)
            undecided = 0
            if not (closed or last):  # The thought may end in the first part of the closing tag.
                undecided = max(n for n in range(len(CLOSING)) if thought.endswith(CLOSING[:n]))
            reasoning = thought[: len(thought) - undecided].rstrip()
            if closed:
                self._state = "closed"
            else:
                self._held = thought[len(reasoning) :]
        if self._state == "closed" and (text := text.lstrip()):
            self._state = "answer"
        return reasoning, text if self._state == "answer" else ""


def with_reasoning_apart(message: Message) -> Message:
    """A stored reply whose thought is inline, as if the thought had been separated."""
    if message.role != "assistant" or not message.content.lstrip().startswith(OPENING):
        return message
    reasoning, content = Splitter().feed(message.content, last=True)
    return message._replace(content=content, reasoning=reasoning or message.reasoning)
