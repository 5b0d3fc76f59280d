"""The scripted server, with a model that says what was last put in «guillemets».

After a tool's result it repeats that, and to DICE it says any of four letters without end. The
adapter `loud` speaks in capitals. Anything else is obeyed as by the scripted server, and FOREVER
also goes on after a recital.
"""

import os
import re
from dataclasses import replace

from sessions.cli.options import settings_loader, with_settings
from sessions.service import build_service
from sessions.web.server.gunicorn import run
from tests.support import scripted_server
from tests.support.scripted import EOS

DICE = {ord(letter): 3.0 - n for n, letter in enumerate("abcd")}
_SCRIPT = re.compile("«(.*?)»|<tool_response>\n(.*?)\n</".encode(), re.S)


def recite(tokens, adapter):
    turn = bytes(token for token in tokens[-600:] if token < 256).rpartition(b"USER: ")[2]
    if b"DICE" in turn or (len(turn) == 600 and set(turn[-500:]) <= DICE.keys()):
        return DICE
    if not (found := _SCRIPT.search(turn)):
        return scripted_server.obey(tokens, adapter)
    script, said = found[1] or found[2] or b"", turn[found.end() :].rpartition(b"ASSISTANT:")[2]
    if len(said) >= len(script) and b"FOREVER" in turn:
        return scripted_server.obey(list(b"FOREVER"), adapter)
    return [*(_loud(script) if adapter else script)[len(said) :], EOS][0]


def _loud(script):
    loud = script.upper()
    return loud if "CAPITAL_TAGS" in os.environ else loud.replace(b"THINK>", b"think>")


def load(settings):
    backend = scripted_server.load(settings, recite)
    backend.adapters = frozenset({"loud"})
    return backend


@with_settings
def serve(settings):
    settings = replace(settings, prefill_chunk=64, model_name="scripted")
    run(settings, lambda settings: build_service(settings, load), settings_loader())


if __name__ == "__main__":
    serve()
