"""A request that matches no route: its line in the log."""

from sessions.web.http.unknown_routes import for_log


def test_a_path_is_logged_as_bounded_text_without_ids():
    assert for_log("GET", "/a b\n\x1b[0mé") == "GET /a%20b%0A%1B%5B0m%C3%A9"
    assert for_log("M" * 99, "/" + "a" * 999) == f"{'M' * 16}... /{'a' * 119}..."
    assert for_log("PUT", "/v1/conversations/ann/x") == "PUT /v1/conversations/{id}/x"
