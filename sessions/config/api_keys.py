"""API keys. A key's name owns its conversations, so a key can be replaced without losing them."""

import hashlib
import hmac
import re
from collections.abc import Iterable

from sessions.errors import StartError

DEFAULT_OWNER = "default"

_NAMED = re.compile(r"([\w.-]+)=([^=].*)")  # A base64 key only ends in equals signs.


class ApiKeys:
    def __init__(self, entries: Iterable[str]) -> None:
        """Each entry is KEY or NAME=KEY."""
        self._owners: dict[bytes, str] = {}
        for entry in entries:
            named = _NAMED.fullmatch(entry)
            owner, key = named.groups() if named else (DEFAULT_OWNER, entry)
            # The length also catches `NAME=$UNSET`, which would make a key of the name.
            if not re.fullmatch(r"[!-~]{12,}", key) or re.fullmatch(r"[\w.-]{,20}=", key):
                raise StartError(
                    "An API key should be KEY or NAME=KEY, where KEY is at least 12 ASCII "
                    "characters without spaces. Make one with: openssl rand -hex 24"
                )
            if self._owners.setdefault(_digest(key), owner) != owner:
                raise StartError(
                    f"The API key of {owner} is also another name's. Give each its own."
                )
        self.owners = sorted(set(self._owners.values())) or [DEFAULT_OWNER]

    def __bool__(self) -> bool:
        return bool(self._owners)

    def owner_of(self, key: str) -> str | None:
        """Takes the same time whichever key matches, and however nearly."""
        given = _digest(key)
        found = [
            owner for known, owner in self._owners.items() if hmac.compare_digest(known, given)
        ]
        return found[0] if found else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
