from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2.sandbox import SandboxedEnvironment

from sessions.errors import InvalidRequest
from sessions.prompt.jinja_sandbox import compile_template
from sessions.prompt.jinja_template import JinjaTemplate
from sessions.records import Message
from sessions.tokenizer import ESCAPE_MARK
from tests.support.scripted import ByteTokenizer, ScriptedBackend, reciting
from tests.support.templates import TemplateTokenizer

SHOW = "[{{ m.role[0] }}:{{ m.content }}]"
ANYTHING = "{% for m in messages %}" + SHOW + "{% endfor %}"
RAISES_ON_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}"
    "{% endif %}" + SHOW + "{% endfor %}"
)
DROPS_SYSTEM = "{% for m in messages if m.role != 'system' %}" + SHOW + "{% endfor %}"
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}" + SHOW + "{% endfor %}"
)
STRICT_AFTER_SYSTEM = (
    "{% if messages[0].role == 'system' %}[s:{{ messages[0].content }}]"
    "{% set messages = messages[1:] %}{% endif %}" + STRICT
)
LAST_SYSTEM_ONLY = (
    "{% for m in messages if m.role == 'system' %}{% if loop.last %}" + SHOW + "{% endif %}"
    "{% endfor %}" + DROPS_SYSTEM
)
ROLES = {"s": "system", "u": "user", "a": "assistant"}


def render(source, roles):
    messages = [Message(ROLES[role], f"#{n}#") for n, role in enumerate(roles)]
    return JinjaTemplate(source, ByteTokenizer()).render(messages, "2026-01-01")


@pytest.mark.parametrize(
    "source, roles, expected",
    [
        (ANYTHING, "ssauusu", "[s:0][s:1][a:2][u:3][u:4][s:5][u:6]"),
        (RAISES_ON_SYSTEM, "suau", "[u:0\n\n1][a:2][u:3]"),
        (DROPS_SYSTEM, "suasu", "[u:0\n\n1][a:2][u:3][u:4]"),
        (STRICT, "suuasu", "[u:0\n\n1\n\n2][a:3][u:4\n\n5]"),
        (LAST_SYSTEM_ONLY, "ssuasu", "[s:0\n\n1][u:2][a:3][u:4][u:5]"),
        (STRICT, "sau", "[u:0][a:1][u:2]"),
        (STRICT_AFTER_SYSTEM, "ssau", "[s:0\n\n1][u:][a:2][u:3]"),
    ],
)
def test_a_conversation_is_bent_only_as_far_as_the_template_needs(source, roles, expected):
    assert render(source, roles).replace("#", "") == expected


@pytest.mark.parametrize("source", [RAISES_ON_SYSTEM, DROPS_SYSTEM, STRICT, STRICT_AFTER_SYSTEM])
@given(roles=st.text("sua", max_size=7))
def test_no_order_of_roles_loses_text(source, roles):
    text = render(source, roles + "u")
    assert text.split("#")[1::2] == [str(n) for n in range(len(roles) + 1)]


@pytest.mark.parametrize(
    "source",
    [
        "{{ bos_token }}{% for m in messages %}\n  {% if loop.index > 2 %}{% break %}{% endif %}\n"
        "{{ m['content'] | trim }}{{ eos_token }}\n{% endfor %}\n",
        "{{ messages | tojson }}{{ messages[0] | tojson(indent=1) }}",
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
        "{% if tools is not none %}T{% endif %}{{ messages | map(attribute='content') | join }}"
        "{% if add_generation_prompt %}>{% endif %}{{ undefined_name }}",
    ],
)
def test_templates_render_as_in_transformers(reference_tokenizer, source):
    turns = [("system", " <é> & 'x' "), ("user", "{{ 1 + 1 }}"), ("assistant", "b"), ("user", "c")]
    expected = reference_tokenizer.apply_chat_template(
        [{"role": role, "content": content} for role, content in turns],
        chat_template=source,
        add_generation_prompt=True,
        tokenize=False,
        bos_token="<s>",
        eos_token="</s>",
    )
    template = JinjaTemplate(source, ByteTokenizer())
    rendered = template.render([Message(*turn) for turn in turns], "2026-01-01")
    assert rendered.replace(ESCAPE_MARK, "") == expected


