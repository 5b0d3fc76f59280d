"""The manual's examples, read from the pages so that the tests run the very code shown there."""

import json
import re
import subprocess
import sys

from tests.support.server import ROOT, environment

_INTERPRETERS = {"python": [sys.executable, "-c"], "sh": ["sh", "-ec"]}


def section(page, heading=None):
    """The text under a second-level heading, or of the whole page."""
    text = (ROOT / page).read_text()
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else text


def examples(page, language, heading=None):
    found = re.findall(rf"^```{language}\n(.*?)^```", section(page, heading), re.M | re.S)
    assert found, f"{page} has no example in {language}"
    return found


def run_example(server, code, language="python", **options):
    """Run `code` against `server` in place of the default address, and return its output."""
    address = f"127.0.0.1:{server.port}"
    command = [*_INTERPRETERS[language], code.replace("localhost:8013", address)]
    variables = environment(SESSIONS_URL=f"http://{address}", no_proxy="*")
    return subprocess.check_output(command, text=True, env=variables, **options)


def run_readme_requests(server):
    [requests] = [code for code in examples("README.md", "sh") if code.startswith("curl")]
    return [json.loads(run_example(server, line, "sh")) for line in requests.splitlines()]
