"""Locates the data folders that ship with the package: `templates/` and `systemd/`."""

from pathlib import Path


def shipped(folder: str) -> Path:
    """A wheel has the folder inside the package; a source checkout has it beside the package."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder
