"""Running a back end by hand, and comparing logits."""

import numpy as np

from sessions.backends.base import Chunk

TOKENS = np.random.default_rng(0).integers(5, 250, 280).tolist()
ROUNDING = 0.02
"""Half precision stays well below this `gap`, and a wrong mask or position is far above it."""


def run(backend, slot, tokens, adapter=""):
    return backend.forward([Chunk(slot, tokens, len(tokens))], adapter)[0].copy()


def gap(got, expected):
    """The error at the worst position, as a share of the logits' spread."""
    assert got.shape == expected.shape
    return np.sqrt(((got - expected) ** 2).mean(-1)).max() / expected.std()
