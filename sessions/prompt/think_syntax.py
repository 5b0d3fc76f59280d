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
    answer_closing: str = ""
    """Markup that ends the answer, and that would otherwise show as text."""
    gap: str = ""
    """The white space that the model usually writes after the thought."""
    is_content_part: bool = False
    """The template takes an earlier thought as a part of `content`, not as a field beside it."""
    template_text: str = ""
    """Identifies the family's template, if its tags are assembled from pieces or are ambiguous."""
    variants: tuple["ThinkSyntax", ...] = ()
    """Other tags with which the template opens a thought, at other effort levels."""

    def for_prompt(self, prompt: str) -> "ThinkSyntax":
        """The variant whose thought `prompt` has opened, or else this syntax."""
        return next((v for v in self.variants if prompt.rstrip().endswith(v.opening)), self)

    @property
    def to_answer(self) -> str:
        """The markup from the end of a thought to the start of the answer."""
        return self.closing + self.after_closing + self.gap + self.answer_opening


THINK = ThinkSyntax(*THINK_TAGS, gap="\n\n")
"""The most common syntax. Replies that keep their thought inline use it for every family."""

FAMILIES = {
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
    "Hunyuan 3": ThinkSyntax(
        "<think:opensource>", "</think:opensource>", template_text="HYTK = ':opensource'"
    ),
    "K2 Horizon": ThinkSyntax(
        "<ifm|think>",
        "</ifm|think>",
        template_text="<ifm|think>",
        variants=(
            ThinkSyntax("<ifm|think_fast>", "</ifm|think_fast>"),
            ThinkSyntax("<ifm|think_faster>", "</ifm|think_faster>"),
        ),
    ),
    "Kimi K3": ThinkSyntax(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        answer_opening="<|open|>response<|sep|>",
        answer_closing="<|close|>response<|sep|>",
        template_text="open_tag('think')",
    ),
    "Inkling 1, whose prompt ends with the role": ThinkSyntax(
        "<|content_thinking|>",
        "<|end_message|>",
        after_closing="<|message_model|>",
        answer_opening="<|content_text|>",
        template_text='{{- "<|message_model|>" -}}',
    ),
    "Inkling 2": ThinkSyntax(
        "<|message_model|><|content_thinking|>",
        "<|end_message|>",
        answer_opening="<|message_model|><|content_text|>",
        template_text="<|content_thinking|>",
    ),
    "Qwen, DeepSeek, GLM, SmolLM3 and most others": THINK,
}
"""The first row that matches a model is used."""


def find_think_syntax(tokenizer: Tokenizer) -> ThinkSyntax | None:
    """The syntax that the chat template mentions, or else that the vocabulary has tokens for."""
    template = tokenizer.chat_template or ""
    for syntax in FAMILIES.values():
        texts = [syntax.template_text] if syntax.template_text else [syntax.opening, syntax.closing]
        if all(text in template for text in texts):
            return syntax
    for syntax in FAMILIES.values():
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
