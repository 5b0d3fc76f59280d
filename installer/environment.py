"""The virtual environment that is being filled."""

import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

REQUIREMENTS = "requirements.txt"


@dataclass(frozen=True)
class Environment:
    folder: Path

    @property
    def exists(self) -> bool:
        return (self.folder / "bin/pip").exists()

    def create(self) -> None:
        subprocess.run([sys.executable, "-m", "venv", self.folder], check=True)

    def python(self, *arguments: str, variables: Mapping[str, str] | None = None) -> None:
        """Run the environment's interpreter. A failure raises `CalledProcessError`."""
        command = [str(self.folder / "bin/python"), *arguments]
        subprocess.run(command, check=True, env={**os.environ, **(variables or {})})

    def install(self, *arguments: str, variables: Mapping[str, str] | None = None) -> None:
        options = ["--disable-pip-version-check", "--constraint", REQUIREMENTS]
        self.python("-m", "pip", "install", *options, *arguments, variables=variables)

    def version_of(self, package: str) -> str | None:
        folders = [str(folder) for folder in self.folder.glob("lib/python*/site-packages")]
        return next((found.version for found in distributions(name=package, path=folders)), None)


def pinned_version(package: str) -> str:
    pins = dict(line.partition("==")[::2] for line in Path(REQUIREMENTS).read_text().splitlines())
    return pins[package]
