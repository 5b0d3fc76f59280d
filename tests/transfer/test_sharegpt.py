"""OpenAI and ShareGPT data with tools and content parts."""

import json

import pytest

from tests.support.chat_files import MENU, MENU_CALL, imported, outline, sharegpt

TOOLS = json.dumps([MENU])
CALL = json.dumps(MENU_CALL)
BOTH = json.dumps([MENU_CALL, {"name": "wine", "arguments": '{"red": true}'}])
ASKS = 'menu{"day": "Monday"}'
ASKS_BOTH = f'assistant: {ASKS} wine{{"red": true}}'


@pytest.mark.parametrize(
    "turns, expected",
    [
        pytest.param(
            [("function_call", CALL), ("observation", "stew"), ("gpt", "Stew.")],
            [f"assistant: {ASKS}", "tool #1: stew", "assistant: Stew."],
            id="one-call",
        ),
        pytest.param(
            [("Function_Call", MENU_CALL), ("OBSERVATION", {"dish": "é"})],
            [f"assistant: {ASKS}", 'tool #1: {"dish": "é"}'],
            id="objects-in-place-of-text",
        ),
        pytest.param(
            [("function_call", BOTH), ("observation", '["stew", {"year": 1}]')],
            [ASKS_BOTH, "tool #1: stew", 'tool #2: {"year": 1}'],
            id="a-result-for-each-call",
        ),
        pytest.param(
            [("function_call", BOTH), ("observation", "[1, 2, 3]")],
            [ASKS_BOTH, "tool #1: [1, 2, 3]"],
            id="a-list-of-another-length-is-one-result",
        ),
        pytest.param(
            [("function_call", f"<think>\nLook.\n</think>\n\n{CALL}")],
            [f"assistant: (Look.) {ASKS}"],
            id="thought-before-a-call",
        ),
        pytest.param(
            [("function_call", f"Wait.<tool_call>{BOTH}</tool_call>")],
            [ASKS_BOTH.replace(": menu", ": Wait. menu")],
            id="tags-in-a-function-call",
        ),
        pytest.param(
            [
                (
                    "gpt",
                    f"<think>Look.</think>\n<tool_call>\n{CALL}\n</tool_call>\n"
                    "<tool_call>\n{'arguments': {'red': True}, 'name': 'wine'}\n</tool_call>",
                ),
                (
                    "tool",
                    '<tool_response>\n{"name": "menu", "content": "stew"}\n</tool_response>\n'
                    "<tool_response>\nnone left\n</tool_response>\n",
                ),
            ],
            [ASKS_BOTH.replace(": menu", ": (Look.) menu"), "tool #1: stew", "tool #2: none left"],
            id="hermes",
        ),
        pytest.param(
            [("gpt", "<tool_call>oops</tool_call> <tool_call>"), ("human", "<think>a</think>")],
            ["assistant: <tool_call>oops</tool_call> <tool_call>", "user: <think>a</think>"],
            id="what-is-no-call-stays-text",
        ),
    ],
)
def test_calls_and_results(tmp_path, turns, expected):
    stored, left_out = imported(tmp_path, sharegpt(("human", "Food?"), *turns, tools=TOOLS))
    assert (outline(stored), left_out) == (["user: Food?", *expected], {})
    assert stored["tools"] == [{"type": "function", "function": MENU}]


def test_tags_stay_text_in_a_record_without_tools_as_text(tmp_path):
    reply = f"<think>Look.</think><tool_call>{CALL}</tool_call>"
    result = "<tool_response>stew</tool_response>"
    record = sharegpt(("gpt", reply), ("tool", result), id="a", title="Supper", tools=[MENU])
    stored, _ = imported(tmp_path, record)
    assert (stored["uuid"], outline(stored)) == ("a", [f"assistant: {reply}", f"tool: {result}"])


@pytest.mark.parametrize("tools", ["", " ", "[]", "null"])
def test_no_tools_as_text_and_an_empty_id(tmp_path, tools):
    stored, _ = imported(tmp_path, sharegpt(("human", "Hi"), tools=tools, id=""))
    assert (stored["tools"], outline(stored)) == ([], ["user: Hi"])


def test_a_name_with_spaces_changes_alike_in_the_tool_and_its_call(tmp_path):
    tools = [{"name": "Wine List"}, {"type": "function", "function": {"name": "Wine List"}}]
    record = sharegpt(("function_call", '{"name": "Wine List"}'), tools=json.dumps(tools))
    stored, left_out = imported(tmp_path, record)
    assert [tool["function"]["name"] for tool in stored["tools"]] == ["Wine_List"]
    assert (outline(stored), left_out) == (["assistant: Wine_List{}"], {"repeated_tools": 1})


def test_parts_keyed_value(tmp_path):
    def message(role, *parts, **fields):
        content = [{"type": kind, "value": value} for kind, value in parts]
        return {"role": role, "content": content, **fields}

    messages = [
        message("user", ("image_url", "a.png"), ("text", "Fo"), ("Text", "od?"), name="Ann"),
        message("assistant", ("reasoning", "Look."), ("tool_call", CALL), tool_calls=[]),
        message("tool", ("text", "stew")),
        message("assistant", ("text", "Stew."), ("audio_url", "a.wav"), ("hologram", "")),
    ]
    stored, left_out = imported(tmp_path, {"messages": messages, "images": ["b.png"]})
    assert outline(stored) == [
        "user Ann: Food?",
        f"assistant: (Look.) {ASKS}",
        "tool #1: stew",
        "assistant: Stew.",
    ]
    assert left_out == {"images": 2, "attachments": 1, "unknown_content": 1}
