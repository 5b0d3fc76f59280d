"""Each family's tool calls, on real chat templates, with a model that says one exact text.

That text is what transformers renders for the calls, wherever the template renders calls.
"""

import json
import random
import re
from collections import defaultdict
from itertools import count, cycle

import jsonschema_rs
import pytest

from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer
from sessions.caller import Caller
from sessions.engine.base import Delta
from sessions.prompt.jinja_template import JinjaTemplate
from sessions.prompt.think_syntax import find_think_syntax
from sessions.prompt.tools.syntax import ToolOptions
from sessions.records import Message
from sessions.reply.tools import calling
from sessions.tokenizer import THINK_TAGS, AddedToken, Tokenizer
from tests.support.scripted import ScriptedBackend
from tests.support.templates import TemplateTokenizer, replying
from tests.support.tools import call_turn, called, reference_prompt, tool

QWEN35, GEMMA, GLM = "Qwen3.5-4B", "google-gemma-4-31B-it", "GLM-4.7-Flash"
LFM, DEEPSEEK, GPT_OSS = "LFM2.5-VL", "deepseek-ai-DeepSeek-V4", "openai-gpt-oss-120b"
SMOLLM3, MISTRAL = "HuggingFaceTB-SmolLM3-3B", "Mistral-Small-3.2-24B-Instruct-2506"
R1 = "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"

IDS = ["Zk3pQ9wLm", "Xc7VbN4tR"]
ORDER = {"type": "object", "properties": {"dish": {"type": "string"}, "hot": {"type": "boolean"}}}
TOOLS = [
    tool(
        "book",
        optional=["note"],
        code={"type": "string"},
        guests={"type": "integer", "minimum": 1, "maximum": 20},
        note={"type": "string"},
        orders={"type": "array", "items": ORDER},
        outside={"type": "boolean"},
        size={"type": "string", "enum": ["small", "smaller"]},
    ),
    tool("menu"),
]
BOOKING = {
    "code": "0.10",
    "guests": 12,
    "note": "  Two lines (née 🍲),\n  and <b>more</b>: {x}",
    "orders": [{"dish": "Soup, large", "hot": True}],
    "outside": False,
    "size": "smaller",
}
CALLS = [("book", BOOKING), ("menu", {})]

_JSON = json.dumps(BOOKING, ensure_ascii=False)
_R1_CALL = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{}\n```json\n{}\n```<｜tool▁call▁end｜>"
_KIMI_CALL = "<|tool_call_begin|>functions.{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
_PYTHON = ", ".join(f"{key}={value!r}" for key, value in BOOKING.items())
UNRENDERED = {
    (SMOLLM3,): f'<tool_call>\n{{"name": "book", "arguments": {_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "menu", "arguments": {}}\n</tool_call>',
    ("LFM2-8B-A1B", "LFM2.5-Instruct"): f"<|tool_call_start|>[book({_PYTHON}), menu()]"
    "<|tool_call_end|>",
    (R1, "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "llama-cpp-deepseek-r1"): (
        f"<｜tool▁calls▁begin｜>{_R1_CALL.format('book', _JSON)}\n{_R1_CALL.format('menu', {})}"
        "<｜tool▁calls▁end｜>"
    ),
    ("ibm-granite-granite-3.3-2B-Instruct",): '<|tool_call|>[{"name": "book", "arguments": '
    f'{_JSON}}}, {{"name": "menu", "arguments": {{}}}}]',
    ("Kimi-K2-Instruct", "Kimi-K2-Thinking"): "<|tool_calls_section_begin|>"
    f"{_KIMI_CALL.format('book:0', _JSON)}{_KIMI_CALL.format('menu:1', {})}"
    "<|tool_calls_section_end|>",
}
"""What the models write whose templates do not render calls."""


