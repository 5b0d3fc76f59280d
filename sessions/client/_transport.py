"""Sending HTTP requests with retries, in a blocking and an asyncio variant."""

import asyncio
import ipaddress
import json
import os
import random
import ssl
import string
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import quote
from uuid import uuid4

import httpx

from sessions.client._errors import InvalidRequest, SessionsError, Unavailable, from_json
from sessions.client._records import Json
from sessions.client._warnings import warn_about

DEFAULT_URL = "http://127.0.0.1:8013"
_CONNECT_SECONDS = 5
_FIRST_PAUSE = 0.05
_MAX_PAUSE = 2.0
# No limit on connections, because the server queues requests itself.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=20)

NextLine = Callable[[], Awaitable[str | None]]
Key = str | int | None
"""The caller's idempotency key. None stands for a random one."""

_UNESCAPED_IN_KEY = string.punctuation.replace("%", "")


class Endpoint:
    """A server's URL and API key, with the time limits for calling it."""

    def __init__(self, url: str | None, key: str | None, retry_for: float, timeout: float) -> None:
        self.url = _parse_url((url or os.environ.get("SESSIONS_URL") or DEFAULT_URL).strip())
        self.name = str(self.url.copy_with(userinfo=b"")).rstrip("/")
        self.retry_for = retry_for
        self._timeout = timeout
        key = (os.environ.get("SESSIONS_KEY", "") if key is None else key).strip("\ufeff \t\r\n")
        if not (key.isascii() and key.isprintable()):
            raise InvalidRequest("The API key should be one line of ASCII characters.")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    @cached_property
    def http_options(self) -> Json:
        if self.url.scheme == "https":
            tls = httpx.create_ssl_context()
        else:  # Skip loading the root certificates, which takes longer than most calls.
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # A proxy would reach its own loopback, and would see the key and the messages.
        use_proxy = not _is_loopback(self.url.host)
        return {"verify": tls, "trust_env": use_proxy, "limits": _LIMITS}

    def request(
        self,
        method: str,
        target: str,
        body: Json | None = None,
        key: Key = None,
        *,
        timeout: float | None = None,
    ) -> httpx.Request:
        """Build a request that is safe to resend: all attempts share one idempotency key."""
        headers = dict(self._headers)
        if method != "GET":
            text = uuid4().hex if key is None else str(key)  # A header holds only ASCII.
            headers["Idempotency-Key"] = quote(text, _UNESCAPED_IN_KEY, errors="surrogatepass")
        content = None
        if body is not None:
            headers["Content-Type"] = "application/json"
            content = json.dumps({name: value for name, value in body.items() if value is not None})
        timeout = timeout or self._timeout
        timeouts = httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)).as_dict()
        url = str(self.url).rstrip("/") + target
        try:
            return httpx.Request(
                method, url, headers=headers, content=content, extensions={"timeout": timeouts}
            )
        except httpx.InvalidURL:
            raise InvalidRequest("The uuid, the name or the search is too long.") from None


@dataclass
class Backoff:
    """Exponential back-off for one call, for `retry_for` seconds from its first failure."""

    transport: "Transport"
    _deadline: float | None = None
    _pause: float = _FIRST_PAUSE

    async def wait(self, error: Exception, response: httpx.Response | None) -> None:
        """Sleep until the next attempt, or raise `Unavailable` if the time is up."""
        endpoint = self.transport.endpoint
        if self._deadline is None:
            self._deadline = time.monotonic() + endpoint.retry_for
        if (left := self._deadline - time.monotonic()) <= 0:
            if isinstance(error, Unavailable):
                raise error
            cause = str(error).rstrip(".") or type(error).__name__
            problem = (
                f"No answer from {endpoint.name} ({cause}). Check that the service runs there."
            )
            raise Unavailable(problem) from error
        retry_after = response.headers.get("Retry-After", "") if response else ""
        pause = max(self._pause, float(retry_after) if retry_after.isdecimal() else 0)
        self._pause = min(2 * self._pause, _MAX_PAUSE)
        await self.transport.sleep(min(left, pause * random.uniform(1, 1.25)))


