"""Conversations on models that cannot rewind: what a prompt costs, and that its logits are right.

The cost is measured against a perfect cache, which could reuse any prefix of any earlier request.
"""

import pytest

from sessions.backends.base import Chunk
from sessions.backends.loader import load_backend
from sessions.caller import Caller
from sessions.config.settings import ModelSettings
from sessions.params.sampling import DEFAULT_PARAMS
from sessions.prompt.builder import Chat
from sessions.prompt.tools.syntax import ToolOptions, new_call
from sessions.records import ConversationId, Message
from tests.support.cache_meter import Meter
from tests.support.engine import settle
from tests.support.logits import ROUNDING, gap
from tests.support.scripted import ScriptedBackend
from tests.support.templates import TemplateTokenizer
from tests.support.tiny import build_model
from tests.support.tiny_gguf import write_gguf

pytestmark = pytest.mark.usefixtures("quick_idle")

ALLOWANCE = 16
QWEN35 = "Qwen3.5-4B"
PERSONA = ("system", "You keep the lighthouse, and you answer in few words. " * 3)
HISTORY = [
    message
    for day in range(3)
    for message in [
        ("user", f"What did you see from the tower on day {day}?"),
        ("assistant", f"On day {day} I saw {day + 2} ships and a great many gulls."),
    ]
]
THOUGHT = "The lamp needs oil, the stairs are steep, and the tide turns at noon. " * 2
ANSWER = "The weather is fair, and the lamp is lit."


@pytest.fixture
def meter(monkeypatch):
    # Requests skip no checkpoint here, so that one in the wrong place shows.
    monkeypatch.setattr("sessions.engine.kv_cache.checkpoints._SLACK_FOR_REQUESTS", 4)
    return Meter(monkeypatch)


def qwen_script(answer=ANSWER):
    return f"<|im_end|>\n<|im_start|>assistant\n<think>\n{THOUGHT}\n</think>\n\n{answer}"


def complete_chat(bot, messages, tools=None, **fields):
    """As /v1/chat/completions does. Returns the reply as a message."""
    messages = [each if isinstance(each, Message) else Message(*each) for each in messages]

    def build(prompts, params):
        return prompts.for_messages(
            bot.profile.format, Chat(messages, ToolOptions(tools=tools)), params
        )

    *_, reply = bot.stateless(build, reasoning="separate", **fields)
    return reply.message(0)


def edit(bot, change):
    bot.conversations.change(bot.conversation_id, lambda editor: {"": change(editor)}, Caller())


def everyday_use(restart, meter, pause=False, **fields):
    """The waste of each thing that users do, by name. `restart` returns a bot on the same data."""
    bot = restart()
    waste = {}

    def say(name, text, **more):
        if pause:
            settle(bot.engine)
        waste[name] = meter.waste(bot.say, text and f"{text}¶", **fields, **more)

    bot.put(PERSONA, *HISTORY)
    say("first turn", "Is it windy?")
    say("next turn", "And tomorrow?")
    say("regenerate", None, action="regenerate")
    edit(bot, lambda editor: editor.undo())
    say("undo", "What about the day after?")
    say("context", "Who is there?", context="A boat has moored at the jetty below the tower.")
    say("after context", "Let them in.")
    bot = restart()
    say("restart", "Still there?")
    bot = restart()
    say("regenerate after a restart", None, action="regenerate")
    bot = restart()
    edit(bot, lambda editor: editor.undo())
    say("undo after a restart", "Hello again.")
    if not pause:  # The KV cache file has the removed text, so it is gone. Prefetch makes it anew.
        del waste["undo after a restart"]
    fork = ConversationId("fork")
    bot.conversations.fork(bot.conversation_id, fork, None, Caller())
    bot.conversation_id = fork
    say("fork", "Take the other road.")
    bot.conversation_id = ConversationId("visitor")
    bot.put(PERSONA)
    say("shared persona", "Good evening.")
    messages = [("system", "Be brief, but be kind to strangers."), *HISTORY, ("user", "Cold?¶")]
    messages += [complete_chat(bot, messages, **fields), ("user", "How cold?¶")]
    waste["stateless"] = meter.waste(complete_chat, bot, messages, **fields)
    return waste


def too_costly(waste):
    return {name: tokens for name, tokens in waste.items() if tokens > ALLOWANCE}


