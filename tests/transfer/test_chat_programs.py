"""The files of Open WebUI, ChatGPT, SillyTavern and text-generation-webui."""

import html
import json

import pytest

from tests.support.chat_files import (
    NOON,
    chatgpt,
    chatgpt_message,
    imported,
    open_webui,
    outline,
    tavern_header,
    tavern_line,
    times,
)

QUERY = {"role": "user", "content": "Food?"}
REPLY = {"role": "assistant", "content": "Stew."}
TOOL_TURN = [
    "user: Food?",
    'assistant: (Look.\na < b) Wait. menu{"day": "Monday"}',
    'tool #1: "stew" & <bread>',
    "assistant: Stew.",
]
ARGUMENTS = '{"day": "Monday"}'
RESULT = '"stew" & <bread>'
THOUGHT = "Look.\na < b"


def test_open_webui_keeps_the_open_branch_with_its_times_and_system_prompt(tmp_path):
    files = [{"type": "image"}, {"type": "file", "content_type": "image/png"}, {"type": "file"}]
    record = open_webui(
        QUERY | {"timestamp": NOON, "files": files},
        REPLY | {"timestamp": NOON + 60, "model": "llama3", "sources": [{}]},
        {"role": "assistant", "content": "Fish.", "parentId": "1"},
        params={"system": "Be brief."},
    )
    record["chat"]["history"]["currentId"] = "2"
    record |= {"created_at": NOON - 60, "updated_at": NOON + 120}
    stored, left_out = imported(tmp_path, [record])
    assert outline(stored) == ["system: Be brief.", "user: Food?", "assistant: Stew."]
    assert times(stored) == [f"2023-11-15T{time}:00" for time in ("11:59", "12:00", "12:01")]
    assert (stored["created"][11:16], stored["updated"][11:16]) == ("11:59", "12:02")
    assert stored["metadata"] == {"title": "Supper", "source_id": "w1"}
    assert stored["messages"][2]["metadata"] == {"model": "llama3"}
    assert left_out == {"other_branches": 1, "images": 2, "attachments": 1, "citations": 1}


@pytest.mark.parametrize(
    "record",
    [
        {"id": "", "title": "Supper", "messages": [QUERY, REPLY]},
        {"title": "Supper", "history": open_webui(QUERY, REPLY)["chat"]["history"]},
        [{"id": "w1", "title": "Supper", "chat": {"messages": [QUERY, REPLY]}}],
        [{"chat": {"title": "Supper", "history": {"messages": {}}, "messages": [QUERY, REPLY]}}],
    ],
)
def test_open_webui_bare_or_without_a_tree(tmp_path, record):
    stored, _ = imported(tmp_path, record)
    assert outline(stored) == ["user: Food?", "assistant: Stew."]
    assert stored["uuid"].startswith("Supper ")


@pytest.mark.parametrize(
    "links, children",
    [
        pytest.param({}, ["4"], id="listed-by-its-query"),
        pytest.param({}, [], id="no-link-at-all"),
        pytest.param({"role": "assistant", "parentId": None}, [], id="null-parent"),
        pytest.param({"role": "assistant", "parentId": "gone"}, [], id="unknown-parent"),
    ],
)
@pytest.mark.parametrize("goes_on", [False, True])
def test_open_webui_reply_that_was_saved_without_its_links(tmp_path, links, children, goes_on):
    record = open_webui(QUERY, REPLY, QUERY | {"childrenIds": children}, REPLY, *[QUERY] * goes_on)
    tree = record["chat"]["history"]["messages"]
    tree["4"] = {"content": "Fish.", "model": "llama3", **links}
    if children:
        tree["3"] = tree.pop("3")  # The order of the file would mislead.
    stored, left_out = imported(tmp_path, record)
    expected = ["Food?", "Stew.", "Food?", "Fish.", *["Food?"] * goes_on]
    assert ([message["content"] for message in stored["messages"]], left_out) == (expected, {})
    assert stored["messages"][3]["role"] == "assistant"