class Transport(ABC):
    """Makes JSON calls with retries. Subclasses supply the blocking or asyncio I/O."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    async def call(
        self, method: str, target: str, body: Json | None = None, key: Key = None
    ) -> Json:
        request = self.endpoint.request(method, target, body, key)
        backoff = Backoff(self)
        while True:
            response = None
            try:
                response = await self.send(request)
                answer = await self.read_json(response)
            except (httpx.RequestError, Unavailable) as error:
                await backoff.wait(error, response)
            else:
                warn_about(answer)
                return answer

    async def read_json(self, response: httpx.Response) -> Json:
        try:
            answer = json.loads(await self.read(response))
        except ValueError:
            answer = None
        finally:
            await self.release(response)
        if isinstance(answer, dict) and "error" in answer:  # Under --legacy, also with status 200.
            error = from_json(answer)
            is_busy = response.status_code in (429, 503)
            raise Unavailable(str(error), answer) if is_busy else error
        if isinstance(answer, dict) and response.is_success:
            return answer
        raise self.unexpected_reply(response)

    def unexpected_reply(self, response: httpx.Response) -> SessionsError:
        """The error for a reply that is not the service's, such as a proxy's during a restart."""
        kind = Unavailable if response.status_code in (429, 502, 503, 504) else SessionsError
        return kind(
            f"{self.endpoint.name} answered with status {response.status_code}, "
            "and not as this service does. Check the URL."
        )

    @abstractmethod
    async def send(self, request: httpx.Request) -> httpx.Response: ...
    @abstractmethod
    async def read(self, response: httpx.Response) -> bytes: ...
    @abstractmethod
    def lines(self, response: httpx.Response) -> NextLine: ...
    @abstractmethod
    async def release(self, response: httpx.Response) -> None: ...
    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...
    @abstractmethod
    async def run_shielded(self, work: Callable[[], None]) -> None:
        """Run blocking `work` to completion, even if the caller is being cancelled."""

    @abstractmethod
    async def close(self) -> None: ...


class BlockingTransport(Transport):
    """Blocking I/O, in coroutines that never suspend."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._http = httpx.Client(**endpoint.http_options)

    async def send(self, request: httpx.Request) -> httpx.Response:
        return self._http.send(request, stream=True)

    async def read(self, response: httpx.Response) -> bytes:
        return response.read()

    def lines(self, response: httpx.Response) -> NextLine:
        lines = response.iter_lines()

        async def next_line() -> str | None:
            return next(lines, None)

        return next_line

    async def release(self, response: httpx.Response) -> None:
        response.close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def run_shielded(self, work: Callable[[], None]) -> None:
        work()

    async def close(self) -> None:
        self._http.close()


class AsyncioTransport(Transport):
    """I/O on the running asyncio event loop."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._http = httpx.AsyncClient(**endpoint.http_options)

    async def send(self, request: httpx.Request) -> httpx.Response:
        return await self._http.send(request, stream=True)

    async def read(self, response: httpx.Response) -> bytes:
        return await response.aread()

    def lines(self, response: httpx.Response) -> NextLine:
        lines = response.aiter_lines()
        return lambda: anext(lines, None)

    async def release(self, response: httpx.Response) -> None:
        await response.aclose()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def run_shielded(self, work: Callable[[], None]) -> None:
        # asyncio.run cancels the tasks that are left at its end, but waits for these threads.
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, work))

    async def close(self) -> None:
        await self._http.aclose()


def _parse_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        has_port = url.port is None or 0 < url.port < 2**16
        if url.scheme in ("http", "https") and url.host and has_port:
            return url.copy_with(query=None, fragment=None)
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise InvalidRequest(f"The server's URL should look like {DEFAULT_URL}.")


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host.removesuffix('.')}".endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified
