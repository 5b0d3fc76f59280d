"""API keys. Conversations belong to a key's name, so rotating the key does not lose them."""

import hashlib
import hmac
import re
from collections.abc import Iterable

from sessions.errors import StartError

DEFAULT_OWNER = "default"

# NAME=KEY. It does not match a bare base64 key, which has equals signs only at its end.
_NAMED_KEY = re.compile(r"([\w.-]+)=([^=].*)")


class KeyFromFile(str):
    """Marks an entry of `Settings.api_key` that rereading the key file replaces."""


class ApiKeys:
    """The accepted API keys and their owners. It is false when no key is configured."""

    def __init__(self, entries: Iterable[str]) -> None:
        """Each entry is KEY or NAME=KEY."""
        self._owners: dict[bytes, str] = {}
        unnamed: set[str] = set()
        for entry in entries:
            if not (named := _NAMED_KEY.fullmatch(entry)):
                unnamed.add(entry)
            owner, key = named.groups() if named else (DEFAULT_OWNER, entry)
            # Also refuse `NAME=`, as left by `NAME=$UNSET`: the name would become the key.
            if not re.fullmatch(r"[!-~]{12,}", key) or re.fullmatch(r"[\w.-]{,20}=", key):
                raise StartError(
                    "An API key should be KEY or NAME=KEY, where KEY is at least 12 ASCII "
                    "characters without spaces. Make one with: openssl rand -hex 24"
                )
            if self._owners.setdefault(_digest(key), owner) != owner:
                raise StartError(
                    f"The API key of {owner} is also another name's. Give each its own."
                )
        if len(unnamed) > 1:
            raise StartError(
                f"{len(unnamed)} API keys have no name, so each could read the others' "
                "conversations. Name them apart, as in ann=KEY and bob=KEY. To share the "
                f"conversations stored so far, write {DEFAULT_OWNER}=KEY for each."
            )
        self.owners = sorted(set(self._owners.values())) or [DEFAULT_OWNER]

    def __bool__(self) -> bool:
        return bool(self._owners)

    def owner_of(self, key: str) -> str | None:
        """The owner of `key`, or None. Compares in constant time, against timing attacks."""
        given = _digest(key)
        found = [
            owner for known, owner in self._owners.items() if hmac.compare_digest(known, given)
        ]
        return found[0] if found else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
