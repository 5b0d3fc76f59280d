"""examples/irc.py on a real IRC server and a real model, through a kill of bot and service."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.support import MODEL
from tests.support.server import ROOT, Server, environment, eventually, free_port

CONFIG = """
[Global]
Name = irc.test
Info = test
Listen = 127.0.0.1
Ports = {port}
MotdPhrase = hi
[Limits]
MaxPenaltyTime = 0
[Options]
DNS = no
Ident = no
PAM = no
"""


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Person:
    def __init__(self, port):
        def connect():
            with suppress(OSError):
                return socket.create_connection(("127.0.0.1", port), timeout=120)

        self.socket = eventually(connect, 20)
        self._lines = self.socket.makefile(encoding="utf-8", errors="replace")

    def send(self, *lines):
        self.socket.sendall("".join(f"{line}\r\n" for line in lines).encode())

    def hear(self, *words):
        return next(line for line in self._lines if all(word in line for word in words))


def test_the_bot_remembers_a_person_across_channels_and_kills(tmp_path, cache_dir):
    if not (ngircd := shutil.which("ngircd", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("This needs an IRC server: apt-get install ngircd")
    assert len((ROOT / "examples/irc.py").read_text().splitlines()) < 40
    port = free_port()
    (config := tmp_path / "ngircd.conf").write_text(CONFIG.format(port=port))
    flags = ["-m", MODEL, "--cache-dir", cache_dir, "--prefill-chunk", 64]
    flags += ["--generation", '{"temperature": 0}']

    def start():
        server = stack.enter_context(Server(tmp_path / "data", *flags))
        variables = environment(SESSIONS_URL=server.http.base_url, no_proxy="*")
        command = [sys.executable, ROOT / "examples/irc.py", "127.0.0.1", port, "#yard,#hall"]
        bot = stack.enter_context(running(*command, env=variables))
        ann.hear(":Mira!", "JOIN", "#hall")
        return server, bot

    with ExitStack() as stack:
        stack.enter_context(running(ngircd, "--nodaemon", "--config", config))
        ann = Person(port)
        stack.enter_context(ann.socket)
        ann.send("NICK ann", "USER ann 0 * :Ann")
        ann.hear(" 001 ")
        ann.send("JOIN #yard,#hall")
        server, bot = start()
        ann.send("PRIVMSG #yard :My horse is called Biscuit.", "PRIVMSG Mira :My horse bites.")
        ann.hear(":Mira!", "PRIVMSG ann :")

        for pid in (bot.pid, server.worker_pid, server.process.pid):
            os.kill(pid, signal.SIGKILL)
        ann.hear(":Mira!", "QUIT")
        server, bot = start()
        ann.send("NICK annie", "PRIVMSG #hall :Mira, what is my horse called?")
        assert "Biscuit" in ann.hear(":Mira!", "PRIVMSG #hall :")
        *_, reply = server.get("/sessions/%23hall")["messages"]
        assert [each["uuid"] for each in reply["provenance"]["recalled_elsewhere"]] == ["#yard"]
        ann.send("PRIVMSG #hall :Mira, forget me")
        assert "forgotten 5 lines" in ann.hear(":Mira!", "PRIVMSG #hall :")
