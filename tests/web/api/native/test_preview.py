"""The preview, against what a turn then sends."""

import pytest


def test_without_a_query_it_is_the_prompt_that_answers_the_history(keyed, uuid):
    keyed.put(uuid=uuid, messages=[{"role": "user", "name": "Ann", "content": "Hi"}])
    preview = keyed.post(uuid, "prompt").json()
    assert preview["text"] == "USER: Ann: Hi\nASSISTANT:"
    assert keyed.chat(uuid)["prompt_tokens"] == len(preview["tokens"])
    assert keyed.post(uuid, "prompt").json()["field"] == "query"


@pytest.mark.parametrize("memory", [{}, {"recall": 500, "summary": 100}])
def test_free_is_how_much_more_fits_before_the_window_moves(keyed, uuid, memory):
    keyed.put(uuid=uuid, memory=memory, settings={"max_length": 50})
    keyed.chat(uuid, "Hi")
    preview = keyed.post(uuid, "prompt", query="").json()
    assert preview["reserved"] == 50
    fits = keyed.post(uuid, "prompt", query="a" * preview["free"]).json()
    assert (fits["dropped_messages"], fits["free"]) == (0, 0)
    assert keyed.post(uuid, "prompt", query="a" * (preview["free"] + 1)).json()["dropped_messages"]


def test_the_pins_include_the_results_that_stay_with_a_pinned_call(keyed, uuid):
    call = {"id": "1", "function": {"name": "f"}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call], "pinned": True},
        {"role": "tool", "content": "Dry.", "tool_call_id": "1"},
    ]
    keyed.put(uuid=uuid, messages=messages)
    pins = keyed.get(f"/sessions/{uuid}/messages", pinned=True)["messages"]
    assert [(each["role"], "pinned" in each) for each in pins] == [
        ("assistant", True),
        ("tool", False),
    ]
