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
def test_the_bot_in_many_rooms(run, scripted):
    scripted.put(uuid="#mast", messages=[{"role": "user", "name": "cy", "content": "A sail!"}])
    lines = [
        "#deck ann Land!",
        "#hold bob Cook, rats!",
        "",
        "#deck cy Where, cook?",
        "#deck ann Tell us, cook",
        "#deck cy Forget me!",
    ]
    said = run(sys.executable, "examples/rooms.py", lines="\n".join(lines))
    assert sorted(said.splitlines()) == [
        "#deck Cook: cy? Never heard of them.",
        "#deck Cook: ok",
        "#deck Cook: ok",
        "#hold Cook: ok",
    ]
    deck = scripted.get("/sessions/%23deck")
    pins = [message["content"] for message in deck["messages"] if message.get("pinned")]
    assert len(pins) == 2 and deck["memory"]["recall"]
    assert scripted.said("%23deck") == [*pins, "Land!", "Tell us, cook", "ok"]
    assert scripted.said("%23mast") == []


@pytest.mark.slow
def test_the_two_personas(run, scripted):
    assert run(sys.executable, "examples/personas.py") == "Cook: ok\nCaptain: ok\n" * 2
    _, cook = scripted.get("/sessions", limit=2)["sessions"]
    assert scripted.said(cook["uuid"]) == ["What is for dinner?", "ok", "ok", "ok"]
