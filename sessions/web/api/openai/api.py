"""OpenAI's API: its routes, and the shape of its errors."""

from sessions.errors import ContextExceeded, SessionsError, UnknownConversation
from sessions.web.api.openai.conversations import ConversationRoutes
from sessions.web.api.openai.embeddings import EmbeddingRoutes
from sessions.web.api.openai.models import ModelRoutes
from sessions.web.api.openai.responses import ResponseRoutes
from sessions.web.api.openai.routes import CompletionRoutes
from sessions.web.http.api import Api
from sessions.web.http.errors import typed_error


def _error(error: SessionsError) -> dict[str, object]:
    nested = typed_error(error) | {"code": error.code, "param": error.field}
    if isinstance(error, ContextExceeded):
        # OpenAI's wording, which LiteLLM and others look for in place of the code.
        length = error.details["context_length"]
        opening = f"This model's maximum context length is {length} tokens."
        nested |= {"code": "context_length_exceeded", "message": f"{opening} {error}"}
    elif isinstance(error, UnknownConversation):
        nested["message"] = "There is no conversation with that id."
    return nested


OPENAI = Api(
    route_groups=(
        CompletionRoutes,
        ResponseRoutes,
        ConversationRoutes,
        EmbeddingRoutes,
        ModelRoutes,
    ),
    paths=("/v1/",),
    nested_error=_error,
)
