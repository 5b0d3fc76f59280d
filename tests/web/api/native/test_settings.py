"""PATCH /sessions/UUID, which changes only what it names."""

import pytest

from tests.support.two_keys import BOB, ENDLESS, answer_on, keyed_by


def patch(server, uuid, **body):
    response = server.http.patch(f"/sessions/{uuid}", json=body)
    assert response.json() == {"uuid": uuid}
    return server.get(f"/sessions/{uuid}")


def test_what_a_bot_sets_meanwhile_stays(keyed, uuid):
    keyed.put(uuid=uuid, settings={"top_k": 3})
    bots = {"uuid": uuid, "resume": True, "settings": {"seed": 7}, "memory": {"recall": 9}}
    mine = {"settings": {"Temperature": "0.7", "think": False}, "memory": {"summary": 8}}
    with keyed.start(uuid, **ENDLESS), keyed.send("/prompt", bots | {"end": "|"}, "PUT"):
        keyed.wait_for_queue(1)
        with keyed.send(f"/sessions/{uuid}", mine, "PATCH") as saving:
            keyed.wait_for_queue(2)
            keyed.post(uuid, "cancel")
            assert answer_on(saving) == {"uuid": uuid}
    shown = keyed.get(f"/sessions/{uuid}")
    assert shown["settings"] == {"seed": 7, "temperature": 0.7, "think": False}
    assert (shown["stored_memory"], shown["end"]) == ({"recall": 9, "summary": 8}, "|")


def test_fields_are_cleared_under_any_of_their_names(keyed, uuid):
    settings = {"max_length": 1, "lora": "loud", "regex": "a", "logit_bias": {"5": 1}}
    keyed.put(uuid=uuid, settings=settings, memory={"recall": 9, "summary": 8})
    unset = ["Settings.max_tokens", "settings.seed", "memory.recall"]
    shown = patch(keyed, uuid, unset=unset, settings={"choices": ["b"], "lora": None})
    assert shown["settings"] == {"lora": "loud", "choices": ["b"], "logit_bias": {"5": 1}}
    assert (shown["stored_memory"], shown["memory"]["recall"]) == ({"summary": 8}, 0)
    assert keyed.chat(uuid, "Hi")["text"] == "b"


def test_custom_affixes_are_told_from_the_templates_own(keyed, uuid):
    keyed.put(uuid=uuid, template="chatml")
    own = keyed.get(f"/sessions/{uuid}")
    assert own["custom_affixes"] == []
    shown = patch(keyed, uuid, prefix="Q: ", end="")
    assert (shown["template"], shown["custom_affixes"]) == ("chatml", ["prefix", "end"])
    assert "Q: Hi" in keyed.get(f"/sessions/{uuid}/prompt", query="Hi")["text"]
    shown = patch(keyed, uuid, unset="prefix")
    assert (shown["prefix"], shown["custom_affixes"]) == (own["prefix"], ["end"])
    shown = patch(keyed, uuid, template="default", suffix="A:")
    assert (shown["end"], shown["custom_affixes"]) == ("\n", ["suffix"])
    assert "prefix" not in patch(keyed, uuid, template="model", unset=["end"])


def test_one_part_of_the_system_prompt_changes_alone(keyed, uuid):
    def said(shown):
        return [(each["content"], each.get("metadata")) for each in shown["messages"]]

    keyed.put(uuid=uuid, messages=[{"role": "user", "content": "Hi", "pinned": True}])
    assert said(patch(keyed, uuid, system="One")) == [("One", None), ("Hi", None)]
    first = patch(keyed, uuid, system=[None, "Two"])["messages"][0]["id"]
    keyed.http.patch(f"/sessions/{uuid}/messages/{first}", json={"metadata": 1})
    shown = patch(keyed, uuid, system=["New"])
    assert said(shown) == [("New", 1), ("Two", None), ("Hi", None)]
    assert patch(keyed, uuid, overflow="error")["messages"] == shown["messages"]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"settings": {"temperature": "warm"}}, "settings.temperature"),
        ({"settings": {"lora": "absent"}}, "lora"),
        ({"settings": {"regex": "("}}, "regex"),
        ({"memory": {"recall": -1}}, "memory.recall"),
        ({"template": "absent"}, "template"),
        ({"unset": ["seed"]}, "unset[0]"),
        ({"system": [{}]}, "system[0]"),
        ({"system": "x" * 20_000}, None),
    ],
)
def test_a_bad_field_changes_nothing(keyed, uuid, body, field):
    uuid = uuid[:60]
    keyed.put(uuid=uuid, messages=[{"role": "user", "content": "Hi", "pinned": True}])
    before = keyed.get(f"/sessions/{uuid}")
    refused = keyed.http.patch(f"/sessions/{uuid}", json={"end": "|", **body})
    assert (refused.status_code, refused.json().get("field")) == (400, field)
    assert keyed.get(f"/sessions/{uuid}") == before


def test_it_creates_nothing_and_a_retry_repeats_nothing(keyed, uuid):
    keyed.put(uuid=uuid)
    path, body = f"/sessions/{uuid}", {"settings": {"top_k": 1}}
    assert keyed.http.patch(path, json=body, headers=BOB).status_code == 404
    assert keyed.http.patch(path, json={"end": ""}, headers=BOB).status_code == 404
    keyed.http.patch(path, json=body, headers=keyed_by(uuid))
    patch(keyed, uuid, settings={"top_k": 2})
    assert keyed.http.patch(path, json=body, headers=keyed_by(uuid)).status_code == 200
    assert keyed.get(path)["settings"] == {"top_k": 2}
