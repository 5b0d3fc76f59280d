"""Short hashes of plain values that stay the same across processes and releases."""

import hashlib


def digest(*values: object) -> str:
    """Hash the `repr` of the values. Digests are stored, so that `repr` must never change."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
