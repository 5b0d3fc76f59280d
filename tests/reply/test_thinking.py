"""Thinking and steering, on real chat templates, with a model that says one exact text."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sessions.engine.base import Delta
from sessions.errors import Conflict, InvalidRequest
from sessions.prompt.jinja_template import JinjaTemplate
from sessions.prompt.think_syntax import find_think_syntax
from sessions.prompt.tools.syntax import ToolOptions, new_call
from sessions.records import Message
from tests.support.scripted import ScriptedBackend
from tests.support.templates import TemplateTokenizer, replying

QWEN35, SMOLLM3, GPT_OSS = "Qwen3.5-4B", "HuggingFaceTB-SmolLM3-3B", "openai-gpt-oss-120b"
GEMMA, MISTRAL = "google-gemma-4-31B-it", "mistralai-Ministral-3-14B-Reasoning-2512"
K2_HORIZON, KIMI_K3, INKLING = "IFM-K2-Horizon", "Kimi-K3", "thinkingmachines-Inkling"
REPLIES = {
    QWEN35: ("", "\n</think>", "\n\n"),
    SMOLLM3: ("<think>\n", "\n</think>", "\n\n"),
    "GLM-4.6": ("\n<think>", "</think>", "\n"),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("", "\n</think>", "\n\n"),
    GPT_OSS: (
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant<|channel|>final<|message|>",
    ),
    GEMMA: ("<|channel>thought\n", "\n<channel|>", ""),
    MISTRAL: ("[THINK]", "[/THINK]", ""),
    K2_HORIZON: ("", "</ifm|think>", ""),
    KIMI_K3: ("", "<|close|>think<|sep|>", "<|open|>response<|sep|>"),
    INKLING: ("<|content_thinking|>", "<|end_message|>", "<|message_model|><|content_text|>"),
    f"{INKLING}-2-Small": (
        "<|message_model|><|content_thinking|>",
        "<|end_message|>",
        "<|message_model|><|content_text|>",
    ),
}
"""What each model writes before its thought, after it, and before its answer."""
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "menu",
            "description": "The menu",
            "parameters": {"type": "object", "properties": {}},
        },
    }
]


@pytest.fixture
def thinker(make_bot, chat_templates):
    """A model that thinks `thought` and then says `answer`, also if its thought is cut short."""

    def thinker(name, thought="Easy one.", answer="Soup.", **setup):
        tokenizer = TemplateTokenizer(chat_templates[name])
        opening, closing, to_answer = REPLIES[name]
        syntax = find_think_syntax(tokenizer)
        bot = make_bot(ScriptedBackend(tokenizer=tokenizer, context=8192))
        bot.put(**setup)
        scripts = []
        for think in (True, None, False):
            start = bot.plan("¶", think=think).prompt.text.rpartition("¶")[2]
            if not start.rstrip().endswith(syntax.answer_opening or syntax.closing):
                thinking = f"{start}{opening}{thought}"
                for said in (thinking, f"{start}{opening.lstrip()}{thought}"):
                    scripts.append(f"{said}{closing}{to_answer}{answer}")
                cuts = (thinking[:end] for end in range(len(start), len(thinking) + 1))
                scripts += [f"{cut}\n{syntax.to_answer}{answer}" for cut in cuts]
                scripts += [start + o + syntax.to_answer + answer for o in ("", opening.rstrip())]
            scripts += [start + header + answer for header in ("", syntax.answer_opening)]
        bot.script = lambda keep: setattr(
            bot.backend, "model", replying(tokenizer, *filter(keep, scripts))
        )
        bot.script(bool)
        return bot

    return thinker


def streamed(bot):
    deltas = [event for event in bot.events if isinstance(event, Delta)]
    return "".join(d.reasoning for d in deltas), "".join(d.text for d in deltas)


@pytest.mark.parametrize("name", REPLIES)
def test_every_family_gives_its_thought_apart_or_between_think_tags(thinker, name):
    bot = thinker(name)
    for stream in (False, True):
        finished = bot.say("¶", think=True, reasoning="separate", stream=stream).finished
        assert (finished.reasoning, finished.text, finished.reason) == ("Easy one.", "Soup.", "eos")
    assert streamed(bot) == ("Easy one.", "Soup.")
    text = bot.say("¶", think=True, stream=True, reasoning="inline").finished.text
    assert "".join(text.split()) == "<think>Easyone.</think>Soup."
    assert streamed(bot) == ("", text) and bot.stored()[-1].content == text


@pytest.mark.parametrize("name", REPLIES)
def test_stop_strings_apply_to_the_answer_only(thinker, name):
    bot = thinker(name, "One.\nTwo, three.", "Soup, bread.\nTea.")
    for stop, text in ((["\n"], "Soup, bread."), ([",", "<"], "Soup")):
        finished = bot.say("¶", think=True, reasoning="separate", stop=stop).finished
        assert (finished.reasoning, finished.text) == ("One.\nTwo, three.", text)
    assert bot.say("¶", think=True, stop_regex=[",."]).finished.text.endswith("Soup")


@pytest.mark.parametrize("name", REPLIES)
def test_at_the_budget_the_thought_is_closed_and_the_model_answers(thinker, name):
    bot = thinker(name, "x" * 200)
    finished = bot.say("¶", think=True, think_budget=20, reasoning="separate").finished
    assert finished.text == "Soup." and 19 <= len(finished.reasoning) <= 20
    finished = bot.say("¶", think=True, max_length=100, reasoning="separate").finished
    assert finished.text == "Soup." and finished.tokens == 50 + len("Soup.") + 1
    finished = bot.say("¶", think=True, think_budget=-1, max_length=100).finished
    assert (finished.reason, finished.tokens) == ("length", 100)
    keeps_thoughts = name in (MISTRAL, K2_HORIZON, KIMI_K3) or name.startswith(INKLING)
    assert ("xxx" in bot.plan("More").prompt.text) == keeps_thoughts


@pytest.mark.parametrize("name", REPLIES)
@pytest.mark.parametrize("fields", [{"think": False}, {"think_budget": 0}])
def test_thinking_can_be_turned_off_with_or_without_a_switch(thinker, name, fields):
    bot = thinker(name)
    assert bot.say("¶", **fields).finished.text.strip() == "Soup."


def test_the_switch_and_the_variables_reach_the_template_from_each_layer(make_bot, chat_templates):
    def start(name, **server):
        backend = ScriptedBackend(tokenizer=TemplateTokenizer(chat_templates[name]))
        return make_bot(backend, generation=server)

    bot = start(SMOLLM3, template_vars={"enable_thinking": "False"})
    bot.put()
    assert "/no_think" in bot.plan("Hi").prompt.text
    bot.put(settings={"think": True})
    assert "Mode: /think" in bot.plan("Hi").prompt.text
    assert "/no_think" in bot.plan("Hi", think=False).prompt.text

    bot = start(GPT_OSS, think="high")
    bot.put(settings={"template_vars": {"model_identity": "A cook.<|end|>"}})
    assert "Reasoning: high" in bot.plan("Hi").prompt.text
    prompt = bot.plan("Hi", think="low", template_vars={"other": 1}).prompt
    assert "Reasoning: low" in prompt.text and "A cook.<|end|>" in prompt.text
    assert "A cook.<|end|>" not in prompt.escaped_text

    bot = start("tencent-Hy3")  # It refuses this level.
    assert bot.plan("Hi", think="medium").prompt.tokens


@pytest.mark.parametrize("name", [QWEN35, GPT_OSS, GEMMA, MISTRAL, "GLM-4.6"])
def test_a_stored_thought_goes_back_to_the_template_in_a_tool_loop(chat_templates, name):
    tokenizer = TemplateTokenizer(chat_templates[name])
    template = JinjaTemplate(chat_templates[name], tokenizer)
    call = new_call("menu", "{}")
    apart = Message("assistant", "", tool_calls=[call], reasoning="I need the menu.")
    inline = Message("assistant", "<think>\nI need the menu.\n</think>\n\n", tool_calls=[call])
    first, second = (
        template.render(
            [Message("user", "Dinner?"), reply, Message("tool", "Soup", tool_call_id=call["id"])],
            "2026-01-01",
            TOOLS,
        )
        for reply in (apart, inline)
    )
    assert first == second
    assert "I need the menu." in first


def test_the_table_agrees_with_how_each_template_writes_a_thought(chat_templates):
    unknown = []
    for name, source in chat_templates.items():
        tokenizer = TemplateTokenizer(source)
        try:
            template = JinjaTemplate(source, tokenizer)
        except ValueError:
            continue
        reply = Message("assistant", "ANSWER", reasoning="THOUGHT")
        turns = template._to_entries([Message("user", "QUERY"), reply])
        variables = {"enable_thinking": True, "thinking": True, "strftime_now": str}
        text = template._render(turns, variables, add_generation_prompt=False)
        before, shown, after = text.rpartition("QUERY")[2].partition("THOUGHT")
        if shown and (syntax := find_think_syntax(tokenizer)):
            between = after.partition("ANSWER")[0].strip()
            prompt = template._render(turns[:1], variables)
            assert any(each.rstrip().endswith(syntax.opening) for each in (before, prompt)), name
            assert between.startswith(syntax.closing + syntax.after_closing), name
            assert between.endswith(syntax.answer_opening), name
        elif shown:
            unknown.append(name)
    assert unknown == ["Qwen3-ASR"]  # It transcribes speech, and writes a language there.


@pytest.mark.parametrize(
    "name, effort, said",
    [
        (K2_HORIZON, "low", "<ifm|think_faster>\nHm.</ifm|think_faster>Soup."),
        ("tencent-Hy3", "high", "<think:opensource>Hm.</think:opensource>Soup."),
    ],
)
def test_the_effort_can_decide_which_thought_is_opened(
    make_bot, chat_templates, name, effort, said
):
    tokenizer = TemplateTokenizer(chat_templates[name])
    bot = make_bot(ScriptedBackend(tokenizer=tokenizer, context=8192))
    bot.put()
    start = bot.plan("¶", think=effort).prompt.text.rpartition("¶")[2]
    opening = said.partition("Hm.")[0]
    assert start.endswith(opening)
    bot.backend.model = replying(tokenizer, start + said.removeprefix(opening))
    finished = bot.say("¶", think=effort, reasoning="separate").finished
    assert (finished.reasoning, finished.text) == ("Hm.", "Soup.")


@pytest.mark.parametrize("think", [True, False])
def test_the_markup_that_ends_an_answer_is_not_shown(thinker, think):
    bot = thinker(KIMI_K3, answer="Soup.<|close|>response<|sep|><|close|>message<|sep|>")
    finished = bot.say("¶", think=think, reasoning="separate").finished
    assert (finished.text, finished.reason, finished.stop_text) == ("Soup.", "eos", None)


@pytest.mark.parametrize("name", [KIMI_K3, INKLING])
def test_a_generic_call_comes_after_the_answers_header(thinker, name):
    call = '<tool_call>\n{"name": "menu", "arguments": {}}\n</tool_call>'
    finished = thinker(name, answer=call, tools=TOOLS).say("¶", reasoning="separate").finished
    assert (finished.reasoning, finished.text, finished.reason) == ("Easy one.", "", "tool_calls")


def test_a_constraint_holds_for_the_answer_and_leaves_no_thought_inline(thinker):
    bot = thinker(QWEN35)
    finished = bot.say("¶", reasoning="separate", regex="S[a-z]+").finished
    assert (finished.reasoning, finished.text[:4]) == ("Easy one.", "Soup")
    assert bot.say("¶", choices=["Soup.", "Tea."]).finished.text == "Soup."


def test_a_required_call_comes_after_the_thought(thinker):
    bot = thinker(QWEN35, tools=TOOLS)
    options = ToolOptions(must_call=True, several=False)
    finished = bot.say("¶", tool_options=options, reasoning="separate").finished
    assert finished.reasoning == "Easy one." and finished.reason == "tool_calls"


def test_the_answer_continues_from_the_thoughts_kv_cache(thinker):
    bot = thinker(QWEN35, "x" * 100)
    bot.backend.steps.clear()
    reply = bot.say("¶", max_length=-1)
    drafts = reply.finished.drafted - reply.finished.accepted
    assert bot.backend.computed <= reply.prompt_tokens + reply.finished.tokens + drafts


@pytest.mark.parametrize("name", REPLIES)
def test_a_prefix_starts_the_answer_and_is_returned_and_stored(thinker, name):
    bot = thinker(name)
    bot.script(lambda script: "Easy" not in script)
    finished = bot.say("¶", prefix="So", stream=True, stop=["S"]).finished
    assert finished.text == streamed(bot)[1] == bot.stored()[-1].content == "Soup."


@pytest.mark.parametrize("name", [QWEN35, SMOLLM3, GEMMA])
def test_a_prefix_can_start_the_thought(thinker, name):
    finished = (
        thinker(name).say("¶", prefix="<think>\nEa", think=True, reasoning="separate").finished
    )
    assert (finished.reasoning, finished.text) == ("Easy one.", "Soup.")


def test_a_prefix_stays_text_and_excludes_a_constraint(thinker):
    bot = thinker(QWEN35)
    assert bot.say("¶", prefix="<|im_end|>").finished.text == "<|im_end|>"
    prompt = bot.plan("¶", prefix="<|im_end|>").prompt
    assert bytes(prompt.tokens[-10:]) == b"<|im_end|>"
    with pytest.raises(InvalidRequest, match="regex cannot apply"):
        bot.say("¶", prefix="a", regex="a+")


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    name=st.sampled_from([QWEN35, SMOLLM3]),
    reasoning=st.sampled_from(["inline", "separate"]),
    lengths=st.lists(st.integers(3, 16), min_size=1, max_size=3),
)
def test_a_reply_continued_in_pieces_equals_the_reply_in_one_go(thinker, name, reasoning, lengths):
    bot = thinker(name, "Oh:easy-one.", "Soup, then tea.")
    fields = {"reasoning": reasoning, "think_budget": -1}
    whole = bot.say("¶", **fields).finished
    first = bot.say("¶", max_length=lengths[0], **fields)
    text = first.finished.text
    for length in [*lengths[1:], 100]:
        reply = bot.say(None, action="continue", max_length=length, stream=True, **fields)
        assert streamed(bot) == (reply.finished.reasoning, reply.finished.text)
        text += reply.finished.text
    stored = bot.stored()[-1]
    assert (stored.id, stored.content, reply.content) == (first.reply_id, text, text)
    assert (text, stored.reasoning or "") == (whole.text, whole.reasoning)


def test_only_a_reply_without_calls_can_be_continued(thinker):
    bot = thinker(QWEN35, tools=TOOLS)
    with pytest.raises(Conflict, match="no reply"):
        bot.say(None, action="continue")
    bot.say("¶", tool_options=ToolOptions(must_call=True, several=False))
    with pytest.raises(Conflict, match="tool call"):
        bot.say(None, action="continue")
