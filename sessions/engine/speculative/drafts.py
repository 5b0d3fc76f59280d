"""The drafts of one step, and the choice of how much of them to verify."""

from collections import abc
from dataclasses import dataclass, field
from typing import Protocol

from sessions.engine.kv_cache.slot import Slot
from sessions.engine.sequence import Sequence
from sessions.engine.speculative.costs import Costs

MAX_DRAFT = 31
"""The scheduler keeps room in the KV cache for so many more tokens of each sequence."""


@dataclass(eq=False)
class Draft:
    """The guessed tokens that may follow a sequence's last sampled token."""

    sequence: Sequence
    slot: Slot
    max_tokens: int
    rollback: float
    """How many rejected tokens the slot can take back without a checkpoint."""
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    """For each token: that it is accepted, together with all before it."""

    @property
    def chance(self) -> float:
        """That the whole draft is accepted."""
        return self.chances[-1] if self.chances else 1

    def append(self, token: int, chance: float) -> None:
        """`chance` is that of the token, if all before it are accepted."""
        self.chances.append(self.chance * chance)
        self.tokens.append(token)

    def truncate(self, length: int) -> None:
        del self.tokens[length:], self.chances[length:]

    def needs_checkpoint(self) -> bool:
        return len(self.tokens) > self.rollback and self.chance < 1


@dataclass
class Drafts:
    """One draft, which may be empty, for each sequence of a batch."""

    all: list[Draft]
    costs: Costs
    needs_one_length: bool
    """A model with recurrent state takes a further pass for each further length of chunk."""
    spent: float = 0
    """What drafting has cost in this step."""

    def gains(self, chances: abc.Sequence[abc.Sequence[float]] = ()) -> list[float]:
        """The tokens that drafts of each length would gain, less those that their time would yield.

        The list starts at length 0. `chances` stand in for those of the drafts.
        """
        chances = chances or [draft.chances for draft in self.all]
        longest = (min if self.needs_one_length else max)(map(len, chances))
        costs, rate = self.costs, self.costs.rate
        gains, tokens, accepted = [0.0], 0, 0.0
        for length in range(1, longest + 1):
            last = [each[length - 1] for each in chances if len(each) >= length]
            tokens += len(last)
            accepted += sum(last)
            cost = costs.of_drafts(tokens)
            for draft, each in zip(self.all, chances, strict=True):
                if min(length, len(each)) > draft.rollback:
                    cost += self._cost_of_going_back(each[:length])
            gains.append(accepted - rate * cost)
        return gains

    def trim(self) -> None:
        """Cut the drafts to the length that gains most."""
        gains = self.gains()
        best = gains.index(max(gains))
        for draft in self.all:
            draft.truncate(best)

    def _cost_of_going_back(self, chances: abc.Sequence[float]) -> float:
        """A checkpoint, and after a rejection its restore and the accepted tokens once more."""
        if (risk := 1 - chances[-1]) == 0:
            return 0
        again = 1 + round((sum(chances) - len(chances) * chances[-1]) / risk)
        checkpoint = self.costs.of("checkpoint")
        return checkpoint + risk * (checkpoint + self.costs.of_drafts(again))


class Drafter(Protocol):
    """A source of guesses. A wrong guess costs time, and never changes the output."""

    def propose(self, drafts: Drafts) -> None:
        """Fill the drafts for which it has better guesses than the drafters before it."""
