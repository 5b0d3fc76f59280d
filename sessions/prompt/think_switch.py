"""Finds out, by rendering, what a chat template does with the `think` parameter."""

from dataclasses import dataclass

from sessions.errors import InvalidRequest
from sessions.params.sampling import DEFAULT_PARAMS
from sessions.prompt.jinja_template import JinjaTemplate
from sessions.prompt.think_syntax import think_variables
from sessions.records import Json, Message


@dataclass(frozen=True)
class ThinkSwitch:
    """How a chat template can be told to think."""

    variables: list[str]
    """The template variables that turn thinking on and off. Empty if there is no switch."""
    default: bool | None
    """Whether the switch is on when it is not set. None if that is a third state."""
    takes_effort: bool


def find_think_switch(template: JinjaTemplate) -> ThinkSwitch:
    def prompt(variables: Json) -> str | None:
        params = DEFAULT_PARAMS.model_copy(update={"template_vars": variables})
        try:
            return template.render([Message("user", "a")], "2000-01-01", params=params)
        except InvalidRequest:
            return None

    on = think_variables(True)
    off = think_variables(False)
    switches = [name for name in on if prompt({name: on[name]}) != prompt({name: off[name]})]
    states = {prompt(on): True, prompt(off): False}
    efforts = {prompt(think_variables(effort)) for effort in ("low", "high")}
    return ThinkSwitch(
        variables=switches,
        default=states.get(prompt({})) if switches else None,
        takes_effort=len(efforts) > 1,
    )
