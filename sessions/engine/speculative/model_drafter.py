"""The drafter that runs a draft model or an MTP head, one token after another."""

import logging
import math
from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager

from sessions.backends.drafted import DRAFT_BATCH, DraftedBackend
from sessions.engine.kv_cache.slot import Slot
from sessions.engine.speculative.acceptance import Acceptance
from sessions.engine.speculative.drafts import MAX_DRAFT, Draft, Drafts

log = logging.getLogger(__name__)

_CONFIDENCES = (0.4, 0.55, 0.7, 0.85, 0.95, 0.99)
"""The draft model's own probabilities that separate its kinds of guess."""
_PRIORS = dict(enumerate((0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95)))
_LOOKAHEAD = 3  # Guesses. One more may not pay where several do.
_USUAL_REPLY = 64  # A reply is expected to go on for this long, or as long as it has so far.
_TRIAL_SHARE = 0.01
"""The share of the time for trying a draft model that does not pay, as the text may change."""
_MAX_TRIAL_CREDIT = 2


class ModelDrafter:
    """Guesses for as long as a further guess is expected to pay for itself."""

    def __init__(self, backend: DraftedBackend) -> None:
        self._backend = backend
        self._acceptance = Acceptance(_PRIORS)
        self._trial_credit = 0.0
        self._has_failed = False

    def lags(self, slot: Slot) -> bool:
        return not self._has_failed and self._backend.lag(slot.index) > 0

    def catch_up(self, slot: Slot, max_tokens: int) -> None:
        with self._ending_on_failure():
            self._backend.catch_up(slot.index, max_tokens)

    def propose(self, drafts: Drafts) -> None:
        if not self._has_failed:
            with self._ending_on_failure():
                self._propose(drafts)

    def _propose(self, drafts: Drafts) -> None:
        for draft in drafts.all:
            self._acceptance.start_draft(draft.sequence)
        growing = [draft for draft in drafts.all if self._would_improve(draft)]
        if not growing:
            return
        gain = self._gain_of_guessing(drafts, {draft: [] for draft in growing})
        is_trial = gain <= 0 and self._can_afford_trial(drafts, growing)
        if gain <= 0 and not is_trial:
            return
        growing = [each for each in growing if self._caught_up(drafts, each, gain, is_trial)]
        for draft in growing:
            draft.truncate(0)
        while growing:
            growing = self._guess(drafts, growing)
            if growing and self._gain_of_guessing(drafts, {d: d.chances for d in growing}) <= 0:
                break

    def _would_improve(self, draft: Draft) -> bool:
        if not draft.chances:
            return draft.max_tokens > 0
        return draft.chances[0] < self._acceptance.chance(draft.sequence)

    def _gain_of_guessing(self, drafts: Drafts, starts: dict[Draft, list[float]]) -> float:
        """What a few more guesses would add to the drafts as they are, after their own cost.

        `starts` has the chances from which each growing draft would go on.
        """
        hoped = []
        for draft in drafts.all:
            chances = starts.get(draft, draft.chances)
            if draft in starts:
                last, rate = (chances or [1])[-1], self._acceptance.chance(draft.sequence)
                further = (last * rate**steps for steps in range(1, _LOOKAHEAD + 1))
                chances = [*chances, *further][: draft.max_tokens]
            hoped.append(chances)
        length = max(map(len, starts.values()))
        step = drafts.costs.rate * drafts.costs.of("guess")
        further_gains = enumerate(drafts.gains(hoped)[length + 1 : length + 1 + _LOOKAHEAD], 1)
        best = max((gain - steps * step for steps, gain in further_gains), default=-math.inf)
        return best - max(drafts.gains())

    def _can_afford_trial(self, drafts: Drafts, growing: list[Draft]) -> bool:
        self._trial_credit = min(self._trial_credit + _TRIAL_SHARE, _MAX_TRIAL_CREDIT)
        lag = sum(self._backend.lag(draft.slot.index) for draft in growing)
        cost = drafts.costs.of("guess") + lag * drafts.costs.of("catch_up")
        if cost > self._trial_credit:
            return False
        self._trial_credit -= cost
        return True

    def _caught_up(self, drafts: Drafts, draft: Draft, gain: float, is_trial: bool) -> bool:
        """Prefill one chunk of a lagging draft model, if the rest of the reply would repay all."""
        slot, costs = draft.slot.index, drafts.costs
        if (lag := self._backend.lag(slot)) <= MAX_DRAFT:
            return True
        remaining = min(max(draft.sequence.sampled, _USUAL_REPLY), draft.sequence.tokens_left)
        saving = gain / costs.rate * remaining / (len(drafts.all) + max(gain, 0))
        if is_trial or lag * costs.of("catch_up") < saving:
            with costs.timing("catch_up", min(lag, DRAFT_BATCH)):
                self._backend.catch_up(slot, DRAFT_BATCH)
        return not self._backend.lag(slot)

    def _guess(self, drafts: Drafts, growing: list[Draft]) -> list[Draft]:
        """Add a token to each draft. Returns those that can go on."""
        last = {each.slot.index: (each.tokens or each.sequence.tokens)[-1] for each in growing}
        with drafts.costs.timing("guess"):
            rows = self._backend.guess(last)
            guesses = [
                d.sequence.guess(row, d.tokens) for d, row in zip(growing, rows, strict=True)
            ]
        drafts.spent += drafts.costs.of("guess")
        going_on = []
        for draft, guess in zip(growing, guesses, strict=True):
            if guess:
                kind = bisect(_CONFIDENCES, guess.probability)
                self._acceptance.record(draft.sequence, guess.token, kind)
                if guess.token not in self._backend.tokenizer.end_tokens:  # Nothing follows those.
                    draft.append(guess.token, self._acceptance.chance(draft.sequence, kind))
                    going_on += [draft] * (len(draft.tokens) < draft.max_tokens)
        return going_on

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            log.exception("The draft model failed. Replies go on without it until a reload.")
            self._has_failed = True
