"""The operations of the Responses API, in chains and in conversations."""

from tests.support.soak.client import Request
from tests.support.soak.model import UNKNOWN_RESPONSE, Message
from tests.support.soak.words import words_in


def respond(bot, uuid):
    """Continue the chain `uuid` or branch from it. Without a `uuid`, start a chain."""
    known = bot.model.responses(uuid) if uuid else []
    previous = bot.chance.choice(known + known[-1:] * 3) if known else None
    query = bot.text()
    body = {"input": query, "previous_response_id": previous, "truncation": "auto"}
    body |= {"max_output_tokens": bot.chance.randint(1, 48), "stream": bot.chance.random() < 0.5}
    body["model"] = bot.model_name()
    if bot.chance.random() < 0.5:
        answer = bot.client.insist(bot.keyed("POST", "/v1/responses", body))
    else:
        answer = bot.client.attempt(Request("POST", "/v1/responses", body))
    if answer:
        own_uuid = bot.last_response = answer.body["id"]
        reply = Message("assistant", _text(answer.body), response=own_uuid)
        assert answer.streamed in (None, reply.content), answer
        bot.counts["acknowledged turns"] += 1
    elif holders := bot.search(query.split()[0]):
        [own_uuid] = holders
        id = UNKNOWN_RESPONSE if own_uuid == uuid else own_uuid
        reply = Message("assistant", bot.read(own_uuid)[-1].content, response=id)
        bot.counts["stored but not acknowledged"] += 1
    else:
        return
    bot.model.add_response(uuid, previous, own_uuid, [Message("user", query), reply])


def respond_in_conversation(bot, uuid):
    query = bot.text()
    body = {"input": query, "conversation": uuid, "max_output_tokens": bot.chance.randint(1, 48)}
    answer = bot.change(uuid, bot.keyed("POST", "/v1/responses", body))
    turn = [
        Message("user", query, turn=query),
        Message("assistant", _text(answer.body), turn=query),
    ]
    bot.model.conversations[uuid] += turn
    bot.counts["acknowledged turns"] += 1


def add_and_delete_item(bot, uuid):
    path, text = f"/v1/conversations/{uuid}/items", bot.text()
    bot.model.written.update(words_in(text))
    body = {"items": [{"role": "user", "content": text}]}
    item_id = bot.change(uuid, bot.keyed("POST", path, body)).body["first_id"]
    bot.change(uuid, bot.keyed("DELETE", f"{path}/{item_id}"))


def retrieve_response(bot, uuid):
    if known := bot.model.responses(uuid):
        id = bot.chance.choice(known)
        [reply] = [m for m in bot.model.conversations[uuid] if m.response == id]
        assert _text(body := bot.get(f"/v1/responses/{id}").body) == reply.content, body


def delete_response(bot, uuid):
    if not (known := bot.model.responses(uuid)):
        return
    id = bot.chance.choice(known)
    request = Request("DELETE", f"/v1/responses/{id}")
    if not bot.client.attempt(request):
        bot.client.insist(request, expect=(200, 404))
    bot.model.delete_response(uuid, id)
    bot.get(request.path, expect=(404,))


def _text(response):
    return response["output"][-1]["content"][0]["text"]
