import json
import os
import re
import select
import signal
import subprocess
import sys

import pytest

from tests.support.server import BIN, environment

pytestmark = pytest.mark.slow

CHAT = [BIN / "sessions", "chat"]
# A new session with the pty as its controlling terminal, so that Ctrl-C is a real signal.
# A shell's background job inherits an ignored SIGINT, so the default is restored.
LOGIN = [
    sys.executable,
    "-Sc",
    "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); "
    "os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])",
]


class Terminal:
    def __init__(self, *args, **variables):
        self._fd, inner = os.openpty()
        variables = environment(**variables, TERM="dumb", INPUTRC=os.devnull)
        self.process = subprocess.Popen([*LOGIN, *CHAT, *args], stdin=inner, env=variables)
        os.close(inner)
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._fd)

    def type(self, keys, until="\n> "):
        os.write(self._fd, keys.encode())
        while until.encode() not in self._unread:
            assert select.select([self._fd], [], [], 60)[0], self._unread
            self._unread += os.read(self._fd, 65536)
        shown, _, self._unread = self._unread.partition(until.encode())
        return shown.decode().replace("\r\n", "\n").removesuffix("\r")


def test_a_chat_on_a_terminal(server, variables, uuid):
    server.put(uuid=uuid, messages=[{"role": "user", "content": "Old \x1b[2J"}])
    with Terminal(uuid, "--system", "Be brief.", "--set", "max_length=0", **variables) as terminal:
        assert terminal.type("").endswith("system: Be brief.\nuser: Old \\x1b[2J")
        assert terminal.type("/retry\r").startswith("/retry\nError: ")
        assert terminal.type("/undo\r").endswith("Removed 1 message.")
        assert terminal.type("/UNDO\r").endswith("There is nothing to undo.")
        assert terminal.type("i\x01H\r").endswith("\nok")  # Ctrl-A goes to the line's start.
        first = server.get(f"/sessions/{uuid}")["messages"][-1]["id"]
        assert terminal.type("/retry\r") == "/retry\nok"
        assert server.get(f"/sessions/{uuid}")["messages"][-1]["id"] > first
        assert terminal.type("/prompt Bye\r") == (
            "/prompt Bye\nBe brief.USER: Hi\nASSISTANT:ok\nUSER: Bye\nASSISTANT:\n"
            "[51 of 16384 tokens, 0 messages left out]"
        )
        terminal.type("FOREVER\r", until="xxx")
        terminal.type("\x03")
        assert server.said(uuid)[2] == "FOREVER" and server.said(uuid)[3].startswith("xxx")
        assert terminal.type("/undo\r").endswith("Removed 2 messages.")
        assert "not a command" in terminal.type("/udno\r")
        terminal.type("//undo\r")
        terminal.type("\x04", until="\n")
        assert terminal.process.wait(60) == 0
    assert server.said(uuid) == ["Hi", "ok", "/undo", "ok"]


def dimmed_and_plain(shown):
    """The text of a command's output in each style, without the echo of the command."""
    parts = re.split(r"\x1b\[2m(.*?)\x1b\[0m", shown.partition("\n")[2], flags=re.S)
    return "".join(parts[1::2]), "".join(parts[::2])


def test_the_thought_is_dimmed_above_the_answer(server, variables, uuid):
    server.put(uuid=uuid, messages=[{"role": "user", "content": "«<think>Hm\x1b.</think>Yes.»"}])
    server.chat(uuid)
    with Terminal(uuid, "--set", "max_length=0", **variables) as terminal:
        terminal.type("")
        assert dimmed_and_plain(terminal.type("/retry\r")) == (r"[Thinking] Hm\x1b.", "\n\nYes.")
    assert server.said(uuid)[-1] == "Yes."


def test_a_thought_is_shown_while_it_runs(variables, uuid):
    fields = ["--set", "max_length=0", "--set", "reply_prefix=<think>"]
    with Terminal(uuid, *fields, **variables) as terminal:
        terminal.type("")
        terminal.type("FOREVER\r", until="\x1b[2m[Thinking] x")
        terminal.type("\x03")
        terminal.type("/continue\r", until="\x1b[2m[Thinking] x")
        terminal.type("\x03")