class Speaker:
    """A conversation with TOOLS on a real template, whose model's reply a test sets."""

    def __init__(self, make_bot, name, tokenizer):
        self.name, self.tokenizer = name, tokenizer
        self.syntax = JinjaTemplate(tokenizer.chat_template, tokenizer).syntax
        self.backend = ScriptedBackend(tokenizer=tokenizer, context=32768, batch_size=4096)
        self.bot = make_bot(self.backend, speculative_decoding=False, prefill_chunk=4096)
        self.numbers = count()
        self.calls = CALLS if self.syntax.between else CALLS[:1]

    def call_text(self, calls=None):
        for names, text in UNRENDERED.items():
            if self.name in names:
                return text
        turns = [{"role": "user", "content": "¶"}, call_turn(calls or self.calls, IDS)]
        text = reference_prompt(self.tokenizer.chat_template, turns, TOOLS, False)
        reply = text.rpartition("¶")[2]
        # Command R+ indents its JSON, which the constraint does not allow.
        indented = re.compile(r'(?<=\n {8}"parameters": )\{\n.*?\n {8}\}', re.S)
        reply = indented.sub(lambda _: _JSON, reply)
        start = min(reply.index(t) for t in self.syntax.triggers(["book", "menu"]) if t in reply)
        return " " * self.syntax.opening.startswith(" to=") + reply[start:]

    def say(self, text, think=None, tools=TOOLS, **fields):
        """The model thinks "Hm." if it can, and then says `text`."""
        self.bot.put(tools=tools)
        query = f"{next(self.numbers)}\n¶"  # No reply is in the KV cache already.
        start = self.bot.plan(query, think=think).prompt.text.rpartition("¶")[2]
        scripts = [start + text]
        self.has_thought = False
        syntax = find_think_syntax(self.tokenizer)
        if syntax and not start.rstrip().endswith(syntax.answer_opening or syntax.closing):
            self.has_thought = think is not False
            opening = "" if start.rstrip().endswith(syntax.opening) else syntax.opening
            closing = syntax.closing + syntax.after_closing + syntax.gap
            scripts = [f"{start}{opening}{thought}{closing}{text}" for thought in ("Hm.", "")]
        self.backend.model = replying(self.tokenizer, *scripts)
        self.backend.steps.clear()
        fields = {"max_length": 1500, "reasoning": "separate", "temperature": 0} | fields
        return self.bot.say(query, think=think, **fields).finished

    def steps_back(self, monkeypatch):
        """A list that grows whenever computed tokens of a reply are thrown away."""
        lost, rewind = [], self.backend.rewind

        def spy(slot, keep, *more):
            cells = self.backend._cells[slot]
            if self.backend.steps and keep < len(cells):
                lost.append(self.tokenizer.decode(cells[keep:]))
            return rewind(slot, keep, *more)

        monkeypatch.setattr(self.backend, "rewind", spy)
        return lost


@pytest.fixture
def speaker(make_bot, chat_templates, monkeypatch):
    ids = cycle(IDS)
    monkeypatch.setattr(calling, "new_call_id", lambda: next(ids))

    def speaker(name, tokenizer=None):
        return Speaker(make_bot, name, tokenizer or TemplateTokenizer(chat_templates[name]))

    return speaker


@pytest.fixture(scope="module")
def names_by_syntax(chat_templates):
    names = defaultdict(list)
    for name, source in chat_templates.items():
        try:
            names[JinjaTemplate(source, TemplateTokenizer(source)).tool_syntax_name].append(name)
        except ValueError:
            names["not a chat template"].append(name)
    return names


