"""What is known of the request at hand, for its routes and for its line in the log."""

import time
from dataclasses import dataclass, field

from bottle import request

from sessions.keys import DEFAULT_OWNER

ENVIRON_KEY = "sessions.visit"


@dataclass
class Visit:
    began: float = field(default_factory=time.perf_counter)
    owner: str = DEFAULT_OWNER
    outcome: str = ""
    """An error's code, or a reply's counts. Never a user's text."""
    counted: bool = False
    """It holds one of the threads that are not kept for /health."""


def visit() -> Visit:
    found: Visit = request.environ[ENVIRON_KEY]
    return found
