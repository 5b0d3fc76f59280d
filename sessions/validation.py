"""Lenient validation of values from outside, with errors that name the field and the problem."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Self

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

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def whole_characters(value: Any, source: str) -> Any:
    """Replace lone surrogates in `value`, which was parsed from the JSON `source`, by U+FFFD."""
    if _ESCAPED_SURROGATE.search(source) or _SURROGATE.search(source):
        whole = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
        return json.loads(whole.decode("utf-16", "replace"))
    return value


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

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            raise ValueError("should be an object")
        tidy = {}
        for key, value in body.items():
            if value is not None:
                lower = key.lower()
                is_respelled = lower not in body and cls._is_field(lower)
                tidy[lower if is_respelled else key] = value
        return tidy

    @classmethod
    def _is_field(cls, name: str) -> bool:
        declared = [field.validation_alias for field in cls.model_fields.values()]
        choices = [each.choices for each in declared if isinstance(each, AliasChoices)]
        return name in cls.model_fields or any(name in names for names in choices)

    @classmethod
    def parse(cls, body: object, settings: Settings) -> Self:
        try:
            return cls.model_validate(body, context=settings)
        except ValidationError as error:
            field, problem = first_problem(error)
            raise InvalidBody.about(field, f"{problem}.", subject="The body") from None

    def ignored(self) -> list[str]:
        """The unknown fields, nested ones as `outer.inner`."""
        return list(dict.fromkeys(self._unknown()))

    def _unknown(self) -> Iterator[str]:
        yield from self.model_extra or ()
        for name, value in vars(self).items():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Fields):
                    yield from (f"{name}.{inner}" for inner in item._unknown())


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