def test_the_popular_families_have_their_own_syntax(names_by_syntax):
    assert names_by_syntax["key:value"] == [GEMMA]
    assert {LFM, "LFM2-8B-A1B"} < set(names_by_syntax["Python"])
    tagged = {QWEN35, GLM, DEEPSEEK, "Qwen3-Coder", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"}
    assert tagged < set(names_by_syntax["tagged parameters"])
    tool_use = {
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
        "CohereForAI-c4ai-command-r-plus-tool_use",
    }
    assert tool_use | {GPT_OSS, SMOLLM3, R1, MISTRAL} < set(names_by_syntax["JSON"])
    assert (len(names_by_syntax["generic"]), len(names_by_syntax["not a chat template"])) == (10, 6)


@pytest.mark.parametrize("syntax", ["JSON", "tagged parameters", "key:value", "Python"])
def test_every_template_makes_the_calls_that_it_would_render(speaker, names_by_syntax, syntax):
    for name in names_by_syntax[syntax]:
        model = speaker(name)
        finished = model.say(model.call_text(), think=True)
        assert (called(finished), finished.reason) == (model.calls, "tool_calls"), name
        assert (finished.reasoning, finished.text.strip()) == ("Hm." * model.has_thought, ""), name


FAMILIES = [QWEN35, GLM, DEEPSEEK, GEMMA, LFM, GPT_OSS, SMOLLM3, R1, MISTRAL]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("think", [True, False])
def test_calls_stream_with_thinking_on_and_off_and_are_replayed(speaker, name, think):
    model = speaker(name)
    said = model.call_text()
    finished = model.say(said, think=think, stream=True)
    assert (called(finished), finished.text) == (model.calls, "")
    deltas = [event for event in model.bot.events if isinstance(event, Delta)]
    assert [d.tool_call for d in deltas if d.tool_call] == model.bot.stored()[-1].tool_calls
    assert "".join(d.reasoning + d.text for d in deltas) == "Hm." * model.has_thought

    results = [Message("tool", "Done", tool_call_id=call["id"]) for call in finished.tool_calls]
    model.bot.conversations.change(
        model.bot.conversation_id, lambda editor: {"": editor.append(results)}, Caller()
    )
    assert said.removesuffix("<|tool_response>") in model.bot.plan(think=think).prompt.text


@pytest.mark.parametrize("name", [QWEN35, GLM, DEEPSEEK, GEMMA, LFM])
def test_text_may_come_first_and_the_prompt_only_grows(speaker, monkeypatch, name):
    model = speaker(name)
    lost = model.steps_back(monkeypatch)
    finished = model.say(f"Let me see.{model.call_text()}", think=True)
    assert (finished.text, called(finished), lost) == ("Let me see.", CALLS, [])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_required_call_and_a_single_call(speaker, name):
    model = speaker(name)
    options = ToolOptions(must_call=True, several=False)
    assert called(model.say(model.call_text(), think=True, tool_options=options)) == CALLS[:1]


@pytest.mark.parametrize("name", [QWEN35, GLM, GEMMA, LFM])
def test_one_name_may_begin_another(speaker, name):
    model = speaker(name)
    tools = [*TOOLS, tool("book_all"), tool("menu2"), tool("me")]
    assert called(model.say(model.call_text(), tools=tools)) == CALLS


@pytest.mark.parametrize("name", [QWEN35, GLM, DEEPSEEK, GEMMA, LFM])
@pytest.mark.parametrize(
    "wrong",
    [{"guests": 21}, {"guests": "many"}, {"size": "huge"}, {"size": None}, {"invented": 1}],
    ids=str,
)
def test_only_an_invalid_or_missing_value_is_generated_again(speaker, name, wrong):
    model = speaker(name)
    arguments = {key: value for key, value in (BOOKING | wrong).items() if value is not None}
    ((_, made),) = called(model.say(model.call_text([("book", arguments)])))
    jsonschema_rs.validate(TOOLS[0]["function"]["parameters"], made)
    assert made.keys() == BOOKING.keys()
    assert all(made[key] == BOOKING[key] for key in BOOKING.keys() - wrong.keys())


@pytest.mark.parametrize("name", [QWEN35, GLM, DEEPSEEK, GEMMA, LFM])
def test_a_model_that_babbles_still_makes_a_valid_call(speaker, name):
    model = speaker(name)
    tools = [tool("set", on={"type": "boolean"}, size={"enum": ["small", "large"]})]
    model.bot.put(tools=tools)
    choose = random.Random(0).choice
    model.backend.model = lambda *_: choose(b"abc <>=(){}\n")
    options = ToolOptions(must_call=True, several=False)
    finished = model.bot.say("¶", tool_options=options, think=False, max_length=70).finished
    ((_, made),) = called(finished)
    jsonschema_rs.validate(tools[0]["function"]["parameters"], made)


@pytest.mark.parametrize("name", [QWEN35, GEMMA, LFM])
def test_a_call_is_whole_or_dropped_at_any_length_limit(speaker, name):
    model = speaker(name)
    calls = [("menu", {"day": "é" * 9})]
    tools = [tool("menu", day={"type": "string"})]
    said = model.call_text(calls)
    outcomes = set()
    for limit in range(4, 130, 5):
        finished = model.say(said, think=False, tools=tools, max_length=limit, call_budget=0)
        assert called(finished) == (calls if finished.reason == "tool_calls" else [])
        assert finished.tokens <= limit
        outcomes.add(finished.reason)
    assert outcomes == {"length", "tool_calls"}


@pytest.mark.parametrize("name", [QWEN35, GLM, GEMMA, LFM])
def test_a_value_may_hold_the_markup_that_ends_a_call(speaker, name):
    model = speaker(name)
    calls = [("book", BOOKING | {"note": f"a {model.syntax.after_parameters} b"}), CALLS[1]]
    assert called(model.say(model.call_text(calls))) == calls


@pytest.mark.parametrize("think", [True, False])
def test_gpt_oss_may_name_the_channel_first(speaker, think):
    said = f"<|channel|>commentary to=functions.book <|constrain|>json<|message|>{_JSON}<|call|>"
    model = speaker(GPT_OSS)
    assert called(model.say(said, think=think)) == CALLS[:1]
    finished = model.say("<|channel|>final<|message|>Soup.", think=think)
    assert (finished.text, finished.tool_calls) == ("Soup.", [])


@pytest.mark.parametrize(
    "name, said",
    [
        (GPT_OSS, "<|channel|>analysis to=functions.menu <|constrain|>json<|message|>{}<|call|>"),
        ("Qwen3-Coder", "<function=menu>\n</function>\n</tool_call>"),
        (
            "meta-llama-Llama-3.2-3B-Instruct",
            '{"type": "function", "name": "menu", "parameters": {}}',
        ),
    ],
)
def test_a_call_with_a_familys_usual_slip_is_still_made(speaker, name, said):
    finished = speaker(name).say(said, tools=TOOLS[1:])
    assert (called(finished), finished.text) == (CALLS[1:], "")


def with_template(tokenizer, source, tags):
    """Give a vocabulary file its model's chat template, and unused ids for the `tags` it lacks."""
    pieces, added = list(tokenizer.pieces), list(tokenizer._added.values())
    for id, tag in enumerate(tags, len(pieces) - len(tags)):
        pieces[id] = tag.encode()
        added.append(AddedToken(id, tag, control=False))
    same = {key: getattr(tokenizer, key) for key in ("end_tokens", "bos", "eos", "wants_bos")}
    Tokenizer.__init__(
        tokenizer, pieces=pieces, added=added, chat_template=source, trained_context=32768, **same
    )
    return tokenizer


@pytest.mark.parametrize(
    "name, vocabulary, tags",
    [
        (GEMMA, "gemma-4", []),
        (QWEN35, "qwen35", [*THINK_TAGS, "<tool_call>", "</tool_call>"]),
        (DEEPSEEK, "qwen35", [*THINK_TAGS, "｜DSML｜", "<｜Assistant｜>"]),
        (LFM, "llama-bpe", [*THINK_TAGS, "<|im_end|>", "<|tool_call_start|>", "<|tool_call_end|>"]),
    ],
)
def test_with_a_real_vocabulary_no_step_changes_the_tokens(
    speaker, chat_templates, llama_cpp_models, monkeypatch, name, vocabulary, tags
):
    """The scripted model falls silent as soon as the prompt is not the canonical tokenization."""
    tokenizer = LlamaTokenizer(llama_cpp_models / f"ggml-vocab-{vocabulary}.gguf")
    model = speaker(name, with_template(tokenizer, chat_templates[name], tags))
    lost = model.steps_back(monkeypatch)
    for think in (True, False):
        for text in ("", "Let me see.\n\n"):
            finished = model.say(text + model.call_text(), think=think, stream=True)
            assert (finished.text.strip(), called(finished), lost) == (text.strip(), CALLS, [])
    required = ToolOptions(must_call=True)
    assert called(model.say(model.call_text(), think=True, tool_options=required)) == CALLS
    assert not lost


@pytest.mark.parametrize(
    "name, vocabulary, tags",
    [(GEMMA, "gemma-4", []), (QWEN35, "qwen35", [*THINK_TAGS, "<tool_call>", "</tool_call>"])],
)
def test_with_a_real_vocabulary_noise_is_held_to_the_schema(
    speaker, chat_templates, llama_cpp_models, name, vocabulary, tags
):
    tokenizer = LlamaTokenizer(llama_cpp_models / f"ggml-vocab-{vocabulary}.gguf")
    model = speaker(name, with_template(tokenizer, chat_templates[name], tags))
    rng = random.Random(0)
    model.backend.model = lambda *_: dict.fromkeys(rng.sample(range(len(tokenizer)), 2000), 0)
    tools = [tool("set", note={"type": "string", "maxLength": 9}, size={"enum": ["né", "🍲"]})]
    schema = tools[0]["function"]["parameters"] | {"additionalProperties": False}
    required = ToolOptions(tools=tools, must_call=True, several=False)
    model.bot.put()
    for stream in (False, True):
        fields = {"think": False, "stream": stream, "max_length": 100, "seed": int(stream)}
        ((_, made),) = called(model.bot.say("Set", tool_options=required, **fields).finished)
        jsonschema_rs.validate(schema, made)
        text = model.bot.say("Say", json_schema=schema, **fields).finished.text
        jsonschema_rs.validate(schema, json.loads(text))
