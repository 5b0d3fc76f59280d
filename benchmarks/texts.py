"""Seeded text for histories. Reading takes the same time whatever the words mean."""

import random

from sessions.backends.vocabulary import Vocabulary

_WORDS = """
the a old small quiet bright river garden market station letter window morning evening teacher
farmer engine bridge harbour village forest kitchen journey question answer walks carries finds
opens follows remembers builds paints near under after before with without slowly often never
""".split()  # noqa: SIM905


class Texts:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._random = random.Random(0)

    def reseed(self, seed: str) -> None:
        self._random.seed(seed)

    def sentence(self, words: int = 12) -> str:
        return " ".join(self._random.choices(_WORDS, k=words)).capitalize() + "."

    def persona(self, tokens: int) -> list[dict[str, str]]:
        text = ""
        while len(self._vocabulary.encode(text)) < tokens:
            text += self.sentence() + " "
        return [{"role": "system", "content": text}]

    def history(self, tokens: int) -> list[dict[str, str]]:
        """A short persona and turns of about 50 tokens, with the five of ChatML around each."""
        messages = self.persona(20)
        while tokens > 25:
            for role, words in (("user", 12), ("assistant", 24)):
                messages.append({"role": role, "content": self.sentence(words)})
                tokens -= len(self._vocabulary.encode(messages[-1]["content"])) + 5
        return messages