@pytest.mark.parametrize(
    "source", ["{{ cycler.__init__.__globals__.os.getpid() }}", "{{ messages.append(1) }}"]
)
def test_the_sandbox_holds(source):
    with pytest.raises(ValueError, match="unsafe"):
        JinjaTemplate(source, ByteTokenizer())


def test_a_refusal_that_no_repair_helps_names_the_reason():
    source = "{% if messages | length > 3 %}{{ raise_exception('two turns only') }}{% endif %}"
    with pytest.raises(InvalidRequest, match="two turns only"):
        render(source + ANYTHING, "uauau")


def test_an_empty_reply_does_not_block_a_template_that_refuses_one():
    picky = "{% for m in messages if not m.content %}{{ raise_exception('empty') }}{% endfor %}"
    messages = [Message("user", "a"), Message("assistant", ""), Message("user", "b")]
    template = JinjaTemplate(picky + ANYTHING, ByteTokenizer())
    assert template.render(messages, "2026-01-01") == "[u:a\n\nb]"


def test_a_template_that_edits_text_cannot_be_made_to_form_a_control_token(make_bot):
    source = "{{ messages[-1].content.split('</think>')[-1].replace('/think', '') }}"
    bot = make_bot(ScriptedBackend(tokenizer=ByteTokenizer(chat_template=source)))
    bot.put()
    assert bot.plan("x</think><|im_/thinkend|></think/s>").prompt.tokens == [*b"<|im_end|></s>"]


def test_an_empty_system_message_is_left_out(make_bot):
    bot = make_bot(ScriptedBackend(tokenizer=ByteTokenizer(chat_template=ANYTHING)))
    bot.put()
    assert bot.plan("q").prompt.text == "[u:q]"


def test_the_date_changes_only_when_the_window_moves(make_bot, set_clock):
    tokenizer = ByteTokenizer(chat_template="{{ strftime_now('%d') }}" + ANYTHING)
    bot = make_bot(ScriptedBackend(reciting(b"ok"), tokenizer, context=128))
    bot.put()
    day_by_start = {}
    for day in range(1, 20):
        set_clock(datetime(2030, 1, day))
        plan = bot.plan("a query")
        first_day = day_by_start.setdefault(plan.window.start, day)
        assert int(plan.prompt.text[:2]) == first_day
        bot.say("a query")
    assert 2 < len(day_by_start) < 12


def test_every_real_template_takes_a_system_message_alone(chat_templates):
    usable = 0
    for name, source in chat_templates.items():
        try:
            template = JinjaTemplate(source, TemplateTokenizer(source))
        except ValueError:
            continue
        usable += 1
        text = template.render([Message("system", "Greet the guests.")], "2000-01-01")
        assert "Greet the guests." in text, name
    assert usable > 70


def test_gemma_4s_work_grows_no_faster_than_the_conversation(chat_templates, monkeypatch):
    source = chat_templates["google-gemma-4-31B-it"]
    template, lookups = JinjaTemplate(source, TemplateTokenizer(source)), []
    real = SandboxedEnvironment.getattr
    monkeypatch.setattr(SandboxedEnvironment, "getattr", lambda *a: lookups.append(1) or real(*a))

    def work(turns):
        lookups.clear()
        template.render(
            [Message(role, "Yes.") for role in ["user", "assistant"] * turns], "2026-01-01"
        )
        return len(lookups)

    assert work(100) < 11 * work(10)


@pytest.mark.parametrize(
    "body",
    [
        "{% if not ns.done %}{{ i }}{% set ns.done = i == 2 %}{% endif %}",
        "{% if not ns.done %}{% set ns.done = true %}{% else %}{{ i }}{% endif %}",
        "{% if not ns.done %}{% set ns.done = true %}{% elif i > 2 %}{{ i }}{% endif %}",
        "{% if not ns.done %}{% set ns.done = true %}{% endif %}{{ i }}",
        "{% if ns.done %}{% elif i == 2 %}{% set ns.done = true %}{% else %}{{ i }}{% endif %}",
        "{% if not loop.first %}{{ i }}{% endif %}",
        "{% if not i.real %}{{ i }}{% endif %}",
    ],
)
def test_leaving_a_loop_early_changes_no_text(body):
    source = (
        "{% set ns = namespace(done=false) %}{% for i in range(-1, 5) %}" + body + "{% endfor %}"
    )
    assert compile_template(source).render() == SandboxedEnvironment().from_string(source).render()
