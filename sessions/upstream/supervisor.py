"""A program that runs a command, and ends it and its children once standard input closes.

The kernel closes that pipe however the service ends, so this holds after `kill -9` too.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

_GRACE_SECONDS = 5
_PR_SET_PDEATHSIG = 1


def _die_with_supervisor() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _supervise(command: list[str]) -> int:
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, process_group=0, preexec_fn=_die_with_supervisor
    )

    def signal_group(number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, number)

    def stop_when_input_closes() -> None:
        os.read(0, 1)
        signal_group(signal.SIGTERM)
        threading.Event().wait(_GRACE_SECONDS)
        signal_group(signal.SIGKILL)

    signal.signal(signal.SIGTERM, lambda *_: signal_group(signal.SIGTERM))
    threading.Thread(target=stop_when_input_closes, daemon=True).start()
    status = child.wait()
    signal_group(signal.SIGKILL)  # Leftover worker processes would hold on to GPU memory.
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_supervise(sys.argv[1:]))
