"""What the client and the log are told about a request that matches no route."""

import re
from urllib.parse import quote

from sessions.errors import MethodNotAllowed, NotFound, SessionsError

_LONGEST_METHOD = 16
_LONGEST_PATH = 120
_ID_SEGMENT = re.compile(r"(/(?:sessions|conversations|responses)/+)[^/]+", re.IGNORECASE)

_USE_OPENAI = "Use an OpenAI client, with a base URL that ends in /v1."
_TEXT_ONLY = "This service takes and generates text only."
_RESPONSE_ACTION = r"/v1/responses/(input_tokens|compact)$"
_ADVICE = {
    _RESPONSE_ACTION: (
        "Counting a response's input tokens and compacting its history are not offered. "
        'A response has its `usage`, and "truncation": "auto" fits a long history.'
    ),
    r"/v1/responses/[^/]+/(input_items|cancel)$": (
        "Listing a response's input and cancelling a response are not offered."
    ),
    r"/infill\b": "llama-server's /infill is not offered. Send the whole prompt to /completion.",
    r"/slots\b": "llama-server's /slots is not offered. GET /metrics shows the load.",
    r"/apply-template\b": (
        "llama-server's /apply-template is not offered. "
        "POST /sessions/UUID/prompt shows a conversation's prompt."
    ),
    r"/embedding\b": "llama-server's /embedding is not offered. Use /v1/embeddings.",
    r"/lora-adapters\b": (
        "llama-server's /lora-adapters is not offered. GET /v1/models lists the adapters."
    ),
    r"(/v1)?/(images|videos)\b": f"Images and video are not offered. {_TEXT_ONLY}",
    r"(/v1)?/(audio|realtime)\b": f"Audio and the Realtime API are not offered. {_TEXT_ONLY}",
    r"(/anthropic)?(/v1)+/(messages|complete)\b": f"Anthropic's API is not offered. {_USE_OPENAI}",
    r"(/v1)?/api/(chat|generate|embed|embeddings|tags|show|ps|pull|push|create|copy|delete"
    r"|blobs|version)\b": f"Ollama's API is not offered. {_USE_OPENAI}",
    r"/v1(alpha|beta)/": f"Gemini's API is not offered. {_USE_OPENAI}",
    r"(/v1)?/(assistants|threads)\b": "The Assistants API is not offered. Use /v1/conversations.",
    r"(/v1)?/(files|uploads|vector_stores|batches|fine_tuning|evals|containers)\b": (
        "Files, vector stores, batches, fine-tuning and evals are not offered."
    ),
    r"(/v1)?/(moderations|rerank|reranking)\b": "Moderation and reranking are not offered.",
    r"(/v1/v1)?/(chat/completions|completions|responses|conversations|embeddings|models)\b": (
        "An OpenAI client's base URL should end in /v1, once."
    ),
    r"/v1\b": (
        "Under /v1 are models, completions, chat/completions, responses, conversations and "
        "embeddings. Images, audio, Anthropic's API and Ollama's API are not offered."
    ),
}
"""By a pattern for the start of the path. The first match wins."""


def no_such_route(path: str) -> NotFound:
    matches = (advice for pattern, advice in _ADVICE.items() if re.match(pattern, path))
    advice = next(matches, "Start with PUT /prompt or POST /chat.")
    return NotFound(f"There is no such route. {advice} GET /openapi.json lists the routes.")


def no_such_method(path: str, allowed: str) -> SessionsError:
    if re.match(_RESPONSE_ACTION, path):  # The router has taken the action for a response's id.
        return no_such_route(path)
    return MethodNotAllowed(f"This route takes {allowed} only.")


def for_log(method: str, path: str) -> str:
    """The method and the path, escaped and bounded, and without a conversation's uuid."""
    masked = _ID_SEGMENT.sub(r"\1{id}", path)
    return f"{_printable(method, _LONGEST_METHOD)} {_printable(masked, _LONGEST_PATH)}"


def _printable(text: str, limit: int) -> str:
    escaped = quote(text[: limit + 1], safe="/%{}:", errors="replace")
    return escaped if len(escaped) <= limit else f"{escaped[:limit]}..."
