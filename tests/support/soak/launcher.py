"""A program that imports the service once, and forks a server for each line of standard input.

Importing takes most of a start. All else is done anew by each server: gunicorn, the database, the
engine and the KV cache. The program prints each server's pid, and later its exit status.
A model named scripted.gguf writes random words (see words.py).
"""

import gc
import os
import sys
from string import ascii_lowercase

from sessions.backends.loader import load_backend
from sessions.cli.options import settings_loader, with_settings
from sessions.service import build_service
from sessions.web.server.gunicorn import run
from tests.support.scripted import EOS, ScriptedBackend
from tests.support.soak import words

_ANY_LETTER = dict.fromkeys(ascii_lowercase.encode(), 0.0)


def write_words(tokens, adapter):
    if tokens[-1] == ord(words.END):
        return {ord(" "): 0.0, EOS: 0.0}
    if all(token in _ANY_LETTER for token in tokens[-words.LETTERS :]):
        return ord(words.END)
    return _ANY_LETTER


def load(settings):
    if settings.model.endswith("scripted.gguf"):
        return ScriptedBackend(write_words, slots=settings.slots, context=settings.length)
    return load_backend(settings)


@with_settings
def launch(settings):
    reread = settings_loader()
    gc.freeze()
    for _ in sys.stdin:
        if not (pid := os.fork()):
            os.setpgid(0, 0)
            print(os.getpid(), flush=True)
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
            run(reread(), lambda settings: build_service(settings, load), reread)
            return
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    launch()
