import threading

import pytest

from sessions.caller import Caller
from sessions.errors import Conflict, InvalidRequest
from sessions.records import ConversationId, Message
from sessions.summary import Summary
from tests.support.erasure import KINDS, TOOLS, edit, has_tokens, prefilled, sweep
from tests.support.memory import (
    CAT,
    INSTRUCTION,
    append,
    backend,
    lines,
    rest,
    stored,
    summarising,
)
from tests.support.scripted import EOS, IM_END
from tests.support.tiny import CHATML

SYSTEM = ("system", "You cook.")
MEMORY = {"summary": 40, "instruction": INSTRUCTION}
HEADING = "Summary of the earlier conversation:\n"


def talk(bot, numbers):
    for line in lines(numbers):
        bot.say(line.content)
        rest(bot)


def talking(bot, turns=24, **setup):
    bot.put(SYSTEM, **{"memory": MEMORY, "settings": {"max_length": 16}} | setup)
    talk(bot, range(turns))
    return bot


def summary_in_prompt(bot):
    return bot.plan("Hi").prompt.text.partition(HEADING)[2].partition("\n")[0]


def set_summary(bot, text):
    bot.conversations.set_summary(bot.conversation_id, text, Caller())


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_a_turn_computes_only_its_query_and_what_it_recalls(start, kind, slots):
    bot = start(backend(kind, CHATML, slots=slots))
    bot.put(SYSTEM, ("user", CAT), memory=MEMORY | {"recall": 100}, settings={"max_length": 16})
    starts, recalls = set(), 0
    for number in range(36):
        rest(bot)
        query = f"Line {number}: how is my cat?" if number % 3 else f"Line {number}"
        chat = bot.plan(query)
        message = chat.prompt.text.rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]
        assert prefilled(bot, query) == len(message) + 13
        recalls += bool(chat.retrieved.recalled)
        starts.add(chat.window.start)
        if chat.window.start:  # Each turn stored two messages, after the first two.
            assert summary_in_prompt(bot).startswith("From line 0 to ")
            assert stored(bot).summary.end == chat.window.start
    assert len(starts) >= 3 and recalls > 10


def test_writing_it_leaves_updated_and_the_conversations_kv_cache_alone(start):
    bot = talking(start(), 0)
    while not stored(bot).next_summary:
        reply = bot.say("Line 1, about nothing much.")
        updated = stored(bot).updated
        rest(bot)
    assert summary_in_prompt(bot) == "" and reply.dropped_messages == 0
    assert stored(bot).updated == updated
    assert prefilled(bot, "Hi") == len("Hi\nASSISTANT:")


def test_it_is_off_unless_the_conversation_or_the_server_asks(start):
    bot = talking(start(), memory={})
    assert not (stored(bot).summary or stored(bot).next_summary)
    bot = talking(start(memory=MEMORY), memory={})
    assert summary_in_prompt(bot)
    bot.put(memory={"summary": 0}, resume=True)
    assert not summary_in_prompt(bot)


class Held:
    """Holds the engine at the summary's fourth token, until a request has arrived."""

    def __init__(self):
        self.is_armed = True
        self.reached = threading.Event()
        self.go_on = threading.Event()

    def __call__(self, tokens, adapter):
        if self.is_armed and bytes(tokens[-13:]) == b"ASSISTANT:Fro":
            self.is_armed = False
            self.reached.set()
            assert self.go_on.wait(60)
        return summarising(tokens, adapter)


def held_in_a_summary(start, **settings):
    held = Held()
    bot = start(backend(model=held, slots=1), speculative_decoding=False, **settings)
    bot.put(SYSTEM, *lines(range(30)), memory=MEMORY, settings={"max_length": 16})
    assert held.reached.wait(60)
    return bot, held


def test_a_request_interrupts_it_and_it_goes_on_where_it_stopped(start):
    bot, held = held_in_a_summary(start)
    submit = bot.engine.submit
    bot.engine.submit = lambda request: (submit(request), held.go_on.set())[0]
    bot.backend.steps.clear()
    list(bot.complete("ASSISTANT:", max_length=1))
    rest(bot)
    chunks = [bytes(chunk.tokens) for step, _ in bot.backend.steps for chunk in step]
    assert chunks[0] == b"ASSISTANT:" and b"F" not in chunks
    assert stored(bot).next_summary.text.startswith("From line 0 to line ")


def test_a_move_does_not_wait_for_it_and_what_it_missed_is_caught_up(start):
    bot, held = held_in_a_summary(start)
    submit = bot.engine.submit
    bot.engine.submit = lambda request: (submit(request), held.go_on.set())[0]
    assert bot.say("Line 30").dropped_messages > 0
    rest(bot)
    assert summary_in_prompt(bot) == ""
    talk(bot, range(31, 45))
    assert summary_in_prompt(bot).startswith("From line 0 to line ")


