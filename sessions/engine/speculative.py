"""Speculative decoding by prompt lookup, which needs no draft model.

If the last few tokens also occur earlier in the context, the tokens that followed there are the
draft. A draft token is accepted only if the sampler picks it too, so the output is unchanged.
"""

from collections.abc import Sequence

from sessions.engine.kv_cache.key import pack_tokens

_MIN_NGRAM = 2
_MISSES_PER_NGRAM_TOKEN = 4


class PromptLookup:
    """Proposes one sequence's drafts.

    A longer match is likelier to go on, so the shortest n-gram gives a draft of one token, and each
    further matching token adds one. Text that keeps missing, such as digits, needs longer n-grams.
    """

    def __init__(self) -> None:
        self.drafted = 0
        self.accepted = 0
        self._packed = ""
        self._misses = 0
        """Rejected draft tokens that accepted ones have not yet made up for."""

    def propose(self, tokens: Sequence[int], max_tokens: int) -> Sequence[int]:
        """`tokens` is the whole context, which may only grow between calls."""
        self._packed += pack_tokens(tokens[len(self._packed) :])
        shortest = _MIN_NGRAM + self._misses // _MISSES_PER_NGRAM_TOKEN
        match_end = len(tokens) - 1
        length = 0
        for ngram in range(shortest, shortest + max_tokens):
            # A longer match cannot end later than a shorter one, so the context is scanned once.
            match = self._packed.rfind(self._packed[-ngram:], 0, match_end)
            if match < 0:
                break
            match_end = match + ngram
            length += 1
        return tokens[match_end : match_end + length]

    def record(self, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        rejected = drafted - accepted
        self._misses = max(self._misses + rejected - accepted, 0)
