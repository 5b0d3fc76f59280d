"""`if_last` and `if_updated`: nothing is changed that the client has not seen."""

import pytest

from tests.support.two_keys import ENDLESS, answer_on

ACTIONS = ["undo", "regenerate", "continue"]


@pytest.mark.parametrize("action", ACTIONS)
def test_a_change_goes_ahead_only_from_the_last_message(keyed, uuid, action):
    keyed.put(uuid=uuid)
    seen = keyed.chat(uuid, "Mine")["reply_id"]
    last = keyed.chat(uuid, "The bot's")["reply_id"]
    before = keyed.get(f"/sessions/{uuid}")
    refused = keyed.post(uuid, action, uuid, if_last=seen)
    error = refused.json()
    assert (refused.status_code, error["field"], error["last_id"]) == (409, "if_last", last)
    assert keyed.get(f"/sessions/{uuid}") == before
    fields = {"if_last": str(last), "if_updated": before["updated"]}
    done = keyed.post(uuid, action, uuid, **fields)
    assert done.status_code == 200 and "ignored" not in done.json()
    assert keyed.post(uuid, action, uuid, **fields).json() == done.json()  # A retry.
    assert keyed.post(uuid, action, **fields).status_code == 409  # A second click.


@pytest.mark.parametrize("action", ACTIONS)
def test_it_is_checked_after_the_turn_ahead(keyed, uuid, action):
    keyed.put(uuid=uuid)
    seen = keyed.chat(uuid, "Mine")["reply_id"]
    with (
        keyed.start(uuid, **ENDLESS) as bots,
        keyed.send(f"/sessions/{uuid}/{action}", {"if_last": seen}) as mine,
    ):
        keyed.wait_for_queue(1)
        keyed.post(uuid, "cancel")
        reply = answer_on(bots)
        assert answer_on(mine)["last_id"] == reply["reply_id"]
    assert keyed.said(uuid) == ["Mine", "ok", "FOREVER", reply["text"]]


def test_a_reply_that_has_grown_keeps_its_id_but_not_its_time(keyed, uuid):
    keyed.put(uuid=uuid)
    seen = keyed.chat(uuid, "FOREVER", max_length=1)["reply_id"]
    updated = keyed.get(f"/sessions/{uuid}")["updated"]
    assert keyed.post(uuid, "continue", max_length=1).json()["reply_id"] == seen
    assert (
        keyed.post(uuid, "undo", if_last=seen, if_updated=updated).json()["field"] == "if_updated"
    )
    assert keyed.said(uuid) == ["FOREVER", "xx"]


def test_a_line_after_the_reply_or_a_new_conversation_counts_as_moving_on(keyed, uuid):
    keyed.put(uuid=uuid)
    seen = keyed.chat(uuid, "Hi")["reply_id"]
    keyed.post(uuid, "messages", messages=[{"role": "user", "content": "Later"}])
    assert keyed.post(uuid, "regenerate", if_last=seen).status_code == 409
    assert keyed.http.post("/chat", json={"uuid": uuid, "if_last": seen}).status_code == 409
    keyed.put(uuid=uuid)
    keyed.chat(uuid, "Hi")
    assert keyed.post(uuid, "undo", if_last=seen).status_code == 409
    for bad in ("last", True, -1, 2**63):
        refused = keyed.post(uuid, "undo", if_last=bad)
        assert (refused.status_code, refused.json()["field"]) == (400, "if_last")
