"""How likely a drafter's guesses are to be accepted, as learned from its earlier guesses."""

from collections import abc, defaultdict
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from sessions.engine.sequence import Sequence

_PRIOR_WEIGHT = 6  # A prior counts as this many guesses.
_PRIOR_OF_ALL = 0.7  # It is hopeful, so that a drafter gets tried.
_DECAY_OVERALL = 0.995
_DECAY_IN_SEQUENCE = 0.9


@dataclass
class _Tally:
    """Recent guesses count most."""

    tried: float = 0
    accepted: float = 0

    def add(self, is_accepted: bool, decay: float) -> None:
        self.tried = self.tried * decay + 1
        self.accepted = self.accepted * decay + is_accepted

    def rate(self, prior: float) -> float:
        return (self.accepted + _PRIOR_WEIGHT * prior) / (self.tried + _PRIOR_WEIGHT)


_Tallies = defaultdict[int | None, _Tally]
"""By the kind of guess. None stands for all kinds."""


@dataclass
class _History:
    tallies: _Tallies = field(default_factory=lambda: defaultdict(_Tally))
    start: int = 0
    guesses: list[tuple[int, int]] = field(default_factory=list)
    """The tokens and kinds of the last draft, which is for the position `start`."""


class Acceptance:
    """One drafter's acceptance rates, for each kind of guess, overall and in each sequence.

    A guess is judged by the tokens that were sampled later, so also if it was never verified.
    """

    def __init__(self, priors: abc.Mapping[int, float]) -> None:
        """`priors` has the rate to assume for each kind of guess."""
        self._priors = priors
        self._overall: _Tallies = defaultdict(_Tally)
        self._histories = WeakKeyDictionary[Sequence, _History]()

    def start_draft(self, sequence: Sequence) -> None:
        """Call this before anything else for a sequence, in each step."""
        history = self._histories.setdefault(sequence, _History())
        sampled = sequence.tokens[history.start : history.start + len(history.guesses)]
        for (token, kind), actual in zip(history.guesses, sampled, strict=False):
            for key in (kind, None):
                self._overall[key].add(token == actual, _DECAY_OVERALL)
                history.tallies[key].add(token == actual, _DECAY_IN_SEQUENCE)
            if token != actual:
                break
        history.start, history.guesses = len(sequence.tokens), []

    def chance(self, sequence: Sequence, kind: int | None = None) -> float:
        """That a guess is accepted, if those before it in its draft are."""
        overall = self._overall[kind].rate(_PRIOR_OF_ALL if kind is None else self._priors[kind])
        return self._histories[sequence].tallies[kind].rate(overall)

    def record(self, sequence: Sequence, token: int, kind: int) -> None:
        self._histories[sequence].guesses.append((token, kind))
