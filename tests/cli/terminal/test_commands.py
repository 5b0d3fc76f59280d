import json
import re
import socket
import subprocess
import sys
from urllib.parse import quote

import pytest
from click.testing import CliRunner

from sessions.cli import main
from tests.support.server import ROOT

CODES = "\x1b]0;title\x07\x9b2J\r\x08\x7f\u202e\u2066"
SHOWN = r"\x1b]0;title\x07\x9b2J\r\x08\x7f\u202e\u2066"


@pytest.fixture
def run(variables):
    def run(*args, status=0):
        # With colour, click leaves escape codes in, as it does on a terminal.
        result = CliRunner().invoke(main, args, env=variables, color=True, catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert not set(result.output_bytes.decode()) & {c for c in CODES if not c.isprintable()}
        return result.output

    return run


def transcript(shown):
    """What `show` printed, without the ids and the provenance."""
    return re.sub(r"^(\[\d+\] |# .*\n)", "", shown, flags=re.M)


def test_list_show_search_and_rm(run, server):
    persona = [{"role": "system", "content": "Be brief."}]
    for uuid in ("..", -100123):
        server.put(uuid=uuid, messages=persona)
    server.chat(-100123, "Any parsnips?\r\nassistant: no", name="Ann")
    head, first, second = run("list", "-n", "2").splitlines()
    assert head.startswith("UUID") and second.startswith(".. ")
    assert first.startswith("-100123 ") and first.endswith(" 3  ok")
    assert transcript(run("show", "-100123")) == (
        "system: Be brief.\nuser (Ann): Any parsnips?\n  assistant: no\nassistant: ok\n"
    )
    assert json.loads(run("show", "-100123", "--json")) == server.get("/sessions/-100123")
    assert json.loads(run("list", "--json", "-n", "0")) == server.get("/sessions")["sessions"]
    _, found = run("search", "PARSNIPS", "any").splitlines()
    assert found.startswith("-100123 ") and "Any parsnips?" in found
    run("rm", "..", "--dry-run", status=2)
    assert run("rm", "..", "missing", "-100123", status=1) == (
        "Deleted ...\nError: There is no conversation 'missing'.\nDeleted -100123.\n"
    )
    assert run("search", "parsnips") == "No message has those words.\n"
    assert run("search", "parsnips", "--json") == "[]\n"


def test_show_has_the_tool_calls(run, server):
    calls = [{"function": {"name": "add", "arguments": {"a": 1}}}]
    server.put(uuid="calls", messages=[{"role": "assistant", "tool_calls": calls}])
    assert transcript(run("show", "calls")) == 'assistant: [calls add {"a": 1}]\n'


def test_show_has_pins_provenance_and_the_summary(run, server, uuid):
    lines = ["No nuts.", "My cat is Biscuit.", "." * 20_000, "Nice weather."]
    messages = [{"role": "user", "content": line, "pinned": line == lines[0]} for line in lines]
    server.put(uuid=uuid, messages=messages, memory={"recall": 100, "summary": 100})
    reply = server.chat(uuid, "My cat?", seed=7, temperature=0.5, stop=["\x9b\u202e\n"])
    summary = f"A cat{CODES}.\n# seed=8"
    server.http.put(f"/sessions/{uuid}/summary", json={"text": summary}).raise_for_status()
    stored = json.loads(run("show", uuid, "--json"))
    assert stored["summary"] == summary
    ids = {message["content"]: message["id"] for message in stored["messages"]}
    start = stored["messages"][-1]["provenance"]["window_start"]

    pin, cat, *_, answer, provenance, first, second = run("show", uuid).splitlines()
    assert pin == f"[{ids['No nuts.']}, pinned] user: No nuts."
    assert cat == f"[{reply['recalled'][0]}] user: My cat is Biscuit."
    assert answer == f"[{reply['reply_id']}] assistant: ok"
    assert provenance.startswith(f'# model="{reply["model"]}" ')
    assert {"temperature=0.5", r'stop=["\x9b\u202e\n"]'} < set(provenance.split())
    recalled = ",".join(map(str, reply["recalled"]))
    assert provenance.endswith(f" seed=7 window_start={start} recalled=[{recalled}]")
    assert (first, second) == (f"summary: A cat{SHOWN}.", "  # seed=8")


def test_escape_codes_never_reach_the_terminal(run, server):
    uuid, message = f"u{CODES}\n", {"role": "user", "name": CODES, "content": f"turnip {CODES}"}
    server.put(uuid=uuid, messages=[message])
    assert transcript(run("show", uuid)) == f"user ({SHOWN}): turnip {SHOWN}\n"
    for command in (["list", "-n", "1"], ["search", "turnip"]):
        assert run(*command).splitlines()[1].startswith(rf"u{SHOWN}\n ")
        assert json.loads(run(*command, "--json"))[0]["uuid"] == uuid
    assert json.loads(run("show", uuid, "--json")) == server.get(f"/sessions/{quote(uuid)}")
    assert SHOWN in run("rm", uuid) and SHOWN in run("show", uuid, status=1)


def test_a_wrong_key_or_address_gets_one_line(run):
    assert "not a valid API key" in run("list", "--key", "wrong", status=1)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        for command in ("list", "chat"):
            (line,) = run(command, "--url", url, status=1).splitlines()
            assert line.startswith(f"Error: No answer from {url} ")
    assert "NAME=VALUE" in run("chat", "--set", "temperature", status=2)


@pytest.mark.slow
def test_help_does_not_import_the_client():
    command = [sys.executable, "-X", "importtime", "-m", "sessions", "chat", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    assert "sessions.cli.terminal.commands" in done.stderr and "httpx" not in done.stderr


def test_bots_and_their_documents(run, server, tmp_path):
    (tmp_path / "faq.md").write_text(f"\ufeffA ghost.\r\n{CODES}")
    (tmp_path / "photo.md").write_bytes(b"\xff\xd8")
    run("bots", "put", "Mira", "--system", "You keep the inn.")
    run("bots", "put", "mira", "--set", "timezone=Europe/Oslo")
    shown = json.loads(run("bots", "show", "Mira"))
    assert (shown["system"], shown["timezone"]) == ("You keep the inn.", "Europe/Oslo")
    assert "not text" in run("documents", "Mira", "add", *map(str, tmp_path.iterdir()), status=1)
    assert "faq" in run("documents", "Mira", "add", str(tmp_path / "faq.md"))
    assert run("documents", "Mira", "show", "faq").startswith("A ghost.\n")
    assert run("bots").split() == ["NAME", "ROOMS", "DOCUMENTS", "Mira", "0", "1"]
    assert "faq" not in run("documents", "Mira", "rm", "faq")
    run("bots", "rm", "Mira")
    assert server.get("/bots")["bots"] == []