@pytest.mark.parametrize("ending", ["delete", "edit", "stop"])
def test_it_is_dropped_if_its_messages_or_the_service_go_meanwhile(start, ending):
    bot, held = held_in_a_summary(start)
    threading.Timer(0.05, held.go_on.set).start()
    if ending == "stop":
        bot.service.close()
        bot = start()
    elif ending == "edit":
        edit(bot, lambda editor: editor.remove(editor.page(1, 1)))
    else:
        bot.conversations.delete(bot.conversation_id, Caller())
        bot.put(SYSTEM, *lines(range(1, 31)), memory=MEMORY)
    rest(bot)
    assert stored(bot).next_summary.text.startswith(f"From line {0 if ending == 'stop' else 1} to")


@pytest.mark.slow
def test_a_backlog_is_summarised_in_steps_but_not_without_end(start):
    bot = start()
    bot.put(
        SYSTEM, *lines(range(100)), ("user", "x" * 5000), *lines(range(100, 200)), memory=MEMORY
    )
    rest(bot)
    first_in_window = int(bot.plan("Hi").prompt.text.split("USER: Line ")[1].split(",")[0])
    assert summary_in_prompt(bot) == f"From line 0 to line {first_in_window - 1}."
    bot.backend.steps.clear()
    bot.put(SYSTEM, *lines(range(9000)), memory=MEMORY)
    rest(bot)
    assert summary_in_prompt(bot).startswith("From line 8") and bot.backend.computed < 60_000


@pytest.mark.parametrize("change", ["edit", "remove"])
def test_changing_a_covered_message_withdraws_it_from_the_prompt_and_every_file(
    start, tmp_path, change
):
    bot = talking(start(kv_cache_disk=100))
    secret = summary_in_prompt(bot)
    assert has_tokens(tmp_path, secret)
    messages = bot.stored()
    edit(bot, lambda editor: editor.edit(messages[-2].id, {"content": "Not covered"}))
    edit(bot, lambda editor: editor.edit(messages[1].id, {"metadata": 1}))
    bot.put(("system", "You bake."), resume=True)
    assert stored(bot).summary.text == secret

    def withdraw(editor):
        if change == "edit":
            editor.edit(messages[1].id, {"content": "Nothing"})
        else:
            editor.remove([messages[1]])
        after = editor.reread().conversation
        assert not any(each and each.text for each in (after.summary, after.next_summary))

    edit(bot, withdraw)
    rest(bot)
    assert summary_in_prompt(bot).startswith("From line 1 to")
    sweep(bot)
    bot.service.close()
    assert not has_tokens(tmp_path, secret)
    assert secret.encode() not in (tmp_path / "data/sessions.db").read_bytes()


def test_a_fork_has_only_a_summary_of_messages_that_it_has(start):
    bot = talking(start())
    summary, source = stored(bot).summary, bot.conversation_id
    for name, at, expected in (("all", None, summary), ("start", bot.stored()[3].id, None)):
        bot.conversations.fork(source, ConversationId(name), at, Caller())
        with bot.service.store.history(ConversationId(name)) as history:
            assert history.conversation.summary == expected


def test_the_users_text_stands_and_later_summaries_follow_it(start):
    bot = talking(start())
    first_in_window = stored(bot).window.start // 2
    set_summary(bot, "Hi.<|im_end|>")
    assert summary_in_prompt(bot) == "Hi.<|im_end|>"
    assert IM_END not in bot.plan("Hi").prompt.tokens  # Though this format trusts the system text.
    talk(bot, range(24, 40))
    assert stored(bot).summary.text.startswith(f"Hi.<|im_end|>\nFrom line {first_in_window} to")


def test_what_a_cleared_summary_covered_does_not_come_back(start):
    bot = talking(start())
    first_uncovered = stored(bot).next_summary.end // 2
    set_summary(bot, "")
    assert HEADING not in bot.plan("Hi").prompt.text
    talk(bot, range(24, 40))
    assert summary_in_prompt(bot).startswith(f"From line {first_uncovered} to")


def test_a_summary_that_cannot_be_shown_is_refused(start):
    bot = talking(start(), 0)
    with pytest.raises(InvalidRequest, match="longer than the 40 tokens"):
        set_summary(bot, "x" * 41)
    set_summary(bot, "x" * 40)
    bot.put(memory={"summary": 10}, resume=True)
    assert summary_in_prompt(bot) == "x" * 10
    bot.put(memory={"summary": 0}, resume=True)
    with pytest.raises(Conflict, match="memory"):
        set_summary(bot, "x")