def test_continue_extends_the_reply_and_keeps_the_fields(server, variables, uuid):
    with Terminal(
        uuid, "--set", "max_length=2", "--set", "reply_prefix=>", **variables
    ) as terminal:
        terminal.type("")
        assert terminal.type("/continue\r").startswith("/continue\nError: ")
        assert "\n>xx\n[The reply reached its limit. Type /continue" in terminal.type("FOREVER\r")
        assert terminal.type("/continue\r").startswith("/continue\nxx\n")
        terminal.type("FOREVER\r")
    assert server.said(uuid)[1::2] == [">xxxx", ">xx"]


@pytest.fixture
def piped(variables):
    def piped(*args, lines):
        options = {"env": environment(**variables), "capture_output": True}
        return subprocess.run([*CHAT, *args], input=lines, **options)

    return piped


def test_a_pipe_in_gives_plain_text_out(piped, server, uuid):
    done = piped(uuid, lines=b"\xef\xbb\xbfHi\r\n\r\n/undo\ncaf\xe9")
    assert (done.returncode, done.stdout, done.stderr) == (0, b"ok\nok\nok\n", b"")
    assert server.said(uuid)[::2] == ["Hi", "/undo", "caf\ufffd"]


def test_a_pipe_gets_the_thought_only_on_request(piped):
    line = "«<think>Hm.</think>Yes.»\n".encode()
    done = piped(lines=line)
    assert (done.stdout, done.stderr) == (b"Yes.\n", b"")
    assert json.loads(piped("--json", lines=line).stdout)["reasoning"] == "Hm."
    for own in ("reasoning=inline", "Reasoning=inline"):
        assert piped("--set", own, lines=line).stdout == b"<think>Hm.</think>Yes.\n"


def test_json_lines_until_the_first_error(piped):
    done = piped("--json", "--set", "tpyo=1", lines=b"Hi\nFAIL\nBye\n")
    assert [json.loads(line)["text"] for line in done.stdout.splitlines()] == ["ok"]
    assert done.returncode == 1 and b"field tpyo" in done.stderr and b"Error: " in done.stderr


def test_a_reply_cannot_send_escape_codes(piped):
    only_escapes = ["--set", "logit_bias=[[27, 100], [111, false], [107, false]]"]
    done = piped(*only_escapes, "--set", "max_length=2", lines=b"Hi\n")
    assert done.stdout == rb"\x1b\x1b" + b"\n" and b"max_length" in done.stderr


@pytest.mark.parametrize("ending", ["reader leaves", "terminated"])
def test_the_turn_ends_with_the_command(server, variables, uuid, ending):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [*CHAT, uuid, "--set", "max_length=0"]
    with subprocess.Popen(command, env=environment(**variables), bufsize=0, **pipes) as process:
        process.stdin.write(b"FOREVER\n")
        assert process.stdout.read(1) == b"x"
        if ending == "terminated":
            process.send_signal(signal.SIGTERM)
        else:
            process.stdout.close()
        assert process.stderr.read() == b""
    assert server.get(f"/sessions/{uuid}")["messages"][-1]["stats"]["finish_reason"] == "cancelled"


@pytest.mark.parametrize("command", ["/undo", "/retry", "/continue"])
def test_a_command_first_shows_what_another_client_has_added(server, variables, uuid, command):
    with Terminal(uuid, **variables) as terminal:
        terminal.type("")
        terminal.type("Hi\r")
        server.chat(uuid, "From a bot")
        before = server.get(f"/sessions/{uuid}")
        shown = terminal.type(f"{command}\r")
        assert "user: From a bot" in shown and "Repeat the command" in shown
        assert server.get(f"/sessions/{uuid}") == before
        terminal.type(f"{command}\r")
        assert server.get(f"/sessions/{uuid}") != before


def test_a_second_undo_does_not_remove_a_turn_that_was_never_shown(server, variables, uuid):
    with Terminal(uuid, **variables) as terminal:
        terminal.type("")
        server.chat(uuid, "From a bot")
        terminal.type("Hi\r")
        assert "Removed 2" in terminal.type("/undo\r")
        assert "user: From a bot" in terminal.type("/undo\r")
    assert server.said(uuid)[0] == "From a bot"