def test_open_webui_keeps_the_chat_behind_an_empty_stub_and_apart_from_an_edit(tmp_path):
    record = open_webui(QUERY, REPLY, QUERY | {"parentId": None, "content": "Drink?"}, REPLY, {})
    record["chat"]["history"]["messages"]["5"] = {"followUps": ["More?"]}
    stored, left_out = imported(tmp_path, record)
    assert outline(stored) == ["user: Drink?", "assistant: Stew."]
    assert left_out == {"other_branches": 2}


def _rendered(result_attribute="", result_body=""):
    return (
        '<details type="reasoning" done="true" duration="2">\n<summary>Thought</summary>\n'
        "&gt; Look.\n&gt; a &lt; b\n</details>\nWait.\n"
        '<details type="tool_calls" done="true" id="c" name="menu" '
        f'arguments="{html.escape(json.dumps(ARGUMENTS))}"{result_attribute}>\n'
        f"<summary>Tool Executed</summary>\n{result_body}\n</details>\nStew."
    )


def _text(text):
    return [{"type": "output_text", "text": text}]


@pytest.mark.parametrize(
    "reply",
    [
        {"content": _rendered(result_attribute=f' result="{html.escape(json.dumps(RESULT))}"')},
        {"content": _rendered(result_body=html.escape(json.dumps(RESULT)))},
        {
            "content": "",
            "output": [
                {"type": "reasoning", "content": _text(THOUGHT), "summary": None},
                {"type": "message", "content": _text("Wait.")},
                {"type": "function_call", "call_id": "c", "name": "menu", "arguments": ARGUMENTS},
                {"type": "function_call_output", "call_id": "c", "output": _text(RESULT)},
                {"type": "message", "content": _text("Stew.")},
            ],
        },
    ],
    ids=["result-as-attribute", "result-as-body", "output-items"],
)
def test_open_webui_thoughts_and_calls(tmp_path, reply):
    stored, left_out = imported(tmp_path, open_webui(QUERY, REPLY | reply))
    assert (outline(stored), left_out) == (TOOL_TURN, {})


def test_open_webui_keeps_other_html_and_a_thought_that_was_stopped(tmp_path):
    code = '  <details type="x">a</details> <details type="reasoning">\n'
    stopped = '<details type="reasoning" done="false"><summary>…</summary>> Hm</details>'
    record = open_webui(REPLY | {"content": code}, QUERY, REPLY | {"content": stopped}, QUERY)
    expected = [f"assistant: {code}", "user: Food?", "assistant: (Hm)", "user: Food?"]
    assert outline(imported(tmp_path, record)[0]) == expected


def test_chatgpt_content_types_and_hidden_nodes(tmp_path):
    hidden = {"is_visually_hidden_from_conversation": True}
    attachments = [{"mime_type": "image/png"}, {"mime_type": "application/pdf"}]
    parts = [
        {"content_type": "image_asset_pointer"},
        {"content_type": "audio_asset_pointer"},
        {"content_type": "audio_transcription", "text": "Food?"},
    ]
    record = chatgpt(
        chatgpt_message("system", "", metadata=hidden),
        chatgpt_message(
            "user",
            {"content_type": "user_editable_context", "user_instructions": "Be brief."},
            metadata=hidden,
        ),
        chatgpt_message("system", "An internal note", metadata=hidden),
        chatgpt_message(
            "user",
            {"content_type": "multimodal_text", "parts": parts},
            create_time=NOON + 0.5,
            metadata={"attachments": attachments},
        ),
        chatgpt_message("assistant", {"content_type": "model_editable_context"}),
        chatgpt_message("assistant", ""),
        chatgpt_message("assistant", {"content_type": "thoughts", "thoughts": [{"content": "Hm"}]}),
        chatgpt_message("assistant", {"content_type": "reasoning_recap", "content": "For 2s"}),
        chatgpt_message("assistant", {"content_type": "code", "text": "f()"}, recipient="python"),
        chatgpt_message("tool", {"content_type": "execution_output", "text": "stew"}, "python"),
        chatgpt_message("tool", {"content_type": "tether_browsing_display", "result": "bread"}),
        chatgpt_message("tool", "So.", "a8km123"),
        chatgpt_message("assistant", {"content_type": "something_new"}),
        chatgpt_message("assistant", "Stew.", create_time=NOON + 60),
        create_time=NOON - 60,
        conversation_id="g1",
    )
    record["mapping"]["edit"] = {"parent": "3", "message": chatgpt_message("user", "Drink?")}
    stored, left_out = imported(tmp_path, [record])
    assert outline(stored) == [
        "system: Be brief.",
        "user: Food?",
        'assistant: (Hm) python{"input": "f()"}',
        "tool #1: stew\n\nbread",
        "assistant: (So.) Stew.",
    ]
    assert [time[11:16] for time in times(stored)] == ["11:59", *["12:00"] * 3, "12:01"]
    assert stored["metadata"] == {"title": "Supper", "source_id": "g1"}
    once = ("other_branches", "hidden_messages", "images", "unknown_content")
    assert left_out == dict.fromkeys(once, 1) | {"attachments": 2}


