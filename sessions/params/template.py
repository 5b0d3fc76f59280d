"""The types of the parameters that are passed to a chat template."""

from typing import Annotated, Any

from pydantic import AfterValidator, PlainValidator

from sessions.params.validation import fold_case

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_SWITCH_WORDS = {
    **dict.fromkeys(("true", "on", "yes", "1"), True),
    **dict.fromkeys(("false", "off", "no", "none", "0"), False),
    **dict.fromkeys(("auto", "default", ""), None),
}
_OUR_VARIABLES = (
    *("messages", "tools", "documents", "add_generation_prompt"),
    *("bos_token", "eos_token", "strftime_now", "raise_exception"),
)


def parse_think(value: object) -> bool | str | None:
    word = str(value).strip().lower()
    if word in EFFORTS:
        return word
    if word not in _SWITCH_WORDS:
        raise ValueError(f"should be true, false, or one of: {', '.join(EFFORTS)}")
    return _SWITCH_WORDS[word]


def _template_variables(variables: dict[str, Any]) -> dict[str, Any]:
    for name in _OUR_VARIABLES:
        if name in variables:
            raise ValueError(f"cannot set {name}, which the service sets")
    return {name: _as_boolean(value) for name, value in variables.items()}


def _as_boolean(value: object) -> object:
    """To Jinja, the string "false" would be true."""
    word = fold_case(value)
    return word == "true" if word in ("true", "false") else value


Think = Annotated[bool | str | None, PlainValidator(parse_think, json_schema_input_type=bool | str)]
TemplateVariables = Annotated[dict[str, Any], AfterValidator(_template_variables)]
