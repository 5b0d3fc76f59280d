"""A request that matches no route: its 404, its line in the log, and its metric."""

import pytest

from sessions.web.http.unknown_routes import for_log, no_such_route
from tests.support.server import eventually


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
        ("/v1/responses/a/cancel", "Under /v1 are"),
        ("/chats", "Start with PUT /prompt"),
    ],
)
def test_the_404_says_what_is_not_offered(path, advice):
    assert advice in str(no_such_route(path))


def test_a_path_is_logged_as_bounded_text_without_ids():
    assert for_log("GET", "/a b\n\x1b[0mé") == "GET /a%20b%0A%1B%5B0m%C3%A9"
    assert for_log("M" * 99, "/" + "a" * 999) == f"{'M' * 16}... /{'a' * 119}..."
    assert for_log("PUT", "/v1/conversations/ann/x") == "PUT /v1/conversations/{id}/x"


def test_the_log_has_the_path_and_the_metrics_do_not(scripted):
    error = scripted.http.post("/v1/images/edits%0A?key=secret", json={}).json()["error"]
    assert error["code"] == "not_found" and "Images" in error["message"]
    assert "Ollama" in scripted.http.get("/api/tags").json()["message"]
    assert scripted.http.get("/v1/chat/completions").status_code == 405
    lines = ["POST /v1/images/edits%0A 404", "GET /api/tags 404", "GET /v1/chat/completions 405"]
    eventually(lambda: all(line in scripted.log for line in lines))
    metrics = scripted.http.get("/metrics").text
    assert 'method="-",route="-",status="404"' in metrics
    assert "images" not in metrics and "key=secret" not in scripted.log
