"""The operations of the native API. Each sends its requests, and then updates the bot's model."""

import time

from tests.support.soak import words
from tests.support.soak.client import Request
from tests.support.soak.model import Message

_WORD = {"type": "string", "pattern": f"^{words.PATTERN}$"}
_PARAMETERS = {"type": "object", "properties": {"word": _WORD}, "required": ["word"]}
_TOOL = {"type": "function", "function": {"name": "look_up", "parameters": _PARAMETERS}}


def put(bot, uuid):
    """Create or replace the conversation."""
    persona = bot.text()
    body = {"uuid": uuid, "messages": [{"role": "system", "content": persona}]}
    body["memory"] = bot.chance.choice([{}, {"recall": 128}, {"recall": 128, "summary": 96}])
    body["settings"] = {"model": bot.model_name()}
    answer = bot.change(uuid, bot.keyed("PUT", "/prompt", body))
    assert answer.body["created"] == (uuid not in bot.model.conversations), answer
    bot.model.conversations[uuid] = [Message("system", persona)]


def new_persona(bot, uuid):
    persona = bot.text()
    body = {"uuid": uuid, "messages": [{"role": "system", "content": persona}], "resume": True}
    bot.change(uuid, bot.keyed("PUT", "/prompt", body))
    bot.model.conversations[uuid][0] = Message("system", persona)


def turn(bot, uuid, **fields):
    request = bot.keyed("POST", "/chat", _turn_body(bot, uuid) | fields)
    return _add_turn(bot, request, bot.change(uuid, request))


def turn_without_key(bot, uuid):
    """Unless it is acknowledged, it may or may not be stored. But it is never stored in part."""
    request = Request("POST", "/chat", _turn_body(bot, uuid))
    if answer := bot.client.attempt(request):
        _add_turn(bot, request, answer)
        return
    messages, stored = bot.model.conversations[uuid], bot.read(uuid)
    if len(stored) > len(messages):
        query = request.body["query"]
        messages.append(Message("user", query, turn=query))
        messages.append(Message("assistant", stored[-1].content, turn=query))
        bot.counts["stored but not acknowledged"] += 1
    bot.model.check(uuid, stored)


def cancelled_turn(bot, uuid):
    request = bot.keyed("POST", "/chat", _turn_body(bot, uuid))
    with bot.client.hanging_up(request):
        time.sleep(bot.chance.expovariate(50))
        bot.change(uuid, bot.keyed("POST", f"/sessions/{uuid}/cancel", {"turn": request.key}))
    _add_turn(bot, request, bot.change(uuid, request))


