"""Stopping a given turn at each point of its way."""

import sqlite3
from contextlib import closing, contextmanager

from tests.support.server import eventually
from tests.support.two_keys import BOB, ENDLESS, answer_on, keyed_by


@contextmanager
def locked_database(server):
    with closing(sqlite3.connect(server.folder / "sessions.db")) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


def say(server, uuid, key, headers=()):
    body = {"uuid": uuid, "query": "Hi"}
    return server.http.post("/chat", json=body, headers=keyed_by(key) | dict(headers))


def test_a_withdrawal_that_overtakes_its_turn_still_stops_it(keyed, uuid):
    keyed.put(uuid=uuid)
    keyed.http.put("/prompt", json={"uuid": uuid}, headers=BOB)
    assert keyed.post(uuid, "cancel", turn=uuid, withdraw=True).json() == {"cancelled": False}
    for _attempt in range(2):
        refused = say(keyed, uuid, uuid)
        assert (refused.status_code, refused.json()["error"]) == (409, "withdrawn")
    assert keyed.said(uuid) == []
    assert say(keyed, uuid, uuid, BOB).json()["text"] == "ok"
    keyed.post(uuid, "cancel", turn="not withdrawn")
    assert say(keyed, uuid, "not withdrawn").json()["text"] == "ok"


def test_a_withdrawn_turn_leaves_the_queue_while_the_bot_goes_on(keyed, uuid):
    keyed.put(uuid=uuid)
    with keyed.start(uuid, **ENDLESS), keyed.start(uuid, uuid, query="Mine") as mine:
        assert keyed.post(uuid, "cancel", turn=uuid, withdraw=True).json() == {"cancelled": True}
        assert answer_on(mine)["error"] == "withdrawn"
        (bots,) = keyed.live(uuid)["turns"]
        assert not bots["stopping"]
        keyed.post(uuid, "cancel", turn=bots["id"])
    assert keyed.said(uuid)[0::2] == ["FOREVER"]


def test_a_turn_that_is_withdrawn_before_its_first_token_stores_nothing(keyed, uuid):
    keyed.put(uuid=uuid)
    hang = keyed.folder / "hang"
    hang.touch()
    try:
        body = {"uuid": uuid, "query": "Long. " * 100}
        mine = keyed.send("/chat", body, headers=keyed_by(uuid))
        keyed.turn(uuid, lambda turn: turn["state"] == "running")
        stop = keyed.send(f"/sessions/{uuid}/cancel", {"turn": uuid, "withdraw": True})
        keyed.turn(uuid, lambda turn: turn["stopping"])
    finally:
        hang.unlink()
    with mine, stop:
        assert (answer_on(mine)["error"], answer_on(stop)) == ("withdrawn", {"cancelled": True})
    assert keyed.said(uuid) == []


def test_text_so_far_is_kept_and_every_retry_gets_it(keyed, uuid):
    keyed.put(uuid=uuid)
    body = {"uuid": uuid, **ENDLESS}
    with (
        keyed.start(uuid, uuid, **ENDLESS) as first,
        keyed.send("/chat", body, headers=keyed_by(uuid)) as retry,
    ):
        keyed.wait_for_queue(1)
        keyed.post(uuid, "cancel", turn=uuid, withdraw=True)
        reply = answer_on(first)
        assert answer_on(retry) == reply
    assert keyed.http.post("/chat", json=body, headers=keyed_by(uuid)).json() == reply
    assert keyed.said(uuid) == ["FOREVER", reply["text"]] and reply["text"]


def test_generation_stops_before_the_record_of_the_stop_can_be_written(keyed, uuid):
    keyed.put(uuid=uuid)
    with keyed.start(uuid, **ENDLESS) as running, keyed.start(uuid, "next" + uuid, **ENDLESS):
        with locked_database(keyed):
            tries = [keyed.send(f"/sessions/{uuid}/cancel", {}, headers=keyed_by(uuid))]
            eventually(lambda: "sessions_generating 0" in keyed.http.get("/metrics").text, 5)
            tries.append(keyed.send(f"/sessions/{uuid}/cancel", {}, headers=keyed_by(uuid)))
        assert answer_on(running)["finish_reason"] == "cancelled"
        for connection in tries:
            with connection:
                assert answer_on(connection) == {"cancelled": True}
        assert not keyed.turn(uuid, lambda turn: turn["text"])["stopping"]
        keyed.post(uuid, "cancel")


def test_an_edit_whose_client_left_the_queue_never_runs(keyed, uuid):
    keyed.put(uuid=uuid)
    with keyed.start(uuid, **ENDLESS):
        with keyed.send(f"/sessions/{uuid}/undo", {}):
            keyed.wait_for_queue(1)
        keyed.post(uuid, "cancel")
    keyed.chat(uuid, "Hi")
    assert keyed.said(uuid)[0::2] == ["FOREVER", "Hi"]
