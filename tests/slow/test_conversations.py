"""An OpenAI conversation across a stop, an export and an import."""

import json
import subprocess

from tests.support.conversations import ITEMS, KEYS, listed, respond, start
from tests.support.erasure import has_tokens
from tests.support.openai_client import connect
from tests.support.server import BIN, environment, eventually, response_on


def test_a_stop_stores_the_running_turn_erases_removed_text_and_exports_the_rest(tmp_path):
    def sessions(*arguments):
        return subprocess.check_output([BIN / "sessions", *arguments], env=environment())

    with start(tmp_path / "old") as server, connect(server, KEYS["ann"]) as client:
        id = client.conversations.create(metadata={"topic": "SECRET"}).id
        client.conversations.update(id, metadata={"topic": "sums"})
        thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "SECRET"}]}
        items = [thought, ITEMS[2], ITEMS[3] | {"arguments": '"SECRET"'}]
        keyed = {"extra_headers": {"Idempotency-Key": "add"}}
        for item in client.conversations.items.create(id, items=items, **keyed).data[::2]:
            client.conversations.items.delete(item.id, conversation_id=id)
        response = respond(client, id, "Hi", instructions="SECRET", metadata={"a": "SECRET"})
        client.responses.delete(response.id)
        steps = server.steps
        body = {"conversation": id, "input": "FOREVER", "max_output_tokens": 100}
        headers = {"Authorization": server.http.headers["Authorization"]}
        with server.send("/v1/responses", body, headers=headers) as running:
            eventually(lambda: server.steps > steps + 3)
            server.stop()
            last = json.load(response_on(running))
    assert not any(b"SECRET" in file.read_bytes() for file in server.folder.glob("sessions.db*"))
    assert not has_tokens(server.folder, "SECRET")
    (tmp_path / "export").write_bytes(sessions("export", "--data-dir", server.folder))
    sessions("import", tmp_path / "export", "--data-dir", tmp_path / "new")
    with start(tmp_path / "new") as server:
        assert server.get(f"/v1/conversations/{id}")["metadata"] == {"topic": "sums"}
        assert server.get(f"/v1/responses/{last['id']}") == last
        assert server.said(id) == ["Sure.", "Hi", "ok", "FOREVER", "x" * 100]
        assert listed(server, id)[2]["id"] == response.output[0].id
