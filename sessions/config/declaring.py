"""Declaring a setting as a dataclass field, with all that its flag and its help need."""

from dataclasses import field
from typing import Any, TypeVar

T = TypeVar("T")


def setting(
    default: T, description: str, *aliases: str, backend: str | None = None, **bounds: float
) -> T:
    """Declare a setting, whose flag, variable and file key are named after the field.

    `aliases` are further flags, and each long alias is also a variable and a file key.
    `backend` names the only back end that uses the setting.
    `bounds` are pydantic's `ge`, `gt` and `le`.
    """
    metadata = {"description": description, "aliases": aliases, "backend": backend, **bounds}
    return field(default=default, metadata=metadata)


def table_setting(description: str) -> dict[str, Any]:
    """Declare a setting that is a table in the file, and JSON in a flag or variable."""
    metadata = {"description": description, "aliases": (), "backend": None}
    return field(default_factory=dict, metadata=metadata)
