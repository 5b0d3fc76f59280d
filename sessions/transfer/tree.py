"""Conversations that are stored as a tree, with a branch for each edit and regenerated reply."""

from collections.abc import Mapping

from sessions.params.validation import as_list
from sessions.records import Json


def parents_of(nodes: Mapping[str, Json], parent: str, children: str) -> dict[str, str | None]:
    """Each node's parent, by the fields so named. Either end of a link is enough."""
    listed_by = {
        str(child): id for id, node in nodes.items() for child in as_list(node.get(children, []))
    }
    own = {id: str(node.get(parent)) for id, node in nodes.items()}
    return {id: named if named in nodes else listed_by.get(id) for id, named in own.items()}


def current_branch(parents: Mapping[str, str | None], current: str | None) -> list[str]:
    """The ids from the root to `current`, or to the last leaf if `current` is not in the tree."""
    if current not in parents:
        inner = set(parents.values())
        leaves = [node for node, parent in parents.items() if parent and node not in inner]
        current = next(reversed(leaves or list(parents)), None)
    branch: dict[str, None] = {}  # An ordered set, so that a cycle ends the walk.
    while current is not None and current not in branch:
        branch[current] = None
        current = parents[current]
    return list(reversed(branch))
