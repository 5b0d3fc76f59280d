"""The virtual environment that is being filled."""

import os
import re
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

REQUIREMENTS = "requirements.txt"

_PIP_INSTALL = ("-m", "pip", "install", "--disable-pip-version-check", "--constraint", REQUIREMENTS)
_BUILD_STEP = re.compile(r" *\[ *(\d+)(?:/(\d+)|%)\]")  # Ninja's [3/250], or make's [ 12%].
_PERCENT_STEP = 5
_LINES_SHOWN = 200


@dataclass(frozen=True)
class Environment:
    folder: Path

    @property
    def exists(self) -> bool:
        return (self.folder / "bin/pip").exists()

    def create(self) -> None:
        subprocess.run([sys.executable, "-m", "venv", self.folder], check=True)

    def python(self, *arguments: str) -> None:
        """Run the environment's interpreter. A failure raises `CalledProcessError`."""
        subprocess.run([self.folder / "bin/python", *arguments], check=True)

    def install(self, *arguments: str) -> None:
        self.python(*_PIP_INSTALL, *arguments)

    def compile(self, *arguments: str, variables: Mapping[str, str]) -> None:
        """Install from source. This shows the progress, and the build's output only if it fails."""
        command = [str(self.folder / "bin/python"), *_PIP_INSTALL, "--verbose", *arguments]
        environment = {**os.environ, **variables}
        last_lines: deque[str] = deque(maxlen=_LINES_SHOWN)
        shown = 0
        with subprocess.Popen(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as pip:
            for line in pip.stdout or ():
                last_lines.append(line)
                if step := _BUILD_STEP.match(line):
                    percent = 100 * int(step[1]) // int(step[2] or 100)
                    if percent >= shown + _PERCENT_STEP:
                        print(f"  Compiled {(shown := percent - percent % _PERCENT_STEP)}%")
        if pip.returncode:
            sys.stderr.writelines(last_lines)
            raise subprocess.CalledProcessError(pip.returncode, command)

    def version_of(self, package: str) -> str | None:
        folders = [str(folder) for folder in self.folder.glob("lib/python*/site-packages")]
        return next((found.version for found in distributions(name=package, path=folders)), None)


def pinned_version(package: str) -> str:
    pins = dict(line.partition("==")[::2] for line in Path(REQUIREMENTS).read_text().splitlines())
    return pins[package]