TRANSFORMERS = {
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "gpt_oss": {
        "sliding_window": 64,
        "head_dim": 16,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
    },
}


@pytest.mark.parametrize(
    "architecture, settings, pause",
    [
        ("qwen35", {"flash_attention": "on"}, False),
        ("qwen35", {"flash_attention": "off", "slots": 1}, True),
        ("gemma3", {"flash_attention": "on"}, True),
        ("gemma3", {"flash_attention": "off", "slots": 1}, False),
        ("qwen3_5_text", {"backend": "transformers", "device": "cpu"}, False),
        ("gpt_oss", {"backend": "transformers", "device": "cpu"}, True),
    ],
)
def test_real_runtimes_compute_only_new_tokens_and_get_a_cold_runs_logits(
    make_bot, meter, chat_templates, tmp_path, architecture, settings, pause
):
    template = chat_templates[QWEN35]
    if config := TRANSFORMERS.get(architecture):
        model = build_model(
            tmp_path / "model", "qwen2", template, model_type=architecture, **config
        )
    else:
        model = write_gguf(tmp_path / "model.gguf", architecture, template)
    meter.script = qwen_script().replace(THOUGHT, THOUGHT[:30])
    given = ModelSettings(model=str(model), length=2048, threads=1, **settings)

    def restart():
        return make_bot(load_backend(given), prefetch=pause)

    assert too_costly(everyday_use(restart, meter, pause, max_length=400)) == {}
    cold = load_backend(given)
    for seen in meter.seen:
        cold.rewind(0, 0)
        for start in range(0, len(seen.prompt), cold.batch_size):
            [logits] = cold.forward([Chunk(0, seen.prompt[start : start + cold.batch_size])])
        assert gap(seen.logits[None], logits) < ROUNDING
    cold.close()


def hybrid(template, **options):
    tokenizer = TemplateTokenizer(template)
    return ScriptedBackend(tokenizer=tokenizer, context=16384, can_rewind=False, **options)


@pytest.mark.parametrize(
    "name, pause",
    [
        ("LFM2.5-Instruct", False),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", True),
        ("ibm-granite-granite-4.0", True),
        ("google-gemma-4-31B-it", False),
        ("mistralai-Mistral-Nemo-Instruct-2407", False),  # Moves the system text to the last query.
    ],
)
def test_the_checkpoints_suit_each_familys_template(make_bot, meter, chat_templates, name, pause):
    backends = []

    def restart():
        backends.append(hybrid(chat_templates[name]))
        return make_bot(backends[-1], prefetch=pause)

    assert too_costly(everyday_use(restart, meter, pause, max_length=60)) == {}
    assert not any(backend.wrong_checkpoints for backend in backends)


@pytest.fixture
def qwen(make_bot, meter, chat_templates):
    """A scripted hybrid with Qwen3.5's template and some history."""
    bot = make_bot(hybrid(chat_templates[QWEN35], slots=2))
    bot.put(PERSONA, *HISTORY)
    meter.script = qwen_script()
    return bot


@pytest.mark.parametrize("undoes", [False, True])
def test_a_history_that_was_only_prefetched_can_be_regenerated_or_undone(
    make_bot, chat_templates, undoes
):
    bot = make_bot(hybrid(chat_templates[QWEN35]), prefetch=True)
    bot.put(PERSONA, *HISTORY)
    settle(bot.engine)
    if undoes:
        edit(bot, lambda editor: editor.undo() + editor.undo())
        reply = bot.say("?", max_length=4)
    else:
        reply = bot.say(None, action="regenerate", max_length=4)
    assert reply.prompt_tokens - reply.finished.cached_tokens <= 2 * ALLOWANCE


def test_several_turns_can_be_undone(qwen, meter):
    for number in range(5):
        qwen.say(f"{number}: what now?¶")
    for _ in range(2):
        edit(qwen, lambda editor: editor.undo())
    last_exchange = len(f"<user\n4: what now?¶>\n<assistant\n{ANSWER}>\n")
    assert meter.waste(qwen.say, "Something else.¶") <= last_exchange


def test_the_next_context_window_is_prefetched(make_bot, meter, chat_templates):
    tokenizer = TemplateTokenizer(chat_templates[QWEN35])
    backend = ScriptedBackend(tokenizer=tokenizer, context=1024, can_rewind=False)
    bot = make_bot(backend, prefetch=True)
    bot.put(PERSONA, *HISTORY)
    for _ in range(12):
        settle(bot.engine)
        reply = bot.say("Go on.", max_length=40)
        assert reply.prompt_tokens - reply.finished.cached_tokens <= 6 + 2 * ALLOWANCE
    assert reply.dropped_messages


