"""Starting and stopping the server that `--upstream-command` names."""

import os
import shlex
import shutil
import subprocess
import sys

from sessions.config.settings import UpstreamSettings
from sessions.errors import StartError
from sessions.upstream import supervisor

_SERVICE_VARIABLES = ("SESSIONS_", "NOTIFY_SOCKET", "WATCHDOG_", "CREDENTIALS_DIRECTORY")


class UpstreamProcess:
    """The upstream as a child process, which `supervisor.py` ends with the service."""

    def __init__(self, settings: UpstreamSettings) -> None:
        command = list(map(os.path.expanduser, shlex.split(settings.upstream_command)))
        if not shutil.which(command[0]):
            raise StartError("The first word of --upstream-command is no program. Give its path.")
        variables = {
            name: text
            for name, text in os.environ.items()
            if not name.startswith(_SERVICE_VARIABLES)
        }
        if settings.upstream_key:  # Not as an argument, which other users could read.
            variables |= dict.fromkeys(("LLAMA_API_KEY", "VLLM_API_KEY"), settings.upstream_key)
        self._supervisor = subprocess.Popen(
            [sys.executable, "-I", "-S", supervisor.__file__, *command],
            stdin=subprocess.PIPE,
            env=variables,
            start_new_session=True,  # Ctrl-C must reach only the service, which stops the child.
        )

    def end_message(self) -> str | None:
        """An error message if the process has exited, or None while it runs."""
        status = self._supervisor.poll()
        return None if status is None else f"--upstream-command has ended with status {status}."

    def close(self) -> None:
        """Close the supervisor's standard input, which stops the server, and wait."""
        self._supervisor.communicate()
