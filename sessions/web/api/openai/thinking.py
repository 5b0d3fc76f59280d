"""The ways in which OpenAI's clients, and those of vLLM and llama-server, control thinking."""

from contextlib import suppress
from typing import Any

from sessions.params.sampling import ThinkingFields
from sessions.params.template import parse_think


class OpenAIThinking(ThinkingFields):
    """Reads an effort level as `think`. A level that we do not know is ignored."""

    reasoning_effort: Any = None
    reasoning: Any = None

    def given(self) -> dict[str, Any]:
        effort = self.reasoning_effort
        if isinstance(self.reasoning, dict):
            effort = self.reasoning.get("effort") or effort
        if effort is not None:
            with suppress(ValueError):
                return self._with_effort(parse_think(effort))
        return super().given()

    def _with_effort(self, think: bool | str | None) -> dict[str, Any]:
        """The `think` field and the variable `enable_thinking` win, unless they only say true."""
        given = super().given()
        if given.get("think", True) is True and (think or "think" not in given):
            return given | {"think": think}
        return given
