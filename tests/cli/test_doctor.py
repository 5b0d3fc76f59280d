"""What `sessions doctor` says of templates and tables. tests/backends checks its other parts."""

import pytest

from sessions.cli.doctor import report
from sessions.cli.doctor_model import model_report, template_report
from sessions.config.settings import Settings
from tests.support.templates import TemplateTokenizer
from tests.support.tiny_gguf import write_gguf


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


def test_a_table_can_be_reported_on_and_the_other_models_are_listed(tmp_path, monkeypatch):
    monkeypatch.setattr("sessions.cli.doctor._devices", lambda settings: [])
    monkeypatch.setattr("sessions.cli.doctor.model_report", lambda settings: [settings.length])
    (tmp_path / "a.gguf").write_text("GGUF")
    tables = {"b": {"model": "b.gguf", "length": 99}}
    *_, model, length, _, other = report(Settings(model="b", models=tables, models_dir=tmp_path))
    assert (model, length, other) == ("Model b.gguf", "  99", f"  a: {tmp_path}/a.gguf")


@pytest.mark.parametrize("ram, warns", [(10**6, True), (10**12, False)])
def test_it_warns_of_a_model_that_needs_more_than_the_ram(tmp_path, monkeypatch, ram, warns):
    monkeypatch.setattr("sessions.backends.hardware.free_memory", lambda: ram)
    model = write_gguf(tmp_path / "a.gguf", "llama")
    lines = model_report(Settings(model=str(model), cache_dir=tmp_path))
    assert any(line.startswith("Warning: The model needs") for line in lines) == warns