def test_chatgpt_references_become_links_or_names(tmp_path):
    linked, bare = (f"\ue200cite\ue202turn0search{n}\ue201" for n in (1, 2))
    text = f'\ue203Stew\ue204 in \ue200entity\ue202["city","Oslo"]\ue201 {linked}.{bare}'
    metadata = {"content_references": [{"matched_text": linked, "alt": "([a](b))"}]}
    record = chatgpt(chatgpt_message("assistant", text, metadata=metadata))
    stored, left_out = imported(tmp_path, record)
    assert (outline(stored), left_out) == (["assistant: Stew in Oslo ([a](b))."], {"citations": 1})


@pytest.mark.parametrize(
    "parents, current, expected",
    [
        pytest.param({"a": None, "b": "a", "c": "a"}, "b", "ab", id="current"),
        pytest.param({"b": "a", "c": "a", "a": None}, None, "ac", id="last-leaf"),
        pytest.param({"a": None, "b": "a"}, "gone", "ab", id="unknown-current"),
        pytest.param({"a": "gone", "b": "a"}, "b", "ab", id="unknown-parent"),
        pytest.param({"a": None, "b": "a", "c": "gone"}, "c", "ab", id="detached-current"),
        pytest.param({"a": "c", "b": "a", "c": "b"}, "b", "cab", id="cycle"),
        pytest.param({"a": "a"}, None, "a", id="cycle-without-a-leaf"),
        pytest.param({}, None, "", id="empty"),
    ],
)
def test_the_branch_that_is_followed(tmp_path, parents, current, expected):
    mapping = {
        id: {"parent": p, "message": chatgpt_message("user", id)} for id, p in parents.items()
    }
    stored, left_out = imported(tmp_path, {"mapping": mapping, "current_node": current})
    assert "".join(message["content"] for message in stored["messages"]) == expected
    assert left_out.get("other_branches", 0) == len(parents) - len(expected)


def test_a_branch_deeper_than_the_recursion_limit(tmp_path):
    stored, _ = imported(tmp_path, open_webui(*(QUERY | {"content": f"{n}"} for n in range(1500))))
    assert [int(message["content"]) for message in stored["messages"]] == list(range(1500))


@pytest.mark.parametrize("has_header", [True, False])
def test_a_sillytavern_group_chat(tmp_path, has_header):
    header = tavern_header(chat_metadata={"note_prompt": "Keep it short."})
    invocation = {"id": "c", "name": "menu", "parameters": ARGUMENTS, "result": RESULT}
    chat = [
        tavern_line("System", "Dusk.", extra={"type": "narrator"}),
        tavern_line("Ann", "Food?", extra={"image": "a.png", "file": {"name": "a.txt"}}),
        tavern_line("Cook", "Wait.", is_system="", extra={"reasoning": THOUGHT}),
        tavern_line(
            "System", "<details>", is_system=True, extra={"tool_invocations": [invocation]}
        ),
        tavern_line("Cook", "Stew.", swipes=["Fish.", "Stew.", "Eel."], swipe_id=1),
        tavern_line("Note", "A comment", is_system=True, extra={"type": "comment"}),
        tavern_line("Mate", "Again?", extra={"media": [{"type": "image"}, {"type": "video"}]}),
    ]
    stored, left_out = imported(tmp_path, *([header, *chat] if has_header else chat))
    assert outline(stored) == ["system: Keep it short."] * has_header + [
        "system System: Dusk.",
        "user Ann: Food?",
        f"assistant Cook: ({THOUGHT}) Wait. menu{ARGUMENTS}",
        f"tool #1: {RESULT}",
        "assistant Cook: Stew.",
        "assistant Mate: Again?",
    ]
    assert left_out == {"images": 2, "attachments": 2, "alternatives": 2, "hidden_messages": 1}


