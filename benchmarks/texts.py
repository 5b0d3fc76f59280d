"""Random text for conversation histories. Prefill time does not depend on its meaning."""

import random

from sessions.tokenizer import Tokenizer

_WORDS = """
the a old small quiet bright river garden market station letter window morning evening teacher
farmer engine bridge harbour village forest kitchen journey question answer walks carries finds
opens follows remembers builds paints near under after before with without slowly often never
""".split()  # noqa: SIM905

PASSAGE = (
    "The ferry leaves the north pier at seven every morning, unless fog hides the far bank. "
    "Passengers with bicycles board first and stand near the ramp, while lorries wait behind a "
    "yellow line until the mate waves them on. The crossing takes about twenty minutes in calm "
    "weather. A small counter on the upper deck sells coffee, bread and newspapers, and accepts "
    "only coins. In winter the last boat returns at dusk, so anyone who misses it must drive forty "
    "miles upstream to the old stone bridge, or else ask for a room at the inn beside the chapel. "
    "Tickets are sold on board, and children under six travel free with an adult."
)


class Texts:
    """A seeded generator of sentences, system prompts and histories of a given length."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._random = random.Random(0)

    def reseed(self, seed: str) -> None:
        self._random.seed(seed)

    def sentence(self, words: int = 12) -> str:
        return " ".join(self._random.choices(_WORDS, k=words)).capitalize() + "."

    def paragraph(self, tokens: int) -> str:
        text = ""
        while len(self._tokenizer.encode(text)) < tokens:
            text += self.sentence() + " "
        return text

    def persona(self, tokens: int) -> list[dict[str, str]]:
        return [{"role": "system", "content": self.paragraph(tokens)}]

    def histories(self, count: int, tokens: int) -> list[list[dict[str, str]]]:
        """The same for each call, so that two workloads on one server need only one prefill."""
        self.reseed(f"histories of {tokens}")
        return [self.history(tokens) for _ in range(count)]

    def history(self, tokens: int) -> list[dict[str, str]]:
        """A short system prompt and turns of about 50 tokens. ChatML adds 5 tokens per message."""
        messages = self.persona(20)
        while tokens > 25:
            for role, words in (("user", 12), ("assistant", 24)):
                messages.append({"role": role, "content": self.sentence(words)})
                tokens -= len(self._tokenizer.encode(messages[-1]["content"])) + 5
        return messages
