import re
import shutil
import subprocess
import sys

import pytest

from tests.support.server import ROOT, environment

PAGE = (ROOT / "docs/client.md").read_text()


@pytest.fixture
def run(url):
    def run(*command, lines=""):
        variables = environment(SESSIONS_URL=url)
        return subprocess.check_output(command, input=lines, text=True, env=variables, cwd=ROOT)

    return run


def test_the_docs_show_the_examples_as_they_are():
    files = sorted((ROOT / "examples").glob("*.*"))
    assert len(files) == 3 and [file for file in files if file.read_text() not in PAGE] == []


def test_the_five_line_bot(run):
    assert run(sys.executable, "-c", re.search(r"```python\n(.*?)```", PAGE, re.S)[1]) == "ok\nok"


def test_the_shell_bot(run, scripted):
    if not (shutil.which("curl") and shutil.which("jq")):
        pytest.skip("This needs curl and jq: apt-get install curl jq")
    line = r'Say "hi" \n $HOME `id`'
    assert run("examples/bot.sh", "shell", lines=f"{line}\r\nBye") == "ok\nok\n"
    assert scripted.said("shell") == [line, "ok", "Bye", "ok"]
    with pytest.raises(subprocess.CalledProcessError):
        run("examples/bot.sh", "shell", lines="y" * 20_000)


def test_the_bot_in_many_rooms(run, scripted):
    lines = "#deck ann Land!\n#hold bob Cook, rats!\n\n#deck cy Where?\n#deck ann Tell us, cook\n"
    said = run(sys.executable, "examples/rooms.py", lines=lines)
    assert sorted(said.splitlines()) == ["#deck Cook: ok", "#hold Cook: ok"]
    assert scripted.said("%23deck") == ["Land!", "Where?", "Tell us, cook", "ok"]


def test_the_two_personas(run, scripted):
    assert run(sys.executable, "examples/personas.py") == "Cook: ok\nCaptain: ok\n" * 2
    _, cook = scripted.get("/sessions", limit=2)["sessions"]
    assert scripted.said(cook["uuid"]) == ["What is for dinner?", "ok", "ok", "ok"]
