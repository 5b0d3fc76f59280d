"""What an import cannot read, and whether it goes on without it."""

from collections import Counter
from typing import Literal

from sessions.errors import StartError
from sessions.transfer.left_out import LeftOut

IfInvalid = Literal["fail", "skip"]

_MOST_NAMED = 100


class Omissions:
    """Counts what is left out, and names the invalid records.

    Unless `if_invalid` says otherwise, the import goes on without an invalid record. It fails if
    the loss cannot be counted, or if it restores an export, as a backup must come back whole.
    """

    def __init__(self, if_invalid: IfInvalid | None = None) -> None:
        self.counts: Counter[LeftOut] = Counter()
        self.problems: list[str] = []
        """The first invalid records, each with its location."""
        self._if_invalid = if_invalid
        self._is_backup = False

    def leave_out(self, what: LeftOut, count: int) -> None:
        if count:
            self.counts[what] += count

    def invalid(self, problem: str, what: LeftOut = LeftOut.INVALID_RECORDS) -> None:
        self.counts[what] += 1
        if len(self.problems) < _MOST_NAMED:
            self.problems.append(problem)
        if self._if_invalid == "fail":
            raise StartError(problem)
        self._require_whole_backup()

    def broken_off(self, problem: str) -> None:
        """The rest of a file is unreadable, and nobody knows how many records it has."""
        self.invalid(problem, LeftOut.BROKEN_FILES)
        self._fail_unless_told(problem)

    def note_backup(self) -> None:
        self._is_backup = True
        self._require_whole_backup()

    def _require_whole_backup(self) -> None:
        if self._is_backup and self.problems:
            self._fail_unless_told(self.problems[0])

    def _fail_unless_told(self, problem: str) -> None:
        if self._if_invalid != "skip":
            raise StartError(f"{problem} Add --if-invalid skip to import what can be read.")
