import json

import openai
import pytest

from tests.support.openai_client import ADD, THOUGHT, TWO_CALLS, Sum, user

TOOL = {"type": "function", **ADD["function"]}
TEXT = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done"
MESSAGE, REASONING = (TEXT.format(name).split() for name in ("output_text", "reasoning_text"))
CALL = [MESSAGE[0], "function_call_arguments.delta", "function_call_arguments.done", MESSAGE[-1]]


@pytest.mark.parametrize(
    "script, fields, names",
    [
        ("«Hi»", {"top_logprobs": 2}, [*MESSAGE, "completed"]),
        ("«»", {}, [*MESSAGE[:2], *MESSAGE[3:], "completed"]),
        ("«Hello»", {"max_output_tokens": 2}, [*MESSAGE, "incomplete"]),
        (THOUGHT, {}, [*REASONING, *MESSAGE, "completed"]),
        (TWO_CALLS, {"tools": [TOOL]}, [*MESSAGE, *CALL, *CALL, "completed"]),
        (
            TWO_CALLS.replace("Sure.", "<think>Hm.</think>"),
            {"tools": [TOOL], "parallel_tool_calls": False},
            [*REASONING, *CALL, "completed"],
        ),
    ],
)
def test_the_events_add_up_to_the_stored_response(client, script, fields, names):
    events = list(client.responses.create(model="any", input=script, stream=True, **fields))
    types = [event.type.removeprefix("response.") for event in events]
    distinct = [type for type, after in zip(types, [*types[1:], ""], strict=True) if type != after]
    assert distinct == ["created", "in_progress", *names]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert client.responses.retrieve(events[0].response.id) == response
    assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
    for index, item in enumerate(response.output):
        deltas = [e for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(each.delta for each in deltas) == whole
        assert all(each.output_index == index for each in deltas)


def test_a_response_repeats_its_request(client):
    fields = {"instructions": "Be brief.", "metadata": {"a": "b"}, "temperature": 0.5, "top_p": 0.9}
    fields |= {"max_output_tokens": 2, "truncation": "auto", "tool_choice": "none"}
    include = ["message.output_text.logprobs", "reasoning.encrypted_content"]
    response = client.responses.create(model="loud", input="«hello»", include=include, **fields)
    assert {name: getattr(response, name) for name in fields} == fields
    assert (response.output_text, response.model, response.status) == ("HE", "loud", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert [each.token for each in response.output[0].content[0].logprobs] == ["H", "E"]


def test_the_helpers_parse_text_and_calls(client):
    script = '«{"a": 1, "b": 2} and more»'
    parsed = client.responses.parse(model="any", input=script, text_format=Sum)
    assert (parsed.output_parsed, parsed.text.format.name) == (Sum(a=1, b=2), "Sum")
    with client.responses.stream(model="any", input=script, text_format=Sum) as stream:
        assert stream.get_final_response().output_parsed == parsed.output_parsed
    with client.responses.stream(model="any", input=TWO_CALLS, tools=[ADD]) as stream:
        _, *calls = stream.get_final_response().output
    assert [call.parsed_arguments for call in calls] == [Sum(a=1, b=2), Sum(a=3, b=4)]


def test_items_sent_back_make_the_prompt_that_the_chain_makes(client):
    script = TWO_CALLS.replace("«", "«<think>Hm.</think>")
    first = client.responses.create(model="any", input=script, tools=[TOOL])
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.usage.output_tokens_details.reasoning_tokens) == (
        "Hm.",
        3,
    )
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "7"} for call in calls
    ]
    chained, whole = (
        client.responses.create(model="any", tools=[TOOL], **fields)
        for fields in (
            {"input": results, "previous_response_id": first.id},
            {"input": [*user(script), *first.output, *results], "store": False},
        )
    )
    assert chained.output_text == whole.output_text == "7"
    assert chained.usage.input_tokens == whole.usage.input_tokens
    assert whole.usage.input_tokens_details.cached_tokens == whole.usage.input_tokens - 1
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(whole.id)


def test_a_failed_response_says_so_and_stores_nothing(server, client):
    before = server.get("/sessions")
    with pytest.raises(openai.APIError, match="failed"):
        list(client.responses.create(model="any", input="FAIL", stream=True))
    text = server.http.post("/v1/responses", json={"input": "FAIL", "stream": True}).text
    name, data = text.splitlines()[-3:-1]
    failed = openai.types.responses.ResponseFailedEvent(**json.loads(data[6:])).response
    assert (name, failed.status) == ("event: response.failed", "failed")
    assert server.get("/sessions") == before
