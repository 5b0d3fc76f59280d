"""The answer within a reply: who speaks, where their line ends, and whether it is a tool call."""

from sessions.prompt.builder import ChatPrompt
from sessions.prompt.cast import NO_NAME
from sessions.prompt.speakers import label_of
from sessions.reply.answer_start import AnswerStart
from sessions.reply.stages import Stages, StageWriter
from sessions.reply.tools.stray_calls import StrayCall, calls_in_answer, may_be_call

_VALUE_TOKENS = 2  # A space and a digit.


def own_labels(chat: ChatPrompt) -> dict[str, str | None]:
    """The labels that the model may put before its answer, each with the name of that reply."""
    cast = chat.cast
    if not (cast.names or cast.is_in_room or chat.speaker or chat.retrieved.has_lines):
        return {}
    named = [*cast.characters, *filter(None, [chat.prefix.name])]
    unnamed = dict.fromkeys(map(label_of, [NO_NAME, *cast.persona]))
    return unnamed | {label_of(name): name for name in named}


class Answer:
    """The part of a `StageWriter`'s text that follows the thought."""

    def __init__(self, writer: StageWriter, chat: ChatPrompt) -> None:
        self._writer = writer
        self._chat = chat
        self._before = ("", "")
        """The writer's `text` and `written` where the answer begins."""
        self.has_prefix = chat.start.thought == "over" and bool(chat.prefix.text)
        """Whether the given start of the reply reaches into the answer."""
        self._is_free = not (writer.params.constraint or self.has_prefix)
        """Whether the model chooses how the answer starts."""
        self.label = label_of(chat.speaker) if chat.speaker and self._is_free else ""
        """What is written for the model, before its answer."""
        self.name = chat.prefix.name
        self.tool_names = chat.tool_options.names() if chat.syntax else []
        self.other_lines = [] if writer.params.constraint else self._other_lines()
        """The stop strings at which the model goes on with the chat, beyond its own reply."""

    @property
    def text(self) -> str:
        """The answer so far, without the bot's own label."""
        text, start = self._writer.text.removeprefix(self._before[0]), self._writer.answer_start
        return start.split(text)[1] if start else text

    @property
    def may_be_call(self) -> bool:
        """If so, the client has seen none of the answer."""
        return self._is_free and may_be_call(self.text, self.tool_names)

    def calls(self) -> list[StrayCall]:
        """The calls that the model has written without their markup."""
        return calls_in_answer(self.text, self.tool_names) if self._is_free else []

    def begin(self) -> None:
        """From here on, text is held back while it may be a label or a call."""
        writer = self._writer
        self._before = (writer.text, writer.written)
        if self._is_free:
            labels = own_labels(self._chat)
            writer.answer_start = AnswerStart(labels, self.tool_names, bool(self.label))

    def write_label(self, start: str) -> Stages[None]:
        """`start` is how the model would begin. A label would turn a call into prose."""
        writer = self._writer
        self.name = own_labels(self._chat)[self.label]
        if start.lstrip()[:1] not in ("", "<") and may_be_call(start, self.tool_names):
            writer.written += writer.tokenizer.escape(start)
            yield from writer.show(start)
        else:
            writer.written += writer.tokenizer.escape(self.label)

    def release(self) -> Stages[None]:
        """Send what is held back, without the bot's own label."""
        writer, before = self._writer, self._before[0]
        if start := writer.answer_start:
            writer.answer_start = None
            name, text = start.split(writer.text.removeprefix(before))
            self.name = self.name or name
            writer.text = before + text
            yield from start.release()

    def discard(self) -> None:
        """Take back an answer that is still held back, or is blank."""
        self._writer.text, self._writer.written = self._before
        self.begin()

    def is_listing(self, stop: str) -> Stages[bool]:
        """Whether this one of `other_lines` starts an entry of a list, as in "Ann: 3 points"."""
        writer, prefix = self._writer, self._chat.prefix
        given = "" if prefix.is_returned else prefix.text
        text = self.text if self._is_free else given + writer.text
        last_line = text.strip(" \n*_").rpartition("\n")[2]
        is_entry = last_line.startswith(tuple(each.lstrip() for each in self.other_lines))
        if not last_line or last_line.endswith(":") or (is_entry and last_line[-1] not in ".!?"):
            return True
        if writer.tokens_left < _VALUE_TOKENS:
            return False
        label = writer.tokenizer.encode_plain(stop)
        value = yield from writer.generate_tokens(label, (), _VALUE_TOKENS)
        return value.text.strip()[:1].isdigit()

    def _other_lines(self) -> list[str]:
        """A stop string of the caller's goes first. A model may give a nick a capital letter."""
        names = (each for name in self._chat.cast.speakers for each in (name, name.capitalize()))
        lines = (gap + label_of(name) for name in dict.fromkeys(names) for gap in ("\n", "\n\n"))
        asked = [
            each for each in self._writer.params.stop if isinstance(each, str) and each.strip()
        ]
        return [line for line in lines if not any(stop in line for stop in asked)]
