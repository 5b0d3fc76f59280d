"""How each model family marks its thought, and how a chat template is told to think."""

from dataclasses import dataclass
from typing import Any

from sessions.tokenizer import THINK_TAGS, Tokenizer


@dataclass(frozen=True)
class ThinkSyntax:
    """A reply is `opening` THOUGHT `closing` `after_closing`, then a tool call or the answer."""

    opening: str
    closing: str
    after_closing: str = ""
    """Markup that always follows the thought."""
    answer_opening: str = ""
    """A header that the answer has, with or without a thought before it."""
    gap: str = ""
    """The white space that the model usually writes after the thought."""
    is_content_part: bool = False
    """The template takes an earlier thought as a part of `content`, not as a field beside it."""

    @property
    def to_answer(self) -> str:
        """The markup from the end of a thought to the start of the answer."""
        return self.closing + self.after_closing + self.gap + self.answer_opening


THINK = ThinkSyntax(*THINK_TAGS, gap="\n\n")
"""The most common syntax. Replies that keep their thought inline use it for every family."""

_FAMILIES = {
    "gpt-oss": ThinkSyntax(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        after_closing="<|start|>assistant",
        answer_opening="<|channel|>final<|message|>",
    ),
    "Gemma 4": ThinkSyntax("<|channel>thought", "<channel|>"),
    "Mistral": ThinkSyntax("[THINK]", "[/THINK]", is_content_part=True),
    "Seed-OSS": ThinkSyntax("<seed:think>", "</seed:think>", gap="\n"),
    "Command": ThinkSyntax("<|START_THINKING|>", "<|END_THINKING|>"),
    "MiniMax M3": ThinkSyntax("<mm:think>", "</mm:think>"),
    "Apertus": ThinkSyntax("<|inner_prefix|>", "<|inner_suffix|>"),
    "Apriel": ThinkSyntax("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", gap="\n"),
    "Muse": ThinkSyntax(
        " to=self<|message|>",
        "<|eom|>",
        after_closing="<|start|>assistant",
        answer_opening=" to=user<|message|>",
    ),
    "Solar": ThinkSyntax(
        "<|think|>", "<|end|>", after_closing="<|begin|>assistant", answer_opening="<|content|>"
    ),
    "Qwen, DeepSeek, GLM, SmolLM3 and most others": THINK,
}
"""The first row that matches a model is used."""


def find_think_syntax(tokenizer: Tokenizer) -> ThinkSyntax | None:
    """The syntax that the chat template mentions, or else that the vocabulary has tokens for."""
    template = tokenizer.chat_template or ""
    for syntax in _FAMILIES.values():
        if syntax.opening in template and syntax.closing in template:
            return syntax
    for syntax in _FAMILIES.values():
        if tokenizer.is_added(syntax.opening) and tokenizer.is_added(syntax.closing):
            return syntax
    return THINK if THINK.closing in template else None


def think_variables(think: bool | str | None) -> dict[str, Any]:
    """The template variables that stand for the `think` parameter. Each template reads a few."""
    if think is None:
        return {}
    is_on = think is not False
    variables: dict[str, Any] = {
        "enable_thinking": is_on,
        "thinking": is_on,
        "thinking_mode": "enabled" if is_on else "disabled",
    }
    if isinstance(think, str):
        variables["reasoning_effort"] = think
    return variables
