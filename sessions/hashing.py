"""Short, stable names for plain values."""

import hashlib


def digest(*facts: object) -> str:
    """A hash of the facts' `repr`. Digests are stored, so that `repr` must never change."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
