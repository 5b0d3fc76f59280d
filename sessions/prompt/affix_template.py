"""Prompt formats made of fixed strings (affixes), and the named formats in TOML files."""

import sys
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from itertools import accumulate
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from sessions.config.loading import read_toml
from sessions.errors import InvalidRequest, StartError
from sessions.params.sampling import DEFAULT_PARAMS, SamplingParams
from sessions.params.validation import first_problem
from sessions.prompt.role_markers import RoleMarkers
from sessions.prompt.speakers import prompt_text
from sessions.prompt.tools.syntax import CallSyntax, escaped, in_plain_words
from sessions.records import Affixes, Format, Json, Message
from sessions.shipped import shipped
from sessions.tokenizer import Tokenizer

MODEL = "model"
"""The template name that selects the model's own chat template."""
DEFAULT = "default"
EDITABLE_AFFIXES = ("prefix", "infix", "suffix", "end")
"""The affixes that a conversation can override."""


class AffixTemplate:
    """Renders a conversation by wrapping each message in the affixes of its role."""

    def __init__(self, affixes: Affixes, tokenizer: Tokenizer, context: int = sys.maxsize) -> None:
        """A text that cannot fit in `context` tokens is rendered only until that is certain."""
        self._enough_characters = tokenizer.most_characters(context + 1)
        self._affixes = affixes
        self._escape = tokenizer.escape
        separators = (
            *(affixes.prefix, affixes.infix, affixes.suffix, affixes.end),
            *(affixes.system_prefix, affixes.system_suffix),
        )
        self.markers = RoleMarkers(separators, tokenizer)
        self.labels_replies = affixes.suffix.rstrip().endswith(":")
        self.stops = (*affixes.stop, affixes.prefix.rstrip(), "<|im_end|>")

    @property
    def syntax(self) -> CallSyntax:
        return CallSyntax().escaped(self._escape)

    def render(
        self,
        messages: Sequence[Message],
        date: str,
        tools: Sequence[Json] = (),
        params: SamplingParams = DEFAULT_PARAMS,
    ) -> str:
        affixes = self._affixes
        messages = in_plain_words(messages, escaped(tools, self._escape), CallSyntax())
        # If the format does not wrap system messages, bots write their own special tokens into
        # the leading ones. Only those messages are left unescaped.
        trusted = not (affixes.system_prefix or affixes.system_suffix or affixes.system_in_user)
        parts: list[str] = []
        pending_system = ""  # With `system_in_user`: system text that waits for a user turn.
        for message in messages:
            trusted = trusted and message.role == "system"
            text = self.markers.defuse(prompt_text(message), message.role)
            if not trusted:
                text = self._escape(text)
            if message.role == "user":
                parts += [affixes.prefix, pending_system, text, affixes.infix]
                pending_system = ""
            elif message.role == "assistant":
                if pending_system:
                    parts += [affixes.prefix, pending_system, affixes.infix]
                    pending_system = ""
                parts += [affixes.suffix, text, affixes.end]
            elif text and affixes.system_in_user:
                pending_system += affixes.system_prefix + text + affixes.system_suffix
            elif text:
                parts += [affixes.system_prefix, text, affixes.system_suffix]
        if pending_system:
            parts += [affixes.prefix, pending_system, affixes.infix]
        parts.append(affixes.suffix)
        # A long affix, repeated for many messages, could take gigabytes.
        last = bisect_left(list(accumulate(map(len, parts))), self._enough_characters)
        return "".join(parts[: last + 1])


class Templates:
    """The named formats: the built-in ones, plus those in --template-dir, which override them."""

    def __init__(self, folder: Path | None = None) -> None:
        self.named = _read_folder(shipped("templates"))
        if folder:
            self.named |= _read_folder(folder)

    def choose(self, name: str | None, affixes: Mapping[str, str], base: Format) -> Format:
        """The named format, or `base` if there is no name, with `affixes` overriding its own."""
        if name:
            base = self.get(name)
        if not affixes:
            return base
        if base.affixes is None:
            return Format(DEFAULT, replace(Affixes(), **affixes))  # type: ignore[arg-type]
        return Format(base.template, replace(base.affixes, **affixes))  # type: ignore[arg-type]

    def overridden(self, format: Format) -> dict[str, str]:
        """The named format's own value of each affix that `format` has another value for."""
        if format.affixes is None:
            return {}
        named = self.named.get(format.template, Affixes())
        own = {name: getattr(named, name) for name in EDITABLE_AFFIXES}
        return {name: text for name, text in own.items() if text != getattr(format.affixes, name)}

    def get(self, name: str) -> Format:
        name = name.strip().lower()
        if name != MODEL and name not in self.named:
            known = ", ".join([MODEL, *sorted(self.named)])
            message = f"There is no template {name[:80]!r}. Choose one of: {known}."
            raise InvalidRequest(message, field="template")
        return Format(name, self.named.get(name))


def _read_folder(folder: Path) -> dict[str, Affixes]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise StartError(f"Cannot read the template folder {folder}: {error.strerror}.") from None
    return {
        path.stem.lower(): _read_file(path)
        for path in paths
        if path.suffix.lower() == ".toml" and not path.name.startswith(".")
    }


def _read_file(path: Path) -> Affixes:
    if path.stem.lower() == MODEL:
        raise StartError(f"The name of {path} is kept for the model's own template. Rename it.")
    table = {key.lower().replace("-", "_"): value for key, value in read_toml(path).items()}
    if not table:
        raise StartError(f"{path} sets nothing. Give it at least a prefix and a suffix.")
    if "postfix" in table:
        table.setdefault("infix", table.pop("postfix"))
    if isinstance(table.get("stop"), str):
        table["stop"] = [table["stop"]]
    keys = [field.name for field in fields(Affixes)]
    if unknown := [key for key in table if key not in keys]:
        raise StartError(f"{path} has the unknown key {unknown[0]!r}. Use: {', '.join(keys)}.")
    try:
        return TypeAdapter(Affixes).validate_python(table)
    except ValidationError as error:
        key, problem = first_problem(error)
        raise StartError(f"In {path}, {key} {problem}.") from None
