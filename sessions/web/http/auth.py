"""Who may call: the holders of keys, and no web page from elsewhere."""

import ipaddress
import socket
from urllib.parse import urlsplit

from sessions.config.api_keys import DEFAULT_OWNER, ApiKeys
from sessions.config.settings import Settings
from sessions.errors import Forbidden, Unauthorized

_LOCAL_SUFFIXES = (".localhost", ".local", ".internal")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class Guards:
    def __init__(self, settings: Settings) -> None:
        self._origins = {_normal_origin(origin) for origin in settings.allow_origin}
        self._keys = ApiKeys(settings.api_key)
        machine = socket.gethostname().lower()
        self._hosts = {"localhost", machine, machine.split(".")[0]}
        self._hosts |= {_host_name(host) for host in settings.allow_host} - {""}

    def check(self, host: str | None, origin: str | None, *, on_loopback: bool) -> None:
        # Under DNS rebinding a foreign page is its own origin, and only Host gives it away.
        is_exposed = on_loopback and not self._keys
        if is_exposed and host is not None and not self._is_local(_host_name(host)):
            raise Forbidden("This service does not answer to that Host. Add it with --allow-host.")
        if origin is None or self.shares_with(origin):
            return
        own = {_normal_origin(f"{scheme}://{host}") for scheme in _DEFAULT_PORTS}
        if _normal_origin(origin) not in own:
            raise Forbidden("Pages from that Origin may not call. Add it with --allow-origin.")

    def owner(self, authorization: str) -> str:
        if not self._keys:
            return DEFAULT_OWNER
        scheme, _, key = authorization.strip().partition(" ")
        if scheme.lower() == "bearer" and (owner := self._keys.owner_of(key.strip())):
            return owner
        problem = "is not a valid API key" if authorization else "is missing"
        raise Unauthorized(f"The Authorization header {problem}. Send `Bearer KEY` in it.")

    def shares_with(self, origin: str) -> bool:
        return "*" in self._origins or _normal_origin(origin) in self._origins

    def _is_local(self, name: str) -> bool:
        return name in self._hosts or name.endswith(_LOCAL_SUFFIXES) or bool(_address(name))


def is_loopback(ip: str) -> bool:
    address = _address(ip)
    return address is not None and (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _host_name(host: str) -> str:
    try:
        return (urlsplit(host if "://" in host else f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _normal_origin(origin: str) -> str:
    origin = origin.strip().lower().rstrip("/")
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))