def tool_call(bot, uuid):
    """The model calls a tool, gets the result, and answers."""
    options = {"tools": [_TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    [call] = turn(bot, uuid, max_length=100, **options).tool_calls
    append(bot, uuid, role="tool", tool_call_id=call["id"])
    turn(bot, uuid, query=None)


def regenerate(bot, uuid):
    if not (old := bot.model.last_reply(uuid)):
        return
    answer = bot.change(uuid, bot.keyed("POST", f"/sessions/{uuid}/regenerate", _options(bot)))
    messages = bot.model.conversations[uuid]
    messages[messages.index(old)] = _reply(answer, old.turn)


def continue_reply(bot, uuid):
    old = bot.model.last_reply(uuid)
    if not old or old.tool_calls:
        return
    answer = bot.change(uuid, bot.keyed("POST", f"/sessions/{uuid}/continue", _options(bot)))
    old.content += _reply(answer, old.turn).content


def append(bot, uuid, role="user", **fields):
    content = bot.text()
    body = {"messages": [{"role": role, "content": content, **fields}]}
    answer = bot.change(uuid, bot.keyed("POST", f"/sessions/{uuid}/messages", body))
    bot.model.conversations[uuid].append(
        Message(role, content, id=answer.body["messages"][0]["id"])
    )


def long_talk(bot, uuid):
    """Enough lines to move the window, so that recall and the summary have work."""
    lines = [{"role": "user", "content": bot.text()} for _ in range(20)]
    answer = bot.change(uuid, bot.keyed("POST", f"/sessions/{uuid}/messages", {"messages": lines}))
    bot.model.conversations[uuid] += map(Message.from_json, answer.body["messages"])


def visitor_is_erased(bot, uuid):
    """A speaker's line, then another's, and a reply. Only the other's line stays."""
    name = words.new_word(bot.chance)
    bot.model.written.add(name)
    append(bot, uuid, name=name)
    line = bot.model.conversations[uuid][-1]
    reply = turn(bot, uuid)
    bot.check(uuid)
    bot.change(uuid, bot.keyed("DELETE", f"/messages?name={name}"))
    for message in (line, reply):
        bot.model.conversations[uuid].remove(message)


def stateless(bot, uuid):
    text, options = bot.unstored_text(), {"max_tokens": 8, "model": bot.model_name()}
    path, body = bot.chance.choice(
        [
            ("/complete", {"query": text}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}),
            ("/v1/responses", {"input": text, "store": False}),
            ("/v1/responses", {"input": text, "store": False, "conversation": uuid}),
        ]
    )
    bot.client.attempt(Request("POST", path, body | options))


def edit(bot, uuid):
    message, content = bot.chance.choice(bot.model.conversations[uuid]), bot.text()
    path = f"/sessions/{uuid}/messages/{message.id}"
    bot.change(uuid, bot.keyed("PATCH", path, {"content": content}))
    message.content = content


def delete_message(bot, uuid):
    messages = bot.model.conversations[uuid]
    if len(messages) > 1:
        message = messages.pop(bot.chance.randrange(1, len(messages)))
        bot.change(uuid, bot.keyed("DELETE", f"/sessions/{uuid}/messages/{message.id}"))


def undo(bot, uuid):
    answer = bot.change(uuid, bot.keyed("POST", f"/sessions/{uuid}/undo"))
    assert answer.body["removed"] == [message.id for message in bot.model.undo(uuid)], answer


def fork(bot, uuid):
    to = bot.chance.choice([other for other in bot.uuids if other != uuid])
    bot.check(to)
    if to in bot.model.conversations:
        delete(bot, to)
    messages = bot.model.conversations[uuid]
    length = bot.chance.randint(1, len(messages))
    body = {"uuid": to, "at": messages[length - 1].id}
    bot.change(uuid, bot.keyed("POST", f"/sessions/{uuid}/fork", body))
    bot.model.fork(uuid, to, length)


def delete(bot, uuid):
    bot.client.insist(bot.keyed("DELETE", f"/sessions/{uuid}"))
    del bot.model.conversations[uuid]


def delete_during_turn(bot, uuid):
    body = _turn_body(bot, uuid)
    with bot.client.hanging_up(Request("POST", "/chat", body)):
        time.sleep(bot.chance.expovariate(50))
        delete(bot, uuid)
    bot.model.written.update(words.words_in(body["query"]))


def late_retry(bot, uuid):
    """Repeating an acknowledged request changes nothing, even in a new conversation."""
    if bot.acknowledged[uuid]:
        answer = bot.client.insist(bot.chance.choice(bot.acknowledged[uuid]), expect=(200, 409))
        if answer.status == 409:
            assert "erased" in str(answer.body), answer  # Each API has its own shape of errors.
            bot.counts["retries of erased responses"] += 1
        bot.check(uuid)


def search(bot, uuid):
    """A bot finds its own words wherever they are, and nothing that its twin wrote."""
    word = words.words_in(bot.model.conversations[uuid][0].content)[0]
    conversations = bot.model.conversations.items()
    holders = {each for each, messages in conversations if word in messages[0].content}
    assert (found := bot.search(word)) == holders, f"{word} is in {holders}, not {found}"
    assert not bot.search(bot.twin.last_word), "a search found the other key's message"
    bot.get(f"/v1/responses/{bot.twin.last_response}", expect=(404,))


def _options(bot):
    options = {"max_length": bot.chance.randint(1, 48), "stream": bot.chance.random() < 0.5}
    return options | ({"context": bot.unstored_text()} if bot.chance.random() < 0.2 else {})


def _turn_body(bot, uuid):
    query = bot.text()
    if old := [word for each in bot.model.conversations[uuid][1:3] for word in each.words()]:
        query += f" {bot.chance.choice(old)}"  # For recall to find.
    return {"uuid": uuid, "query": query, **_options(bot)}


def _reply(answer, turn):
    body = answer.body
    assert answer.streamed in (None, body["text"]), answer
    return Message("assistant", body["text"], body.get("tool_calls"), body["reply_id"], turn)


def _add_turn(bot, request, answer):
    messages = bot.model.conversations[request.body["uuid"]]
    if query := request.body["query"]:
        messages.append(Message("user", query, id=answer.body["query_id"], turn=query))
    messages.append(_reply(answer, query))
    bot.counts["acknowledged turns"] += 1
    bot.counts["turns with recalled lines"] += bool(answer.body["recalled"])
    return messages[-1]
