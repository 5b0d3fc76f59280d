import shutil
import subprocess
import sys

import pytest

from tests.support.docs import examples, run_example
from tests.support.server import ROOT, environment


@pytest.fixture
def run(url):
    def run(*command, lines=""):
        variables = environment(SESSIONS_URL=url)
        return subprocess.check_output(command, input=lines, text=True, env=variables, cwd=ROOT)

    return run


def test_the_clients_first_example(scripted):
    assert run_example(scripted, examples("docs/client.md", "python")[0]) == "ok\nok"


@pytest.mark.slow
def test_the_shell_bot(run, scripted):
    if not (shutil.which("curl") and shutil.which("jq")):
        pytest.skip("This needs curl and jq: apt-get install curl jq")
    line = r'Say "hi" \n $HOME `id`'
    assert run("examples/bot.sh", "shell", lines=f"{line}\r\nBye") == "ok\nok\n"
    assert scripted.said("shell") == [line, "ok", "Bye", "ok"]
    with pytest.raises(subprocess.CalledProcessError):
        run("examples/bot.sh", "shell", lines="y" * 20_000)


@pytest.mark.slow
def test_the_two_personas(run, scripted):
    assert run(sys.executable, "examples/personas.py") == "Cook: ok\nCaptain: ok\n" * 2
    _, cook = scripted.get("/sessions", limit=2)["sessions"]
    assert scripted.said(cook["uuid"]) == ["What is for dinner?", "ok", "ok", "ok"]
