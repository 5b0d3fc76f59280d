"""What `sessions doctor` says of a chat template. tests/backends checks its other parts."""

import pytest

from sessions.cli.doctor_model import template_report
from tests.support.templates import TemplateTokenizer


@pytest.mark.parametrize(
    "name, line",
    [
        ("Qwen3.5-4B", "Thinking switch: enable_thinking (on by default)"),
        ("Qwen3.5-4B", "Thought: <think> ... </think>"),
        ("google-gemma-4-31B-it", "Thinking switch: enable_thinking (off by default)"),
        ("ibm-granite-granite-3.3-2B-Instruct", "Thinking switch: thinking (off by default)"),
        ("MiniMax-M3", "Thinking switch: thinking_mode"),
        ("openai-gpt-oss-120b", "Thinking switch: reasoning_effort"),
        ("NVIDIA-Nemotron-Nano-v2", "Thinking switch: none"),  # It sets enable_thinking itself.
        ("Qwen-Qwen2.5-7B-Instruct", "Thought: none"),
        ("Qwen-Qwen2.5-7B-Instruct", "Tool syntax: JSON"),
        ("microsoft-Phi-3.5-mini-instruct", "Tool syntax: generic"),
    ],
)
def test_a_real_template(name, line, chat_templates):
    assert line in template_report(TemplateTokenizer(chat_templates[name]))


@pytest.mark.parametrize("source, reason", [("", "none"), ("{% if %}", "it fails")])
def test_no_usable_template(source, reason):
    [line] = template_report(TemplateTokenizer(source))
    assert line.startswith(f"Chat template: {reason}")
