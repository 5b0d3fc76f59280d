"""Requests and their retries, over the few steps in which blocking and asyncio differ."""

import asyncio
import ipaddress
import json
import os
import random
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from uuid import uuid4

import httpx

from sessions.client._errors import InvalidRequest, SessionsError, Unavailable, from_json
from sessions.client._records import Json

DEFAULT_URL = "http://127.0.0.1:8013"
_CONNECT_SECONDS = 5
_FIRST_PAUSE, _MAX_PAUSE = 0.05, 2.0
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=20)  # The server queues.

NextLine = Callable[[], Awaitable[str | None]]


class Endpoint:
    """Where the service is, and how long to wait for it."""

    def __init__(self, url: str | None, key: str | None, retry_for: float, timeout: float) -> None:
        self.url = _parse_url((url or os.environ.get("SESSIONS_URL") or DEFAULT_URL).strip())
        self.name = str(self.url.copy_with(userinfo=b"")).rstrip("/")
        self.retry_for, self._timeout = retry_for, timeout
        key = (os.environ.get("SESSIONS_KEY", "") if key is None else key).strip("\ufeff \t\r\n")
        if not (key.isascii() and key.isprintable()):
            raise InvalidRequest("The API key should be one line of ASCII characters.")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    @cached_property
    def http_options(self) -> Json:
        # Loading the root certificates takes longer than most calls do.
        is_tls = self.url.scheme == "https"
        return {
            "verify": httpx.create_ssl_context()
            if is_tls
            else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            "trust_env": not _is_loopback(self.url.host),
            "limits": _LIMITS,
        }

    def request(
        self, method: str, target: str, body: Json | None = None, timeout: float | None = None
    ) -> httpx.Request:
        """It can be sent again and again, and a change keeps its one idempotency key."""
        headers = self._headers | ({} if method == "GET" else {"Idempotency-Key": uuid4().hex})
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
            raise InvalidRequest("The uuid or the search is too long.") from None


@dataclass
class Backoff:
    """The retries of one call. Its time runs from the first failure."""

    transport: "Transport"
    _deadline: float | None = None
    _pause: float = _FIRST_PAUSE

    async def wait(self, error: Exception, response: httpx.Response | None) -> None:
        """Return when it is time for the next try, or raise `Unavailable`."""
        server = self.transport.endpoint
        if self._deadline is None:
            self._deadline = time.monotonic() + server.retry_for
        if (left := self._deadline - time.monotonic()) <= 0:
            if isinstance(error, Unavailable):
                raise error
            cause = str(error).rstrip(".") or type(error).__name__
            problem = f"No answer from {server.name} ({cause}). Check that the service runs there."
            raise Unavailable(problem) from error
        asked = response.headers.get("Retry-After", "") if response else ""
        pause = max(self._pause, float(asked) if asked.isdecimal() else 0)
        self._pause = min(2 * self._pause, _MAX_PAUSE)
        await self.transport.sleep(min(left, pause * random.uniform(1, 1.25)))


class Transport(ABC):
    def __init__(self, server: Endpoint) -> None:
        self.endpoint = server

    async def call(self, method: str, target: str, body: Json | None = None) -> Json:
        request, backoff = self.endpoint.request(method, target, body), Backoff(self)
        while True:
            response = None
            try:
                response = await self.send(request)
                return await self.read_json(response)
            except (httpx.RequestError, Unavailable) as error:
                await backoff.wait(error, response)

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
        """For an answer from something else, such as a proxy while the service restarts."""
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
        """Do blocking work to its end, even if the caller is being cancelled."""

    @abstractmethod
    async def close(self) -> None: ...


class BlockingTransport(Transport):
    def __init__(self, server: Endpoint) -> None:
        super().__init__(server)
        self._http = httpx.Client(**server.http_options)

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
    def __init__(self, server: Endpoint) -> None:
        super().__init__(server)
        self._http = httpx.AsyncClient(**server.http_options)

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
    """A proxy would reach its own loopback, and see the key and the messages on the way."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host.removesuffix('.')}".endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified
