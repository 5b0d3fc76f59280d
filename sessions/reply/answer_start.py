"""Holding back the start of an answer, until it is clearly neither a label nor a tool call."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from sessions.engine.base import Delta
from sessions.reply.tools.stray_calls import may_be_call


class AnswerStart:
    """Filters the deltas of one answer, and takes the bot's own labels off its start."""

    def __init__(
        self, labels: Mapping[str, str | None], tool_names: Sequence[str], follows_label: bool
    ) -> None:
        """`labels` map each label, such as `Mira:`, to the name that the reply then gets.

        With `follows_label`, the prompt ends in a label, so the answer starts with a space.
        """
        self._follows_label = follows_label
        self._labels = {
            spelling.lower(): name
            for label, name in labels.items()
            for spelling in (label, f"**{label}**", f"**{label[:-1]}**:")
        }
        self._tool_names = tool_names
        self._held: list[Delta] | None = []
        """None once the start has been released."""
        self._held_text = ""

    def split(self, answer: str) -> tuple[str | None, str]:
        """The name in the answer's labels, if any, and the answer without them."""
        speaker = None
        if self._follows_label:
            answer = answer.lstrip()
        while label := self._label_at_start(answer.lstrip()):
            speaker = speaker or self._labels[label]
            answer = answer.lstrip()[len(label) :].lstrip()
        return speaker, answer

    def feed(self, delta: Delta) -> Iterator[Delta]:
        if self._held is None:
            yield delta
            return
        self._held.append(delta)
        self._held_text += delta.text
        rest = self.split(self._held_text)[1].lstrip()
        may_be_label = any(label.startswith(rest.lower()) for label in self._labels)
        if rest and not (may_be_label or may_be_call(rest, self._tool_names)):
            yield from self.release()

    def release(self) -> Iterator[Delta]:
        held, self._held = self._held or [], None
        to_drop = len(self._held_text) - len(self.split(self._held_text)[1])
        for delta in held:
            text = delta.text[to_drop:]
            to_drop = max(to_drop - len(delta.text), 0)
            if text or delta.logprobs:
                yield replace(delta, text=text)

    def _label_at_start(self, text: str) -> str | None:
        return next((each for each in self._labels if text[: len(each)].lower() == each), None)
