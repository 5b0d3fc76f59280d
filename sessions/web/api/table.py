"""The APIs that the HTTP port serves."""

from sessions.web.api.anthropic.api import ANTHROPIC
from sessions.web.api.guidance import GUIDANCE
from sessions.web.api.llama_server.api import LLAMA_SERVER
from sessions.web.api.native.api import NATIVE
from sessions.web.api.ollama.api import OLLAMA
from sessions.web.api.openai.api import OPENAI
from sessions.web.http.api import Api

APIS = (NATIVE, ANTHROPIC, OPENAI, GUIDANCE, OLLAMA, LLAMA_SERVER)
"""An API whose paths lie within another's comes first."""


def api_of(path: str) -> Api:
    """Go by the path, because a guard may refuse a request before it has been routed."""
    return next((api for api in APIS if api.covers(path)), NATIVE)
