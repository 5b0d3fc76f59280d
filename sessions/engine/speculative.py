"""Guessing the next tokens by looking the last ones up earlier in the context.

A guess is kept only where the sampler then picks the same token, so drafts change no result.
"""

from collections.abc import Sequence

from sessions.engine.kv_cache.prefix_index import spell

_LEAST_MATCH, _MOST_MATCH = 3, 12
_FIRST_LENGTH = 2


class PromptLookup:
    """Drafts grow while they hit. Each miss asks for a longer match before the next try."""

    def __init__(self) -> None:
        self._text = ""
        self.drafted = self.accepted = 0
        self._match, self._length = _LEAST_MATCH, _FIRST_LENGTH

    def propose(self, tokens: Sequence[int], most: int) -> Sequence[int]:
        self._text += spell(tokens[len(self._text) :])
        at = self._text.rfind(self._text[-self._match :], 0, len(tokens) - 1)
        if at < 0 or len(tokens) <= self._match:
            return ()
        return tokens[at + self._match : at + self._match + min(self._length, most)]

    def record(self, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        if accepted == drafted:
            self._length = min(2 * self._length, 2 * drafted + 1)
            self._match = max(self._match - 1, _LEAST_MATCH)
        else:
            self._length = max(accepted, _FIRST_LENGTH)
            if 2 * accepted < drafted:
                self._match = min(self._match + 1, _MOST_MATCH)
