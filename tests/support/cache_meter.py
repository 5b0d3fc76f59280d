"""Measuring an engine's prefix cache against a perfect one, which reuses any earlier prefix."""

from dataclasses import dataclass

import numpy as np

from sessions.engine.sequence import Sequence
from sessions.prompt.divergence import common_prefix


@dataclass
class Seen:
    """One sequence in the engine."""

    sequence: Sequence
    prompt: list
    logits: np.ndarray
    wasted: int
    """The prompt tokens that were computed although an earlier sequence had them."""


class Meter:
    """Watches every sequence. With `script`, the model says that text after the last `¶`."""

    def __init__(self, monkeypatch):
        self.seen = []
        self.script = None
        advance = Sequence.advance

        def watch(sequence, logits, draft):
            if not sequence.sampled:
                self._record(sequence, logits[0].copy())
            if self.script:
                for count, row in enumerate(logits):
                    tokens = [*sequence.tokens, *draft[:count]]
                    row[self._next_token(sequence._tokenizer, tokens)] = 1000
            advance(sequence, logits, draft)

        monkeypatch.setattr(Sequence, "advance", watch)

    def waste(self, action, /, *arguments, **fields):
        """The most that any of the action's requests to the engine wasted."""
        start = len(self.seen)
        action(*arguments, **fields)
        return max(seen.wasted for seen in self.seen[start:])

    def _record(self, sequence, logits):
        prompt = list(sequence.tokens)
        earlier = (common_prefix(prompt[:-1], seen.sequence.tokens[:-1]) for seen in self.seen)
        wasted = max(earlier, default=0) - sequence.cached_tokens
        self.seen.append(Seen(sequence, prompt, logits, wasted))

    def _next_token(self, tokenizer, tokens):
        said = tokenizer.decode(tokens).rpartition("¶")[2]
        if said == self.script or not self.script.startswith(said):
            return tokenizer.eos
        return tokenizer.encode(self.script[len(said) :])[0]
