"""The affix format, and the named formats in TOML files."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from sessions.config.loading import read_toml
from sessions.conversation.records import Affixes, Format, Json, Message
from sessions.conversation.tools.syntax import CallSyntax, escaped, in_plain_words
from sessions.errors import InvalidRequest, StartError
from sessions.shipped import shipped
from sessions.tokenizer import Tokenizer
from sessions.validation import first_problem

MODEL = "model"
DEFAULT = "default"


def shown(message: Message) -> str:
    """A message's text as the prompt has it."""
    if message.role == "user" and message.name:
        return f"{message.name}: {message.content}"
    return message.content


class AffixTemplate:
    def __init__(self, affixes: Affixes, tokenizer: Tokenizer) -> None:
        self._affixes = affixes
        self._escape = tokenizer.escape
        self.stops = (*affixes.stop, affixes.prefix.rstrip(), "<|im_end|>")

    @property
    def syntax(self) -> CallSyntax:
        return CallSyntax().escaped(self._escape)

    def render(self, messages: Sequence[Message], date: str, tools: Sequence[Json] = ()) -> str:
        a = self._affixes
        messages = in_plain_words(messages, escaped(tools, self._escape), CallSyntax())
        # Under bare affixes, bots put their own markup into the leading system messages.
        trusted = not (a.system_prefix or a.system_suffix or a.system_in_user)
        parts, folded = [], ""
        for message in messages:
            trusted = trusted and message.role == "system"
            text = message.content if trusted else self._escape(shown(message))
            if message.role == "user":
                parts += [a.prefix, folded, text, a.infix]
                folded = ""
            elif message.role == "assistant":
                parts += [a.prefix, folded, a.infix] if folded else []
                parts += [a.suffix, text, a.end]
                folded = ""
            elif text and a.system_in_user:
                folded += a.system_prefix + text + a.system_suffix
            elif text:
                parts += [a.system_prefix, text, a.system_suffix]
        if folded:
            parts += [a.prefix, folded, a.infix]
        return "".join([*parts, a.suffix])


class Templates:
    """The shipped formats, and those of a user's folder, which win."""

    def __init__(self, folder: Path | None = None) -> None:
        self.named = _read_folder(shipped("templates"))
        if folder:
            self.named |= _read_folder(folder)

    def choose(self, name: str | None, affixes: Mapping[str, str], base: Format) -> Format:
        """The format that a request asks for, where `base` supplies what it leaves out."""
        if name:
            base = self.get(name)
        if not affixes:
            return base
        if base.affixes is None:
            return Format(DEFAULT, replace(Affixes(), **affixes))  # type: ignore[arg-type]
        return Format(base.template, replace(base.affixes, **affixes))  # type: ignore[arg-type]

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
    visible = (path for path in paths if not path.name.startswith("."))
    return {p.stem.lower(): _read_file(p) for p in visible if p.suffix.lower() == ".toml"}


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
        raise StartError("In {}, {} {}.".format(path, *first_problem(error))) from None
