import subprocess
import sys

import pytest

import sessions.client
from sessions.client import (
    Client,
    Conflict,
    ContextExceeded,
    InvalidRequest,
    NotFound,
    SessionsError,
)
from tests.support.server import ROOT


def test_a_conversation_is_resumed_by_name(client, scripted, uuid):
    with pytest.warns(UserWarning, match="tpyo"):
        reply = client.open(uuid, "Be brief.").say("Hi", name="Ann", metadata={"n": 1}, tpyo=1)
    assert (str(reply), reply.finish_reason, reply.raw["ignored"]) == ("ok", "eos", ["tpyo"])
    chat = client.open(uuid, "Be kind.", settings={"stream": False})
    stream = chat.stream("FOREVER", max_length=3)
    assert "".join(stream) == stream.reply.text == "xxx"
    persona, query, answer, *_ = chat.messages()
    assert (persona.content, query.name, query.metadata) == ("Be kind.", "Ann", {"n": 1})
    assert (query.id, answer.id) == (reply.query_id, reply.reply_id)
    assert scripted.said(client.open(uuid).uuid) == ["Hi", "ok", "FOREVER", "xxx"]
    assert chat.info()["settings"] == {"stream": False}
    assert scripted.said(client.open(uuid, resume=False).uuid) == []


def test_editing(client, scripted, uuid):
    chat = client.open(uuid)
    first, second = chat.append("one", {"role": "user", "content": "two"})
    assert chat.say().text == "ok"
    assert chat.edit(second.id, "FOREVER").content == "FOREVER"
    assert chat.edit(second.id, metadata=[1]).metadata == [1]
    assert chat.regenerate(max_length=2).text == "xx"
    assert "".join(chat.stream_regenerate(max_length=3)) == "xxx"
    assert scripted.said(chat.fork(at=first.id).uuid) == ["one"]
    chat.remove(first.id)
    assert chat.prompt("Hi")["text"] == "USER: FOREVER\nASSISTANT:xxx\nUSER: Hi\nASSISTANT:"
    reply = chat.say("Hi")
    assert sorted(chat.undo()) == [reply.query_id, reply.reply_id]
    assert scripted.said(uuid) == ["FOREVER", "xxx"]
    assert chat.cancel() is False


def test_a_reply_is_steered_and_continued(client, scripted, uuid):
    chat = client.open(uuid)
    with pytest.raises(Conflict):
        chat.continue_reply()
    assert chat.say("«one two three»", reply_prefix="ONE").text == "ONE two three"
    first = chat.regenerate(reply_prefix="1..", max_length=2)
    assert (first.text, first.content) == ("1.. t", None)
    more = chat.continue_reply(max_length=2)
    assert (more.text, more.content, more.reply_id) == ("wo", "1.. two", first.reply_id)
    stream = chat.stream_continue()
    assert "".join(stream) == " three"
    assert stream.reply.content == scripted.said(uuid)[-1] == "1.. two three"


def test_reasoning_is_streamed_to_those_who_ask_for_it(client, uuid):
    chat = client.open(uuid, settings={"reasoning": "separate"})
    assert "".join(chat.stream("«<think>Hm.</think>Yes.»")) == "Yes."
    stream = chat.stream_regenerate()
    deltas = list(stream.deltas())
    assert "".join(delta.reasoning for delta in deltas) == stream.reply.reasoning == "Hm."
    assert "".join(delta.text for delta in deltas) == stream.reply.text == "Yes."


def test_leaving_during_the_thought_cancels_the_turn(url, uuid):
    with Client(url) as client:
        chat = client.open(uuid, settings={"reasoning": "separate", "max_length": 0})
        for _delta in chat.stream("FOREVER", reply_prefix="<think>").deltas():
            break
        stored = chat.messages()[-1].raw
    assert stored["reasoning"].startswith("x") and stored["stats"]["finish_reason"] == "cancelled"


def test_reading(client, uuid):
    word = f"rare{len(uuid)}"
    chat = client.open(uuid)
    stored = chat.append(f"a {word} & more", *map(str, range(1100)))
    assert chat.messages()[1:] == stored
    (found,) = client.search(f"{word} &")
    assert (found.uuid, found.message_id, found.message_count) == (uuid, stored[0].id, 1102)
    assert client.search(" ") == []
    assert [each.uuid for each in client.recent(limit=1)] == [uuid]
    assert client.health()["context_length"] == client.model()["context_length"]
    assert "chatml" in [each["name"] for each in client.templates()]
    assert client.complete("USER: Hi").text == "".join(client.stream_complete("USER: Hi")) == "ok"


def test_any_uuid_addresses_its_own_conversation(url):
    names = [".", "..", "a/b", "a/../b", "b", "/", "%2E", "#ops?x=1", " ", "é\n", -100123, "\ud83d"]
    with Client(url) as client:
        for name in names:
            client.open(name).append(ascii(name))
        for name in names:
            chat = client.conversation(name)
            assert [message.content for message in chat.messages()] == ["", ascii(name)]
            chat.delete()
            with pytest.raises(NotFound, match="There is no conversation"):
                chat.say("Hi")


