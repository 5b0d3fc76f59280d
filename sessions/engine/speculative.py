"""Speculative decoding by prompt lookup, which needs no draft model.

If the last few tokens also occur earlier in the context, the tokens that followed there are the
draft. A draft token is accepted only if the sampler picks it too, so the output is unchanged.
"""

from collections.abc import Sequence

from sessions.engine.kv_cache.key import pack_tokens

_MIN_NGRAM = 3
_MAX_NGRAM = 12
_MIN_DRAFT_LENGTH = 2


class PromptLookup:
    """Proposes one sequence's drafts. Hits lengthen the draft; misses require a longer n-gram."""

    def __init__(self) -> None:
        self.drafted = 0
        self.accepted = 0
        self._packed = ""
        self._ngram = _MIN_NGRAM
        self._draft_length = _MIN_DRAFT_LENGTH

    def propose(self, tokens: Sequence[int], max_tokens: int) -> Sequence[int]:
        """`tokens` is the whole context, which may only grow between calls."""
        self._packed += pack_tokens(tokens[len(self._packed) :])
        match = self._packed.rfind(self._packed[-self._ngram :], 0, len(tokens) - 1)
        if match < 0 or len(tokens) <= self._ngram:
            return ()
        start = match + self._ngram
        return tokens[start : start + min(self._draft_length, max_tokens)]

    def record(self, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        if accepted == drafted:
            self._draft_length = min(2 * self._draft_length, 2 * drafted + 1)
            self._ngram = max(self._ngram - 1, _MIN_NGRAM)
        else:
            self._draft_length = max(accepted, _MIN_DRAFT_LENGTH)
            if 2 * accepted < drafted:
                self._ngram = min(self._ngram + 1, _MAX_NGRAM)