def test_sillytavern_lines_that_were_hidden_are_stored_and_marked(tmp_path):
    stored, left_out = imported(
        tmp_path,
        tavern_header(chat_metadata={"note_prompt": "Off.", "note_interval": 0}),
        tavern_line("System", "Dusk.", is_system=True, extra={"type": "narrator"}),
        tavern_line("Ann", "Food?", is_system=True),
        tavern_line("Cook", "Stew.", is_system=True),
        tavern_line("SillyTavern System", "Group chat created.", is_system=True),
    )
    assert outline(stored) == ["system System: Dusk.", "user Ann: Food?", "assistant Cook: Stew."]
    assert [message["metadata"] for message in stored["messages"]] == [{"hidden": True}] * 3
    assert left_out == {"hidden_messages": 1, "authors_notes": 1}


@pytest.mark.parametrize(
    "written, utc",
    [
        ("November 15, 2023 2:00pm", "12:00:00.000"),
        ("November 15, 2023 12:05pm", "10:05:00.000"),
        ("2023-11-15 @14h 0m 5s 82ms", "12:00:05.082"),
        ("2023-11-15@14h00m05s", "12:00:05.000"),
        ("2023-11-15@14h00m05s082ms", "12:00:05.082"),
        ("2023-11-15T12:00:05.082Z", "12:00:05.082"),
        (NOON * 1000 + 82, "12:00:00.082"),
        (str(NOON * 1000), "12:00:00.000"),
        (NOON, "12:00:00.000"),
    ],
)
def test_sillytavern_times(tmp_path, two_hours_east, written, utc):
    stored, left_out = imported(tmp_path, tavern_line("Ann", "Hi", send_date=written))
    assert stored["messages"][0]["created"] == stored["updated"] == f"2023-11-15T{utc}000Z"
    assert not left_out


@pytest.mark.parametrize("written", ["soon", "2023-13-45@1h1m1s", 1e300, [1], "01/02/2024"])
def test_an_unreadable_time_is_counted(tmp_path, written):
    chat = [tavern_line("Ann", "Hi", send_date=time) for time in (NOON, written)]
    stored, left_out = imported(tmp_path, *chat)
    assert (times(stored), left_out) == (["2023-11-15T12:00:00"] * 2, {"unreadable_times": 1})


def test_text_generation_webui(tmp_path, two_hours_east):
    call = {"id": "c", "function": {"name": "menu", "arguments": ARGUMENTS}}
    steps = [
        {"tool_calls": [call], "content": f"<think>{THOUGHT}</think>Wait."},
        {"role": "tool", "content": RESULT, "tool_call_id": "c"},
    ]
    harmony = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>"
    rows = [["<|BEGIN-VISIBLE-CHAT|>", "Ahoy."], ["Food?", "Stew."], ["", f"{harmony}Or fish."]]
    metadata = {
        "assistant_0": {"timestamp": "Nov 15, 2023 14:00"},
        "user_1": {"timestamp": "", "attachments": [{"type": "image"}, {"type": "text/plain"}]},
        "assistant_1": {
            "timestamp": "Nov 15, 2023 14:01",
            "versions": [{"content": "Eel."}, {"content": "Stew."}],
            "tool_sequence": steps,
        },
    }
    record = {"internal": [*rows, ["And?", ""]], "visible": [], "metadata": metadata}
    stored, left_out = imported(tmp_path, record)
    expected = ["assistant: Ahoy.", *TOOL_TURN, "assistant: (Hm) Or fish.", "user: And?"]
    assert outline(stored) == expected
    assert [time[11:16] for time in times(stored)] == ["12:00"] * 2 + ["12:01"] * 5
    assert left_out == {"images": 1, "attachments": 1, "alternatives": 1}


def test_text_generation_webui_before_it_renamed_its_fields(tmp_path):
    stored, _ = imported(
        tmp_path, {"data": [["a < b", "Yes."]], "data_visible": [["a &lt; b", ""]]}
    )
    assert outline(stored) == ["user: a < b", "assistant: Yes."]
