import pytest

from sessions.client import Conflict, InvalidRequest, NotFound


def test_a_reply_names_the_messages_that_it_recalled(client, uuid):
    chat = client.open(uuid, memory={"recall": 200})
    cat, *_ = chat.append("My cat is called Biscuit.", "." * 20_000, "Nice weather.")
    reply = chat.say("What is my cat called?", seed=7)
    assert cat.id in reply.recalled and chat.message(cat.id) == cat
    provenance = chat.message(reply.reply_id).provenance
    assert (provenance["seed"], provenance["recalled"]) == (7, reply.recalled)
    assert cat.provenance is None
    assert chat.search("biscuits & gravy", limit=1) == [cat]
    assert chat.search(" ") == []
    chat.remove(cat.id)
    with pytest.raises(NotFound):
        chat.message(cat.id)


def test_pinning_and_unpinning(client, uuid):
    chat = client.open(uuid)
    (message,) = chat.append("No nuts.")
    assert message.pinned is False
    assert chat.edit(message.id, pinned=True).pinned is True
    assert chat.edit(message.id, pinned=False) == message


def test_the_summary_is_set_and_cleared(client, uuid):
    chat = client.open(uuid)
    with pytest.raises(Conflict):
        chat.set_summary("Ann has a cat.")
    client.open(uuid, memory={"summary": 100}).set_summary("Ann has a cat.")
    assert chat.summary() == "Ann has a cat." and "Ann has a cat." in chat.prompt()["text"]
    chat.clear_summary()
    assert chat.summary() == ""


def test_a_speaker_is_erased_by_any_name(client, scripted, uuid):
    name = "Zoë & co+1 #2/\ud83d"
    chat = client.open(uuid)
    chat.say("Hi", name=name)
    chat.append({"role": "user", "name": "Zoë", "content": "Still here."})
    assert client.erase_speaker(name) == 2
    assert scripted.said(uuid) == ["Still here."]
    with pytest.raises(InvalidRequest):
        client.erase_speaker("")
