"""Nothing is changed that the client has not seen, or by a misspelt field."""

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


def summary_of(server, uuid):
    return server.get(f"/sessions/{uuid}/summary")


CHANGES = {
    "PUT /prompt": {},
    "PATCH /sessions/{uuid}": {"system": "New"},
    "DELETE /sessions/{uuid}": {},
    "POST /sessions/{uuid}/messages": {"messages": [{"role": "user", "content": "More"}]},
    "PATCH /sessions/{uuid}/messages/{id}": {"content": "New"},
    "DELETE /sessions/{uuid}/messages/{id}": {},
    "PUT /sessions/{uuid}/summary": {"text": "New"},
    "DELETE /sessions/{uuid}/summary": {},
    "POST /sessions/{uuid}/undo": {},
    "POST /sessions/{uuid}/regenerate": {},
}


def sender(server, uuid, route):
    """Starts a conversation, and returns a function that sends the change to it."""
    server.put(uuid=uuid, messages=[{"role": "system", "content": "Old"}], memory={"summary": 64})
    server.http.put(f"/sessions/{uuid}/summary", json={"text": "Old"}).raise_for_status()
    server.put(uuid=uuid, resume=True, settings={"max_length": 1})
    reply_id = server.chat(uuid, "FOREVER")["reply_id"]
    method, path = route.format(uuid=uuid, id=reply_id).split()
    body = CHANGES[route] | ({"uuid": uuid} if path == "/prompt" else {})
    place = "params" if method == "DELETE" else "json"
    return lambda **fields: server.http.request(method, path, **{place: body | fields})


@pytest.mark.parametrize("route", CHANGES)
def test_every_change_takes_every_condition(keyed, uuid, route):
    send = sender(keyed, uuid, route)
    old = keyed.get(f"/sessions/{uuid}")
    keyed.chat(uuid, "The bot's")
    now = keyed.get(f"/sessions/{uuid}")

    def conditions(seen):
        last = seen["messages"][-1]["id"]
        return {"if_last": last, "if_updated": seen["updated"], "if_version": seen["version"]}

    for field, value in conditions(old).items():
        refused = send(**{field: value})
        assert (refused.status_code, refused.json()["field"]) == (409, field)
    assert keyed.get(f"/sessions/{uuid}") == now
    assert "ignored" not in send(**conditions(now)).raise_for_status().json()


@pytest.mark.parametrize(
    "route", [each for each in CHANGES if "PATCH" in each or each.endswith(("{id}", "summary"))]
)
def test_a_parts_version_holds_until_that_part_changes(keyed, uuid, route):
    send = sender(keyed, uuid, route)

    def version():
        if "summary" in route:
            return summary_of(keyed, uuid)["version"]
        read = keyed.get(f"/sessions/{uuid}")
        return read["messages"][2]["version"] if "{id}" in route else read["settings_version"]

    stale = version()
    keyed.post(uuid, "continue", max_length=1)
    keyed.http.patch(f"/sessions/{uuid}", json={"settings": {"seed": 1}})
    keyed.http.put(f"/sessions/{uuid}/summary", json={"text": "The bot's"})
    assert send(if_version=stale).status_code == 409
    fresh = version()
    keyed.chat(uuid, "The bot talks on")
    assert send(if_version=fresh).status_code == 200


def test_a_condition_fails_without_its_conversation_and_counts_in_a_deletes_body(keyed, uuid):
    assert keyed.http.put("/prompt", json={"uuid": uuid, "if_last": 1}).status_code == 409
    keyed.put(uuid=uuid, if_version="")
    assert keyed.http.put("/prompt", json={"uuid": uuid, "if_version": ""}).status_code == 409
    refused = keyed.http.request("DELETE", f"/sessions/{uuid}", json={"if_version": "old"})
    assert refused.status_code == 409


@pytest.mark.parametrize("route", CHANGES)
def test_a_near_miss_stops_a_change_that_would_remove_text(keyed, uuid, route):
    send = sender(keyed, uuid, route)
    before = keyed.get(f"/sessions/{uuid}")
    is_harmless = route.endswith("/messages")
    for typo in ["if_lats", "ifVersion"] + ["last"] * (not is_harmless):
        answer = send(**{typo: 1})
        assert (answer.status_code, answer.json()["field"]) == (400, typo)
    assert keyed.get(f"/sessions/{uuid}") == before
    assert send(colour="blue", **{"last": 1} if is_harmless else {}).status_code == 200


def test_no_condition_is_dropped_wherever_it_is_sent(keyed, uuid):
    keyed.put(uuid=uuid)
    keyed.chat(uuid, "Hi", name="ann")
    assert not keyed.http.put("/prompt?resume=true&_=1", json={"uuid": uuid}).json().get("ignored")
    refusals = {
        f"POST /sessions/{uuid}/undo?if_last=1": 409,
        f"DELETE /v1/conversations/{uuid}?if_last=1": 409,
        f"DELETE /sessions/{uuid}?if_version=": 409,
        f"DELETE /sessions/{uuid}?version=old": 400,
        f"DELETE /messages?name=ann&uuid={uuid}": 400,
    }
    for route, status in refusals.items():
        assert keyed.http.request(*route.split()).status_code == status, route
    misplaced = {"uuid": uuid, "settings": {"resume": True}}
    assert keyed.http.put("/prompt", json=misplaced).status_code == 400
    assert keyed.said(uuid) == ["Hi", "ok"]
    keyed.put(**keyed.get(f"/sessions/{uuid}"))  # What was read can be sent back.


def test_a_misspelt_resume_costs_no_history(keyed, uuid):
    assert keyed.put(uuid=uuid, resumed=True)["did_you_mean"] == {"resumed": "resume"}
    keyed.chat(uuid, "Hi")
    refused = keyed.http.put("/prompt", json={"uuid": uuid, "resumed": True})
    assert refused.status_code == 400 and "Did you mean resume?" in refused.json()["message"]
    keyed.put(uuid=uuid, resume=True, setings={})
    assert keyed.said(uuid) == ["Hi", "ok"]
