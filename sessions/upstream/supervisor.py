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


def _die_with_keeper() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _keep(command: list[str]) -> int:
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, process_group=0, preexec_fn=_die_with_keeper
    )

    def tell(number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, number)

    def end_with_input() -> None:
        os.read(0, 1)
        tell(signal.SIGTERM)
        threading.Event().wait(_GRACE_SECONDS)
        tell(signal.SIGKILL)

    signal.signal(signal.SIGTERM, lambda *_: tell(signal.SIGTERM))
    threading.Thread(target=end_with_input, daemon=True).start()
    status = child.wait()
    tell(signal.SIGKILL)  # Its workers would keep the GPU's memory.
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_keep(sys.argv[1:]))
