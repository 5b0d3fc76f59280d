"""Data files, which a wheel has inside the package and a checkout beside it."""

from pathlib import Path


def shipped(folder: str) -> Path:
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder
