"""Putting values into a request's path and query string, and reading a listing's pages."""

from urllib.parse import quote, urlencode

from sessions.client._errors import InvalidRequest
from sessions.client._records import Json
from sessions.client._transport import Transport

_MAX_PAGE_SIZE = 1000


async def fetch_pages(
    transport: Transport, path: str, name: str, limit: int | None, **query: str
) -> list[Json]:
    """Follow a listing's cursor, and collect up to `limit` items of its field `name`."""
    found: list[Json] = []
    while limit is None or len(found) < limit:
        size = _MAX_PAGE_SIZE if limit is None else limit - len(found)
        page = await transport.call("GET", f"{path}?{urlencode({**query, 'limit': size})}")
        found += page[name]
        if page["next"] is None:
            break
        query["cursor"] = page["next"]
    return found


def segment(text: str) -> str:
    """Dots are escaped too, as . or .. would be resolved as a relative path."""
    if not text:
        raise InvalidRequest("A name or a title should not be empty.")
    return quote(replace_surrogates(str(text)), safe="").replace(".", "%2E")


def message_path(message_id: int) -> str:
    # Anything else, such as "..", could address the conversation itself.
    if not str(message_id).isdecimal():
        raise InvalidRequest(f"message_id should be a message's id, not {message_id!r}.")
    return f"/messages/{int(message_id)}"


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates with U+FFFD, as the server does in a request body."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
