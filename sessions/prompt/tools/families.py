"""What cannot be learned from a chat template about a model's tool calls."""

from dataclasses import replace
from typing import Any

from sessions.prompt.tools.parameters import PYTHON_ARGUMENTS
from sessions.prompt.tools.syntax import INDEX, CallSyntax
from sessions.tokenizer import ESCAPE_MARK

_R1_CALL = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>"
_KIMI_CALL = "<|tool_call_begin|>functions."

_UNRENDERED = {
    # SmolLM3 stops calling once its history has the token <tool_call>, so the tags are plain text.
    # Its template shows a result as a user's message, to which it replies with the same call.
    "named SmolLM, trained by Hugging Face. Your role": replace(
        CallSyntax().escaped(lambda markup: markup.replace("<", f"<{ESCAPE_MARK}")),
        around_result=("<tool_result>\n", "\n</tool_result>"),
    ),
    # LFM2
    "List of tools: ": CallSyntax(
        "<|tool_call_start|>[",
        "(",
        "), ",
        ")]<|tool_call_end|>",
        PYTHON_ARGUMENTS,
    ),
    # DeepSeek R1
    "<｜tool▁outputs▁begin｜>": CallSyntax(
        f"<｜tool▁calls▁begin｜>{_R1_CALL}",
        "\n```json\n",
        f"\n```<｜tool▁call▁end｜>\n{_R1_CALL}",
        "\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    # Granite 3
    "respond only with <|tool_call|> followed by a JSON list": CallSyntax(
        '<|tool_call|>[{"name": "', '", "arguments": ', '}, {"name": "', "}]"
    ),
    # Kimi K2
    "<|tool_calls_section_begin|>": CallSyntax(
        f"<|tool_calls_section_begin|>{_KIMI_CALL}",
        f":{INDEX}<|tool_call_argument_begin|>",
        f"<|tool_call_end|>{_KIMI_CALL}",
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
}
"""Families whose templates leave calls out or garble them, each by a text in the template."""

_CHANNEL_FIRST = {
    "opening": "<|channel|>commentary to=functions.",
    "middle": " <|constrain|>json<|message|>",
}

_VARIANTS: list[tuple[str, dict[str, Any]]] = [
    # gpt-oss usually names the channel before the tool, and sometimes the wrong channel.
    ("<|channel|>commentary", _CHANNEL_FIRST | {"trigger": "<|channel|>commentary"}),
    ("<|channel|>commentary", _CHANNEL_FIRST | {"trigger": "<|channel|>analysis to="}),
    # Qwen3-Coder sometimes leaves out <tool_call>.
    (r"<tool_call>\n<function=example_function_name>", {"trigger": "<function="}),
    # Llama 3 sometimes copies the type from the tool's definition.
    ('{"name": function name, "parameters"', {"opening": '{"type": "function", "name": "'}),
]
"""How models deviate from their template: a text in the template, and the fields that differ."""


def known_syntax(template_source: str) -> CallSyntax | None:
    return next((row for text, row in _UNRENDERED.items() if text in template_source), None)


def with_variants(syntax: CallSyntax, template_source: str) -> CallSyntax:
    variants = (replace(syntax, **fields) for text, fields in _VARIANTS if text in template_source)
    return replace(syntax, variants=tuple(variants))