STEERING = {
    "a budget": {"think_budget": 100},
    "a constraint": {"regex": "The .*lit\\.", "reasoning": "separate"},
    "a prefix": {"prefix": "<think>\nThe lamp "},
    "a stop string": {"stop": ["and the lamp"]},
}


@pytest.mark.parametrize("name", STEERING)
def test_no_step_of_a_reply_prefills_the_thought_again(qwen, meter, name):
    fields = STEERING[name] | {"max_length": 400}
    assert meter.waste(qwen.say, "Well?¶", **fields) <= ALLOWANCE
    assert len(meter.seen) > 1
    assert meter.waste(qwen.say, "And then?¶", **fields) <= ALLOWANCE


@pytest.mark.parametrize("seed", [1, 2])
def test_a_thought_that_would_tokenize_differently_is_not_prefilled_again(
    make_bot, meter, tmp_path, seed
):
    """A random model samples broken characters, and is cut off by the budget."""
    path = write_gguf(tmp_path / "model.gguf", "qwen35")
    bot = make_bot(load_backend(ModelSettings(model=str(path), flash_attention="on", threads=1)))
    bot.put(PERSONA)
    bot.say(
        "Well?",
        max_length=120,
        think_budget=100,
        seed=seed,
        temperature=1,
        top_k=0,
        top_p=1,
        repetition_penalty=1.15,
    )
    thought, answer = meter.seen
    assert answer.sequence.cached_tokens >= len(thought.sequence.tokens) - 1 - ALLOWANCE
    assert thought.sequence.sampled > 2 * ALLOWANCE


@pytest.mark.parametrize("max_length", [60, 400])
def test_a_reply_is_continued_from_its_end(qwen, meter, max_length):
    qwen.say("Well?¶", max_length=max_length, think_budget=-1)
    assert meter.waste(qwen.say, None, action="continue") <= ALLOWANCE


def test_each_of_several_completions_reuses_the_prompt(qwen, meter):
    complete_chat(qwen, [PERSONA, *HISTORY, ("user", "Well?¶")], n=3, max_length=400)
    length = len(meter.seen[0].prompt)
    assert len(meter.seen) == 6
    assert all(seen.sequence.cached_tokens >= length - ALLOWANCE for seen in meter.seen[1:])


TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Looks it up.",
            "parameters": {"type": "object", "properties": {"place": {"type": "string"}}},
        },
    }
    for name in ("tide", "tide_table")
]


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", QWEN35])
def test_a_tool_loop_and_the_turn_after_it(make_bot, meter, chat_templates, name):
    bot = make_bot(hybrid(chat_templates[name]))
    bot.put()
    messages = [PERSONA, *HISTORY, ("user", "When is high tide?¶")]
    call = new_call("tide", '{"place": "the harbour below the old stone tower"}')
    example = Message("assistant", ANSWER, reasoning=THOUGHT.strip(), tool_calls=[call])
    result = Message("tool", "At noon.¶", tool_call_id=call["id"])

    def rendered(messages):
        messages = [each if isinstance(each, Message) else Message(*each) for each in messages]
        options = ToolOptions(tools=TOOLS)
        prompts = bot.profile.prompts
        return prompts.for_messages(bot.profile.format, Chat(messages, options), DEFAULT_PARAMS)

    for _ in range(8):
        said = rendered([*messages, example, result]).prompt.text.split("¶")[-2]
        meter.script = said[: said.index("</tool_call>")] + "</tool_call>"
        reply = complete_chat(bot, messages, TOOLS, max_length=600)
        assert reply.tool_calls
        messages += [reply, result._replace(tool_call_id=reply.tool_calls[0]["id"])]
    messages += [("assistant", "At noon."), ("user", "Thanks.¶")]
    complete_chat(bot, messages, TOOLS, max_length=600)
    assert max(seen.wasted for seen in meter.seen) <= 2 * ALLOWANCE


def test_a_model_that_can_rewind_renders_no_further_prompts(bot):
    bot.put(PERSONA)
    assert bot.plan("Hello").checkpoints == ()
