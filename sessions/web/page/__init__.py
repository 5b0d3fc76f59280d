"""Serves the web page at `/`: static files with no build step."""

from collections.abc import Callable, Mapping
from hashlib import sha256
from importlib.resources import files
from pathlib import PurePath

from bottle import request, response

_CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' blob:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no Trusted Types policy allowed, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)


def _handler(name: str) -> Callable[[], bytes]:
    # Read at import, so that upgrading a running service cannot mix files of two versions.
    content = files(__name__).joinpath(name).read_bytes()
    etag = f'"{sha256(content).hexdigest()[:16]}"'

    def page() -> bytes:
        """A file of the web page. No API key is needed."""
        response.content_type = _CONTENT_TYPES[PurePath(name).suffix]
        response.set_header("Content-Security-Policy", "; ".join(_CONTENT_SECURITY_POLICY))
        response.set_header("X-Content-Type-Options", "nosniff")
        response.set_header("Cache-Control", "no-cache")
        response.set_header("ETag", etag)
        if etag in request.get_header("If-None-Match", ""):
            response.status = 304
            return b""
        return content

    return page


FILES: Mapping[str, Callable[[], bytes]] = {
    "/" if file.name == "index.html" else f"/page/{file.name}": _handler(file.name)
    for file in files(__name__).iterdir()
    if PurePath(file.name).suffix in _CONTENT_TYPES
}
"""A handler for each URL path."""
