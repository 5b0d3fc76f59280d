"""The server that `--upstream-command` starts."""

import os
import shlex
import shutil
import subprocess
import sys

from sessions.config.settings import UpstreamSettings
from sessions.errors import StartError
from sessions.upstream import supervisor

_OURS = ("SESSIONS_", "NOTIFY_SOCKET", "WATCHDOG_", "CREDENTIALS_DIRECTORY")


class UpstreamProcess:
    def __init__(self, settings: UpstreamSettings) -> None:
        command = list(map(os.path.expanduser, shlex.split(settings.upstream_command)))
        if not shutil.which(command[0]):
            raise StartError("The first word of --upstream-command is no program. Give its path.")
        variables = {name: text for name, text in os.environ.items() if not name.startswith(_OURS)}
        if settings.upstream_key:  # Anyone can read a command line.
            variables |= dict.fromkeys(("LLAMA_API_KEY", "VLLM_API_KEY"), settings.upstream_key)
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", supervisor.__file__, *command],
            stdin=subprocess.PIPE,
            env=variables,
            start_new_session=True,  # Ctrl-C is for the service, which ends the child in its turn.
        )

    def end_message(self) -> str | None:
        status = self._keeper.poll()
        return None if status is None else f"--upstream-command has ended with status {status}."

    def close(self) -> None:
        self._keeper.communicate()
