"""Lenient validation of values from outside, with errors that name the field and the problem."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from itertools import islice
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from sessions.config.settings import Settings
from sessions.errors import InvalidBody

T = TypeVar("T")

MAX_FIELDS = 1000
MAX_IGNORED = 100
_MAX_SUGGESTIONS = 10
_LONGEST_NAME = 40

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_HIGH = "[dD][89abAB][0-9a-fA-F]{2}"
_LOW = "[dD][c-fC-F][0-9a-fA-F]{2}"
_UNPAIRED_ESCAPE = re.compile(rf"\\u(?:{_HIGH}(?!\\u{_LOW})|(?<!\\u{_HIGH}\\u){_LOW})")


def whole_characters(json_text: str) -> str:
    """Replace the lone surrogates in JSON text, raw or escaped, by U+FFFD."""
    text = json_text
    if not text.isascii() and _SURROGATE.search(text):
        text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    if not _ESCAPED_SURROGATE.search(text):
        return text
    # An escaped backslash starts no escape. Hide each behind a surrogate, as none is left now.
    hidden = text.replace("\\\\", "\ud800")
    return _UNPAIRED_ESCAPE.sub(r"\\ufffd", hidden).replace("\ud800", "\\\\")


def check_count(value: T, limit: int) -> T:
    """Refuse a long list or object before time goes into its entries."""
    if isinstance(value, list | dict) and len(value) > limit:
        raise ValueError(f"has {len(value)} entries, and the limit is {limit}")
    return value


def at_most(limit: int) -> BeforeValidator:
    return BeforeValidator(lambda value: check_count(value, limit))


def refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def fold_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def aliases(default: object, *names: str) -> Any:
    """Declare a field that is accepted under each of `names`."""
    return Field(default, validation_alias=AliasChoices(*names))


def limits(info: ValidationInfo) -> Settings:
    """The settings whose limits apply to the value that is being validated."""
    return info.context if isinstance(info.context, Settings) else Settings()


Number = Annotated[float, BeforeValidator(refuse_bool)]
Integer = Annotated[int, BeforeValidator(refuse_bool)]


class Fields(BaseModel):
    """A JSON object from outside. Null means absent, and an unknown field is no error."""

    model_config = ConfigDict(
        extra="allow", allow_inf_nan=False, coerce_numbers_to_str=True, frozen=True
    )
    may_differ_in_retry: ClassVar[tuple[str, ...]] = ()
    """Fields for one prompt alone. A client may fill them anew for a retry, as with the time."""

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            raise ValueError("should be an object")
        tidy = {}
        for key, value in check_count(body, MAX_FIELDS).items():
            if value is not None:
                lower = key.lower()
                is_respelled = lower not in body and lower in cls._names()
                tidy[lower if is_respelled else key] = value
        return tidy

    @classmethod
    @cache
    def _names(cls) -> set[str]:
        """The fields' names and aliases."""
        declared = [field.validation_alias for field in cls.model_fields.values()]
        choices = [each.choices for each in declared if isinstance(each, AliasChoices)]
        return {*cls.model_fields, *(str(name) for names in choices for name in names)}

    @classmethod
    def has(cls, name: str) -> bool:
        return name.lower() in cls._names()

    @classmethod
    def parse(cls, body: object, settings: Settings) -> Self:
        try:
            return cls.model_validate(body, context=settings)
        except ValidationError as error:
            field, problem = first_problem(error)
            raise InvalidBody.about(field, f"{problem}.", subject="The body") from None

    def ignored(self) -> list[str]:
        """The first unknown fields, nested ones as `outer.inner`."""
        return list(self._first_unknown())

    def suggestions(self) -> dict[str, str]:
        """For some of the `ignored` fields, the known field that may have been meant."""
        return dict(islice(self._guesses(), _MAX_SUGGESTIONS))

    def near_misses(self) -> Iterator[tuple[str, str]]:
        """The `suggestions` for misspelt fields, without those for misplaced ones."""
        for path, meant in self._guesses():
            if path.lower().rpartition(".")[2] != meant.rpartition(".")[2]:
                yield path, meant

    def _guesses(self) -> Iterator[tuple[str, str]]:
        for path, (name, kind) in self._first_unknown().items():
            known = kind._paths()
            if nearest := get_close_matches(name[:_LONGEST_NAME].lower(), known, 1, cutoff=0.7):
                yield path, path.removesuffix(name) + known[nearest[0]]

    @classmethod
    @cache
    def _paths(cls) -> dict[str, str]:
        """Where each name belongs, also if that is one level down, as in `memory.recall`."""
        paths: dict[str, str] = {}
        for outer, field in cls.model_fields.items():
            for kind in get_args(field.annotation):
                if isinstance(kind, type) and issubclass(kind, Fields):
                    paths |= {name: f"{outer}.{name}" for name in kind._names()}
        return paths | {name: name for name in cls._names()}

    def _first_unknown(self) -> dict[str, tuple[str, type["Fields"]]]:
        """By its path: each unknown field's own name, and the class that does not know it."""
        found: dict[str, tuple[str, type[Fields]]] = {}
        for path, name, kind in self._unknown():
            found[path] = (name, kind)
            if len(found) == MAX_IGNORED:
                break
        return found

    def _unknown(self) -> Iterator[tuple[str, str, type["Fields"]]]:
        yield from ((name, name, type(self)) for name in self.model_extra or ())
        for outer, value in vars(self).items():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Fields):
                    for path, name, kind in item._unknown():
                        yield f"{outer}.{path}", name, kind


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The field at fault, such as `messages[2].role`, and what is wrong with it."""
    problem = error.errors(include_url=False)[0]
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    field = "".join(parts).removeprefix(".")
    if problem["type"] == "missing":
        return field, "is required"
    if problem["type"] == "int_parsing_size":
        return field, "should be a smaller whole number"
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return field, message.split(", unable to parse")[0].split(", unable to interpret")[0]
