import json

import openai
import pytest

from tests.support.openai_client import ADD, THOUGHT, TWO_CALLS, Sum, user


def chat(client, content, model="any", **fields):
    messages = user(content) if isinstance(content, str) else content
    return client.chat.completions.create(model=model, messages=messages, **fields)


def streamed(client, content, **fields):
    with client.chat.completions.stream(model="any", messages=user(content), **fields) as stream:
        return stream.until_done().current_completion_snapshot


@pytest.mark.parametrize("ask", [chat, streamed])
@pytest.mark.parametrize(
    "fields, text, reason",
    [
        ({}, "one 猫 two", "stop"),
        ({"stop": ["tw"]}, "one 猫 ", "stop"),
        ({"max_tokens": 9, "max_completion_tokens": 3}, "one", "length"),
    ],
)
def test_a_reply_and_its_logprobs_end_together(client, ask, fields, text, reason):
    fields = fields | {"logprobs": True, "top_logprobs": 2, "n": 2}
    choices = ask(client, "«one 猫 two»", **fields).choices
    assert [(c.index, c.message.content, c.finish_reason) for c in choices] == [
        (n, text, reason) for n in range(2)
    ]
    scored = choices[1].logprobs.content
    assert bytes(byte for each in scored for byte in each.bytes).decode() == text
    assert all(e.top_logprobs[0].token == e.token and len(e.top_logprobs) == 2 for e in scored)


@pytest.mark.parametrize("script", ["«Hi»", "«»"])
@pytest.mark.parametrize("usage", [False, True])
def test_a_stream_has_usage_only_when_asked_and_one_done(server, script, usage):
    body = {"messages": user(script), "stream": True, "stream_options": {"include_usage": usage}}
    *lines, done, rest = server.http.post("/v1/chat/completions", json=body).text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert len({chunk["id"] for chunk in chunks}) == 1
    if usage:
        last = chunks.pop()
        assert (last["choices"], last["usage"]["completion_tokens"]) == ([], len(script) - 1)
    assert all(chunk.get("usage", "absent") == (None if usage else "absent") for chunk in chunks)
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert [c["choices"][0]["finish_reason"] for c in chunks][-2:] == [None, "stop"]


def test_the_next_turn_computes_only_what_is_new_and_nothing_is_stored(server, client):
    before = server.get("/sessions")
    parts = [{"type": "text", "text": "«H"}, {"type": "text", "text": "i»"}]
    messages = [{"role": "developer", "content": "Be brief. " * 20}, *user(parts)]
    first = chat(client, messages, store=True, user="ann", reasoning_effort="low")
    assert first.choices[0].message.content == "Hi"
    usage = chat(client, [*messages, first.choices[0].message, *user("More")]).usage
    assert usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    assert server.get("/sessions") == before


def test_a_seed_repeats_its_choices_and_filters_work(client):
    def texts(**fields):
        reply = chat(client, "DICE", max_tokens=30, n=2, **fields)
        return [choice.message.content for choice in reply.choices]

    assert texts(seed=7) == texts(seed=7) != texts(seed=8) and len(set(texts(seed=7))) == 2
    assert texts(extra_body={"top_k": 1}) == ["a" * 30] * 2
    penalty = {"repetition_penalty": 2, "last_n_tokens": 1}
    assert texts(temperature=0, extra_body=penalty) == ["ab" * 15] * 2


def test_a_model_name_picks_an_adapter(client):
    replies = [chat(client, "«hi»", model.id) for model in client.models.list()]
    assert [(r.model, r.choices[0].message.content) for r in replies] == [
        ("scripted", "hi"),
        ("loud", "HI"),
    ]


@pytest.mark.parametrize("ask", [chat, streamed])
def test_two_calls_and_their_results(client, ask):
    (choice,) = ask(client, TWO_CALLS, tools=[ADD]).choices
    calls = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Sure.", "tool_calls")
    assert [Sum.model_validate_json(c.function.arguments).a for c in calls] == [1, 3]
    assert calls[0].id != calls[1].id
    assert ask is chat or [call.index for call in calls] == [0, 1]
    results = [{"role": "tool", "tool_call_id": call.id, "content": "3"} for call in calls]
    asked = {"role": "assistant", "content": None, "tool_calls": calls}
    assert (
        chat(client, [*user("a"), asked, *results], tools=[ADD]).choices[0].message.content == "3"
    )


@pytest.mark.parametrize(
    "fields, calls",
    [
        ({"tool_choice": "none"}, 0),
        ({"tool_choice": "required"}, 2),
        ({"tool_choice": {"type": "function", "function": {"name": "add"}}}, 1),
        ({"parallel_tool_calls": False}, 1),
    ],
)
def test_the_choice_of_tools_holds(client, fields, calls):
    script = TWO_CALLS.replace("Sure.\n", "")
    message = chat(client, script, tools=[ADD], **fields).choices[0].message
    assert (len(message.tool_calls or ()), message.content is None) == (calls, calls > 0)


@pytest.mark.parametrize("ask", [chat, streamed])
def test_a_think_block_comes_apart(client, ask):
    message = ask(client, THOUGHT).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")


def test_formats_hold_the_reply_to_json(client):
    parsed = client.chat.completions.parse(
        model="any", messages=user('«{"a": 1, "b": 2} and more»'), response_format=Sum
    )
    assert parsed.choices[0].message.parsed == Sum(a=1, b=2)
    for type, text in [("json_object", "{}"), ("text", "{} and more")]:
        reply = chat(client, "«{} and more»", response_format={"type": type})
        assert reply.choices[0].message.content == text


def test_a_failure_is_raised_streamed_or_not(client):
    with pytest.raises(openai.InternalServerError):
        chat(client, "FAIL")
    with pytest.raises(openai.APIError, match="failed"):
        list(chat(client, "FAIL", stream=True))
