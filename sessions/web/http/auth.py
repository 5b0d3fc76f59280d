"""Access control: API keys, and the Origin and Host checks that keep other websites out."""

import ipaddress
import socket
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from sessions.config.api_keys import DEFAULT_OWNER, ApiKeys
from sessions.config.settings import Settings
from sessions.errors import Forbidden, Unauthorized

_LOCAL_SUFFIXES = (".localhost", ".local", ".internal")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class AccessControl:
    """Checks a request's Host, Origin and Authorization headers against the settings."""

    def __init__(self, settings: Settings) -> None:
        self._origins = {_normalize_origin(origin) for origin in settings.allow_origin}
        self.keys = ApiKeys(settings.api_key)
        """Replaced when the key file is reread."""
        machine = socket.gethostname().lower()
        self._hosts = {"localhost", machine, machine.split(".")[0]}
        self._hosts |= {_host_name(host) for host in settings.allow_host} - {""}

    def check(self, host: str | None, origin: str | None, *, on_loopback: bool) -> None:
        """Raise Forbidden if the request comes from a web page that is not allowed to call."""
        # With DNS rebinding, another site's request looks same-origin. Only its Host reveals it.
        must_check_host = on_loopback and not self.keys
        if must_check_host and host is not None and not self._is_local(_host_name(host)):
            raise Forbidden("This service does not answer to that Host. Add it with --allow-host.")
        if origin is None or self.allows_origin(origin):
            return
        same_origins = {_normalize_origin(f"{scheme}://{host}") for scheme in _DEFAULT_PORTS}
        if _normalize_origin(origin) not in same_origins:
            raise Forbidden("Pages from that Origin may not call. Add it with --allow-origin.")

    def owner(self, authorization: str) -> str:
        """The name of the API key in an Authorization header. Raises Unauthorized."""
        if not self.keys:
            return DEFAULT_OWNER
        scheme, _, key = authorization.strip().partition(" ")
        if scheme.lower() == "bearer" and (owner := self.keys.owner_of(key.strip())):
            return owner
        problem = "is not a valid API key" if authorization else "is missing"
        raise Unauthorized(f"The Authorization header {problem}. Send `Bearer KEY` in it.")

    def allows_origin(self, origin: str) -> bool:
        """Whether --allow-origin permits cross-origin requests from `origin`."""
        return "*" in self._origins or _normalize_origin(origin) in self._origins

    def _is_local(self, name: str) -> bool:
        return name in self._hosts or name.endswith(_LOCAL_SUFFIXES) or bool(_parse_ip(name))


def is_loopback(ip: str) -> bool:
    address = _parse_ip(ip)
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    return address is not None and address.is_loopback


def _parse_ip(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _host_name(host: str) -> str:
    """The lower-case name in a Host header or URL, without its port. Empty if it is malformed."""
    url = host if "://" in host else f"//{host}"
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _normalize_origin(origin: str) -> str:
    """The origin in lower case, without a trailing slash or its scheme's default port."""
    origin = origin.strip().lower().rstrip("/")
    scheme = origin.partition(":")[0]
    return origin.removesuffix(_DEFAULT_PORTS.get(scheme, ""))


def authorization(environ: Mapping[str, Any]) -> str:
    """Anthropic's clients send the key in `x-api-key`, also to list the models."""
    if "HTTP_AUTHORIZATION" not in environ and (key := environ.get("HTTP_X_API_KEY")):
        return f"Bearer {key}"
    return str(environ.get("HTTP_AUTHORIZATION", ""))
