"""Parses the name of a model on the hub."""

import re
from dataclasses import dataclass

from sessions.model_files.gguf_names import is_gguf

_NAME = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?"
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^:\s]+))?(?::(?P<gguf>.+))?",
    re.ASCII,
)


@dataclass(frozen=True)
class HubName:
    """`[hf.co/]OWNER/REPO[@REVISION][:QUANTISATION or :FILE.gguf]`."""

    repo: str
    revision: str | None = None
    """A branch, a tag or a commit."""
    gguf: str | None = None
    """Selects a GGUF model: a quantisation such as Q4_K_M, or a file's path."""

    @classmethod
    def parse(cls, text: str) -> "HubName | None":
        match = _NAME.fullmatch(text)
        if not match or is_gguf(match["repo"]):
            return None
        return cls(match["repo"], match["revision"], match["gguf"])

    @property
    def location(self) -> str:
        """The repository and its revision, as `--model` takes them."""
        return f"{self.repo}@{self.revision}" if self.revision else self.repo