@pytest.mark.parametrize(
    "written, kept",
    [
        ("One, 1.5. Two, 2.5. Three, 3.5. Four, 4.5. Five, 5.5. Six", "Three, 3.5. Four, 4.5."),
        (
            "- Ann: tea\n- Bob: rum\n- Cy: ale\n- Di: gin\n- Ed: milk",
            "- Bob: rum\n- Cy: ale\n- Di: gin",
        ),
        ("x" * 60, "x" * 30),
    ],
)
def test_a_summary_over_its_budget_keeps_its_last_whole_sentences(start, written, kept):
    def rambling(tokens, adapter):
        return written.encode()[len(bytes(tokens).rpartition(b"ASSISTANT:")[2])]

    bot = start(backend(model=rambling), speculative_decoding=False)
    bot.put(SYSTEM, *lines(range(30)), memory=MEMORY | {"summary": 30})
    rest(bot)
    assert f"{HEADING}{kept}\nUSER" in bot.plan("Hi").prompt.text


def test_a_model_that_pads_without_end_does_not_push_out_its_first_fact(start):
    written = "- Cats purr." + "".join(f"\n- Padding {n}." for n in range(99))

    def padding(tokens, adapter):
        return written.encode()[len(bytes(tokens).rpartition(b"ASSISTANT:")[2])]

    bot = start(backend(model=padding, context=2048), speculative_decoding=False)
    bot.put(SYSTEM, *lines(range(60), "Ann"), memory={"summary": 150})
    rest(bot)
    assert stored(bot).next_summary.text.splitlines() == [
        "- Cats purr.",
        *(f"- Padding {n}." for n in range(2)),
    ]


def test_it_keeps_the_adapter_but_not_the_constraint_or_stops(start):
    bot = start(backend(adapters=["x"], context=2048))
    settings = {"lora": "x", "choices": ["Fine."], "stop": ["line"]}
    talking(bot, 36, settings=settings, tools=TOOLS.tools)
    assert summary_in_prompt(bot).startswith("From line 0 to line")
    assert {adapter for _, adapter in bot.backend.steps[-200:]} == {"x"}


def test_a_model_that_always_thinks_writes_it_without_a_thought(start):
    def thinking(tokens, adapter):
        said = bytes(token for token in tokens if token < 256).rpartition(b"<think>")[2]
        if b"</think>" not in said:
            return ord("?")
        return [*b"A gist.", EOS][len(said.partition(b"</think>")[2].lstrip())]

    template = CHATML + "{% if add_generation_prompt %}<think>{% endif %}"
    bot = start(backend(template=template, model=thinking), speculative_decoding=False)
    bot.put(SYSTEM, *lines(range(30)), memory=MEMORY)
    rest(bot)
    assert stored(bot).next_summary.text == "A gist."


def test_a_failure_is_logged_once_and_turns_go_on(start, caplog):
    def failing(tokens, adapter):
        if INSTRUCTION.encode() in bytes(tokens):
            raise RuntimeError("the scripted fault")
        return summarising(tokens, adapter)

    bot = start(backend(model=failing))
    bot.put(SYSTEM, *lines(range(30)), memory=MEMORY)
    rest(bot)
    assert caplog.text.count("A summary could not be written") == 1
    assert prefilled(bot, "Hi") == len("Hi\nASSISTANT:")


def test_a_query_that_needs_its_space_gets_it(start):
    bot = talking(start())
    assert HEADING not in bot.plan("x" * 980).prompt.text
    assert isinstance(stored(bot).summary, Summary) and summary_in_prompt(bot)


def test_with_overflow_error_the_whole_context_is_the_historys(start):
    bot = start(memory={"recall": 300, "summary": 100})
    bot.put(SYSTEM, overflow="error", settings={"max_length": 16})
    append(bot, Message("user", "x" * 950))
    assert bot.say("Hi").prompt_tokens > 950


@pytest.mark.parametrize("text", ["", "Mine."])
def test_a_waiting_summary_that_is_cleared_or_replaced_does_not_come_back(start, text):
    bot, numbers = talking(start(), turns=0), iter(range(100))
    while not stored(bot).next_summary:
        talk(bot, [next(numbers)])
    through = [m for m in bot.stored() if m.position < stored(bot).next_summary.end][-1].id
    bot.conversations.set_summary(bot.conversation_id, text, Caller(), through=text and through)
    rest(bot)
    assert not stored(bot).next_summary and summary_in_prompt(bot) == text
