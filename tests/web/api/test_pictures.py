"""Pictures through each API, the client and the terminal."""

import textwrap
from base64 import b64encode, urlsafe_b64encode

import pytest
from click.testing import CliRunner
from PIL import Image

from sessions.cli import main
from sessions.client import Client, InvalidRequest
from sessions.pictures.picture import data_url
from tests.support.database import query, run
from tests.support.pictures import encoded, picture
from tests.support.server import SCRIPTED, computed
from tests.support.two_keys import BOB, TwoKeyServer, keyed_by

RED = picture("red")
URL, BASE64 = data_url(RED), b64encode(RED.data).decode()
CELLS = 2 * 42


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with TwoKeyServer(
        tmp_path_factory.mktemp("seeing"), "-m", "seeing", command=SCRIPTED
    ) as server:
        yield server
        assert "A request failed" not in server.log


def images_of(server, uuid):
    messages = server.get(f"/sessions/{uuid}")["messages"]
    return [each for message in messages for each in message.get("images", ())]


@pytest.mark.parametrize(
    "body",
    [
        {"images": [BASE64]},
        {"query": "Look", "IMAGES": URL.replace("image/png", "image/jpeg")},
        {"query": "Look", "images": ["\r\n".join(textwrap.wrap(BASE64, 76))]},
        {"query": "Look", "images": [urlsafe_b64encode(RED.data).decode().rstrip("=")]},
        {"query": [{"text": "Look"}, {"type": "image_url", "image_url": {"url": URL}}]},
    ],
    ids=range(5),
)
def test_a_picture_is_stored_once_and_served_as_it_is(server, uuid, body):
    server.put(uuid=uuid)
    for _ in range(2):
        reply = server.http.post("/chat", json={"uuid": uuid, **body}, headers=keyed_by(uuid))
        assert reply.json()["prompt_tokens"] > CELLS
    assert images_of(server, uuid) == [RED.as_json()]
    assert computed(server.chat(uuid, "Hi")) < 30
    served = server.http.get(f"/pictures/{RED.id}")
    assert (served.content, served.headers["content-type"]) == (RED.data, "image/png")
    assert server.http.get(f"/pictures/{RED.id}", headers=BOB).status_code == 404
    sql = "SELECT count(*) FROM pictures WHERE hash = ?"
    assert query(server.folder / "sessions.db", sql, RED.id) == [(1,)]


@pytest.mark.parametrize(
    ("images", "problem"),
    [
        (["https://example.com/cat.png"], "never fetches a URL"),
        (["cat.png"], "is not a PNG"),
        ([{"id": RED.id}], "base64"),
        ([BASE64, BASE64[:-80]], "Picture 2 of this request is a damaged file"),
        ([BASE64] * 101, "over 100 pictures"),
        ([encoded(Image.new("1", (8000, 8000)))] * 16, "pixels"),
    ],
    ids=range(6),
)
def test_a_bad_picture_gets_a_clear_error_and_stores_nothing(server, uuid, images, problem):
    server.put(uuid=uuid)
    response = server.http.post("/chat", json={"uuid": uuid, "query": "Look", "images": images})
    assert response.status_code in (400, 413) and problem in response.json()["message"]
    assert server.said(uuid) == []


def test_a_phones_photo_may_exceed_the_usual_body(server, uuid):
    server.put(uuid=uuid)
    server.chat(uuid, "Look", images=[b64encode(RED.data + bytes(9_000_000)).decode()])
    assert len(images_of(server, uuid)) == 1
    server.http.delete(f"/sessions/{uuid}")


def test_no_text_passes_for_a_picture(server, uuid):
    server.put(uuid=uuid)
    body = f'{{"query": "\\ud801 [picture] <__media__>", "images": ["{BASE64}"], "parts": true}}'
    prompt = server.http.post(f"/sessions/{uuid}/prompt", content=body).json()
    assert sum(token > 260 for token in prompt["tokens"]) == 80
    assert prompt["parts"][0]["text"] == "USER: [picture]\ufffd [picture] <__media__>\nASSISTANT:"


def test_openais_image_parts(server):
    def post(path, **body):
        return server._ok(server.http.post(f"/v1/{path}", json=body))

    parts = [{"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": "Look"}]
    usage = post("chat/completions", messages=[{"role": "user", "content": parts}])["usage"]
    assert usage["prompt_tokens"] > CELLS

    parts = [{"type": "input_image", "image_url": data_url(picture("green"))}]
    first = post("responses", input=[{"role": "user", "content": parts}])
    second = post("responses", input="And?", previous_response_id=first["id"])
    assert second["usage"]["input_tokens_details"]["cached_tokens"] > CELLS

    result = {"type": "function_call_output", "call_id": "a", "output": parts}
    id = post("conversations", items=[{"role": "user", "content": parts}, result])["id"]
    items = server.get(f"/v1/conversations/{id}/items", order="asc")["data"]
    assert post("responses", input=items, store=False)["usage"]["input_tokens"] > 2 * CELLS
    stolen = server.http.post("/v1/responses", json={"input": items}, headers=BOB)
    assert stolen.status_code == 404


def test_the_client_the_terminal_and_an_export(server, uuid, tmp_path):
    (path := tmp_path / "red.png").write_bytes(RED.data)
    address = {"SESSIONS_URL": str(server.http.base_url), "SESSIONS_KEY": "secret-of-bob"}
    with Client(*address.values()) as client:
        room = client.open(uuid)
        room.say("Look", images=str(path))
        room.append({"role": "user", "images": [path, RED.data]})
        with pytest.raises(InvalidRequest, match="Cannot read"):
            room.say("Look", images=["missing.png"])
        CliRunner().invoke(main, ["chat", uuid, "--image", str(path)], "Hi\n", env=address)
        shown = CliRunner().invoke(main, ["show", uuid], env=address).output
        assert shown.count("[picture, 64 x 48]") == 4
        exported = run(server.folder, "export", "--owner", "bob").stdout
        room.delete()
    assert exported.count(URL) == 4
    assert run(tmp_path / "new", "import", "-", input=exported).exit_code == 0
    assert run(tmp_path / "new", "export").stdout == exported
