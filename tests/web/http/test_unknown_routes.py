"""A request that matches no route: its 404, and its line in the log."""

import pytest

from sessions.web.http.unknown_routes import for_log, no_such_route


@pytest.mark.parametrize(
    "path, advice",
    [
        ("/v1/images/generations", "Images and video are not offered"),
        ("/v1/audio/speech", "Audio and the Realtime API are not offered"),
        ("/v1/messages/count_tokens", "Anthropic's API is not offered"),
        ("/v1/v1/messages", "Anthropic's API is not offered"),
        ("/api/tags", "Ollama's API is not offered"),
        ("/v1beta/models/a:generateContent", "Gemini's API is not offered"),
        ("/v1/threads", "Use /v1/conversations"),
        ("/v1/vector_stores", "vector stores"),
        ("/chat/completions", "should end in /v1"),
        ("/v1/v1/responses", "should end in /v1"),
        ("/v1/responses/a/cancel", "cancelling a response are not offered"),
        ("/v1/responses/compact", "compacting its history are not offered"),
        ("/v1/skills", "Under /v1 are"),
        ("/infill", "/infill is not offered"),
        ("/slots/0", "/slots is not offered"),
        ("/apply-template", "/apply-template is not offered"),
        ("/embedding", "Use /v1/embeddings"),
        ("/embeddings", "should end in /v1"),
        ("/lora-adapters", "/lora-adapters is not offered"),
        ("/chats", "Start with PUT /prompt"),
    ],
)
def test_the_404_says_what_is_not_offered(path, advice):
    assert advice in str(no_such_route(path))


def test_a_path_is_logged_as_bounded_text_without_ids():
    assert for_log("GET", "/a b\n\x1b[0mé") == "GET /a%20b%0A%1B%5B0m%C3%A9"
    assert for_log("M" * 99, "/" + "a" * 999) == f"{'M' * 16}... /{'a' * 119}..."
    assert for_log("PUT", "/v1/conversations/ann/x") == "PUT /v1/conversations/{id}/x"
