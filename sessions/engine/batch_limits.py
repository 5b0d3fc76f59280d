"""How large a batch may be, which adapts to back-end faults such as running out of GPU memory."""

import time

MIN_TOKENS = 32
"""A failed batch of at most this many tokens is not blamed on its token count."""

RECOVERY_SECONDS = 600
"""Lowered limits last this long, because memory pressure often passes."""


class BatchLimits:
    """The most sequences and tokens in one batch. A failed batch halves both.

    Halving also isolates a request that fails at any batch size, as it ends up running alone.
    """

    def __init__(self, sequences: int, tokens: int) -> None:
        self._full_sequences = self.sequences = sequences
        self._full_tokens = self.tokens = tokens
        self._lowered_at: float | None = None

    def lower(self, failed_sequences: int, failed_tokens: int) -> bool:
        """Go below the size of a failed batch. Returns False if no smaller batch is worth a try."""
        if failed_sequences == 1 and failed_tokens <= MIN_TOKENS:
            return False
        if failed_sequences > 1:
            self.sequences = failed_sequences // 2
        if failed_tokens > MIN_TOKENS:
            self.tokens = max(failed_tokens // 2, MIN_TOKENS)
        self.sequences = min(self.sequences, self.tokens)  # Each sequence needs a token.
        self._lowered_at = time.monotonic()
        return True

    def restore(self) -> None:
        self.sequences = self._full_sequences
        self.tokens = self._full_tokens
        self._lowered_at = None

    def restore_if_due(self) -> None:
        if self._lowered_at is not None and time.monotonic() - self._lowered_at > RECOVERY_SECONDS:
            self.restore()