def test_errors_are_typed(client, scripted, uuid):
    chat = client.open(uuid)
    for kind, code, call in [
        (InvalidRequest, "invalid_request", lambda: chat.say("Hi", temperature="hot")),
        (ContextExceeded, "context_exceeded", lambda: chat.say("y" * 20_000)),
        (Conflict, "conflict", lambda: chat.fork(uuid)),
        (Conflict, "conflict", lambda: chat.regenerate()),
        (NotFound, "not_found", lambda: chat.remove(10**9)),
        (SessionsError, "internal", lambda: list(chat.stream("FAIL"))),
        (InvalidRequest, None, lambda: chat.remove("..")),
        (InvalidRequest, None, lambda: client.conversation("")),
    ]:
        with pytest.raises(SessionsError) as raised:
            call()
        assert (type(raised.value), raised.value.code) == (kind, code)
    assert scripted.said(uuid) == []


@pytest.mark.parametrize("bad", ["ftp://localhost", "http://", "localhost:port", "localhost:99999"])
def test_a_bad_url_is_refused(bad):
    with pytest.raises(InvalidRequest, match="URL should look like"):
        Client(bad)


@pytest.mark.slow
def test_it_imports_nothing_heavy():
    script = """
import sys, asyncio, httpx
before = set(sys.modules)
import sessions.client
print(*{name for name in set(sys.modules) - before if not name.startswith("sessions.client")})
"""
    added = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT).split()
    assert [n for n in added if n.split(".")[0] not in sys.stdlib_module_names] == ["sessions"]


def test_the_whole_surface_is_documented():
    page = (ROOT / "docs/client.md").read_text()
    kinds = (Client, sessions.client.Conversation)
    methods = [f"`{name}(" for kind in kinds for name in dir(kind) if not name.startswith("_")]
    assert [name for name in [*sessions.client.__all__, *methods] if name not in page] == []


def test_a_change_is_refused_once_the_conversation_has_moved_on(client, uuid):
    chat = client.open(uuid)
    seen = chat.say("Mine").reply_id
    newer = chat.say("The bot's")
    for change in (chat.undo, chat.regenerate, chat.continue_reply):
        with pytest.raises(Conflict, match="moved on") as refused:
            change(if_last=seen)
        assert refused.value.raw["last_id"] == newer.reply_id
    removed = chat.undo(if_last=newer.reply_id, if_updated=chat.info()["updated"])
    assert removed == [newer.query_id, newer.reply_id]


def test_update_changes_only_what_it_names(client, uuid):
    chat = client.open(uuid, "Old", settings={"top_k": 1, "seed": 2})
    chat.update(system="New", settings={"min_p": 0.5}, unset=["settings.seed"])
    assert chat.info()["settings"] == {"top_k": 1, "min_p": 0.5}
    assert [message.content for message in chat.messages()] == ["New"]
    assert [each.uuid for each in client.search(uuid, everywhere=True)] == [uuid]


def test_a_call_that_repeats_its_own_key_stores_nothing(connect, url, scripted, uuid):
    def deliver():
        chat = connect(url).open(uuid)
        (line,) = chat.append("Psst", idempotency_key=f"{uuid} é\n")
        reply = chat.say("Hi", idempotency_key=hash(uuid))
        stream = chat.stream("FOREVER", max_length=2, idempotency_key=f"{uuid}-1")
        assert "".join(stream) == "xx" and "ignored" not in reply.raw
        more = chat.continue_reply(max_length=1, idempotency_key=f"{uuid}-2")
        return line.id, reply.reply_id, stream.reply.reply_id, more.content

    assert deliver() == deliver()
    assert scripted.said(uuid) == ["Psst", "Hi", "ok", "FOREVER", "xxx"]
    chat = connect(url).conversation(uuid)
    assert len({chat.regenerate(max_length=1, idempotency_key=uuid).reply_id for _ in "ab"}) == 1
    with pytest.raises(SessionsError, match="used for another request"):
        chat.say("Other", idempotency_key=hash(uuid))
    with pytest.raises(InvalidRequest, match="1 to 256"):
        chat.say("Hi", idempotency_key="")


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"memory": {"recal": 5}}, "'memory.recal'. Did you mean 'memory.recall'?"),
        ({"temperature": 1}, "'temperature'. Did you mean 'settings.temperature'?"),
        ({"messages": [{"role": "user", "nmae": "a"}]}, "Did you mean 'messages.name'?"),
        ({"zzz": 1}, "unknown field 'zzz'."),
    ],
)
def test_an_ignored_field_is_a_warning(client, uuid, fields, message):
    with pytest.warns(sessions.client.SessionsWarning) as seen:
        client.open(uuid, **fields)
    assert [str(each.message).endswith(message) for each in seen] == [True]


def test_a_warning_points_at_the_callers_line(url, uuid):
    with Client(url) as client, pytest.warns(UserWarning, match="mean 'max_length'") as seen:
        client.open(uuid).say("Hi", max_lenght=3)
    assert seen[0].filename == __file__
