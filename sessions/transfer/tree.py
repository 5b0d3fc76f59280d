"""Conversations that are stored as a tree, with a branch for each edit and regenerated reply."""

from collections.abc import Mapping


def current_branch(parents: Mapping[str, str | None], current: str | None) -> list[str]:
    """The ids from the root to `current`, or to the last leaf if `current` is not in the tree."""
    if current not in parents:
        inner = set(parents.values())
        leaves = [node for node in parents if node not in inner]
        current = next(reversed(leaves or list(parents)), None)
    branch: dict[str, None] = {}  # An ordered set, so that a cycle ends the walk.
    while current is not None and current in parents and current not in branch:
        branch[current] = None
        current = parents[current]
    return list(reversed(branch))
