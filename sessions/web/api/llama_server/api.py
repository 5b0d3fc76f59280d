"""llama-server's API outside /v1: its routes, and the shape of its errors."""

from sessions.errors import ContextExceeded, SessionsError
from sessions.web.api.llama_server.bodies import FIELD_NAMES
from sessions.web.api.llama_server.routes import LlamaRoutes
from sessions.web.http.api import Api
from sessions.web.http.errors import typed_error


def _error(error: SessionsError) -> dict[str, object]:
    nested = typed_error(error)
    if isinstance(error, ContextExceeded):
        nested["type"] = "exceed_context_size_error"
        nested["n_prompt_tokens"] = error.details["prompt_tokens"]
        nested["n_ctx"] = error.details["context_length"]
    return nested


LLAMA_SERVER = Api(
    route_groups=(LlamaRoutes,),
    paths=("/completion", "/tokenize", "/detokenize", "/props"),
    field_names=FIELD_NAMES,
    nested_error=_error,
)
