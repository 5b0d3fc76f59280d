"""The drafters that cost nothing: a constraint's forced text, and prompt lookup."""

from bisect import bisect
from itertools import takewhile
from weakref import WeakKeyDictionary

from sessions.engine.kv_cache.key import pack_tokens
from sessions.engine.sequence import Sequence
from sessions.engine.speculative.acceptance import Acceptance
from sessions.engine.speculative.drafts import Drafts
from sessions.pictures.tiles import is_text

_MATCH_LENGTHS = (2, 3, 4, 5, 7, 10, 16)
"""Each starts a kind of guess, as a longer match is likelier to go on."""
_PRIORS = dict(zip(_MATCH_LENGTHS, (0.3, 0.45, 0.55, 0.7, 0.8, 0.9, 0.95), strict=True))
_LEAST_CHANCE = 0.1


class ForcedText:
    """Drafts the tokens that a constraint leaves no choice about."""

    def propose(self, drafts: Drafts) -> None:
        for draft in drafts.all:
            for token in draft.sequence.forced[: draft.max_tokens]:
                draft.append(token, 1)


class PromptLookup:
    """If the last tokens also occur earlier in the context, drafts what followed there."""

    def __init__(self) -> None:
        self._acceptance = Acceptance(_PRIORS)
        self._packed = WeakKeyDictionary[Sequence, str]()

    def propose(self, drafts: Drafts) -> None:
        for draft in drafts.all:
            sequence = draft.sequence
            self._acceptance.start_draft(sequence)
            if draft.tokens:
                continue
            packed = self._packed.get(sequence, "")
            self._packed[sequence] = packed = packed + pack_tokens(sequence.tokens[len(packed) :])
            end, length = longest_match(packed)
            following = sequence.tokens[end : end + draft.max_tokens] if length else []
            text = list(takewhile(is_text, following))
            for matched, token in enumerate(sequence.allowed_prefix(text), length):
                kind = _MATCH_LENGTHS[bisect(_MATCH_LENGTHS, matched) - 1]
                self._acceptance.record(sequence, token, kind)
                draft.append(token, self._acceptance.chance(sequence, kind))
                if draft.chance < _LEAST_CHANCE:
                    break


def longest_match(text: str) -> tuple[int, int]:
    """The end and length of the latest among the longest earlier matches of the text's end."""
    end, matched = len(text) - 1, 0
    for length in range(_MATCH_LENGTHS[0], _MATCH_LENGTHS[-1] + 1):
        # A longer match cannot end later than a shorter one, so the text is scanned once.
        start = text.rfind(text[-length:], 0, end)
        if start < 0:
            break
        end, matched = start + length, length
    return end, matched
