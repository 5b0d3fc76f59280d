"""Reading one streamed reply across retries, and cancelling it if the caller stops reading."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass

import httpx

from sessions.client._errors import Diverged, SessionsError, Unavailable, from_json
from sessions.client._records import Delta, Json, Reply
from sessions.client._transport import Backoff, Key, NextLine, Transport
from sessions.client._warnings import warn_about

_CANCEL_SECONDS = 5
_CANCEL_PAUSES = (0, 0.1, 0.3)


@dataclass
class _Progress:
    """How much of a reply's text, or of its reasoning, has arrived and has been passed on."""

    received: str = ""
    """By the current attempt."""
    delivered: str = ""
    """To the caller, over all attempts."""

    @property
    def has_caught_up(self) -> bool:
        return self.received.startswith(self.delivered)

    def take_new(self) -> str:
        new = self.received.removeprefix(self.delivered)
        self.delivered = self.received
        return new


class Turn:
    """One request that generates text.

    It is always streamed, because the server's pings tell a slow reply from a dead connection.
    """

    def __init__(
        self,
        transport: Transport,
        target: str,
        body: Json,
        cancel_target: str | None,
        key: Key = None,
    ) -> None:
        self._transport = transport
        self._cancel_target = cancel_target
        self._request = transport.endpoint.request("POST", target, body | {"stream": True}, key)
        self._backoff = Backoff(transport)
        self._response: httpx.Response | None = None
        self._next_line: NextLine | None = None
        self._text = _Progress()
        self._reasoning = _Progress()
        self._was_sent = False
        self._is_over = False
        self.reply: Reply | None = None

    async def collect(self) -> Reply:
        """Read the stream to its end, and return the reply."""
        with suppress(Diverged):  # Harmless here: the caller has seen none of the earlier text.
            while await self.next_delta(with_reasoning=False):
                pass
        assert self.reply
        return self.reply

    async def next_delta(self, *, with_reasoning: bool) -> Delta | None:
        """The next delta, or None at the end. A retry never repeats what was delivered."""
        try:
            while not self._is_over:
                try:
                    if delta := await self._handle_next_event(with_reasoning):
                        return delta
                except (httpx.RequestError, Unavailable) as error:
                    response = await self._disconnect()
                    if not self._is_over:
                        await self._backoff.wait(error, response)
        except SessionsError:
            self._is_over = True
            await self._disconnect()
            raise
        except BaseException:
            await self.abandon()
            raise
        return None

    async def abandon(self) -> None:
        """Disconnect, and cancel the turn on the server if it may still be running."""
        may_run = self._was_sent and not self._is_over
        self._is_over = True
        try:
            if may_run:
                await self._transport.run_shielded(self._cancel)
        finally:
            await self._disconnect()

    async def _handle_next_event(self, with_reasoning: bool) -> Delta | None:
        """Read one event, and return the part of it that has not been delivered yet."""
        event = await self._next_event()
        if "error" in event:
            raise from_json(event)
        if event.get("done"):
            await self._finish(event)
            return None
        if event.get("index"):  # With `n` above 1, only the first completion is streamed.
            return None
        self._text.received += str(event.get("delta") or "")
        self._reasoning.received += str(event.get("reasoning") or "")
        if not self._has_caught_up():
            return None  # A retry is still behind, or has diverged.
        # Reasoning that the caller never sees may differ between attempts.
        reasoning = self._reasoning.take_new() if with_reasoning else ""
        text = self._text.take_new()
        if not (reasoning or text):
            return None
        self._backoff = Backoff(self._transport)  # After progress, `retry_for` starts afresh.
        return Delta(reasoning=reasoning, text=text)

    def _has_caught_up(self) -> bool:
        return self._text.has_caught_up and self._reasoning.has_caught_up

    async def _next_event(self) -> Json:
        next_line = self._next_line or await self._connect()
        while (line := await next_line()) is not None:
            if line.startswith("data:"):
                with suppress(ValueError):  # A proxy may end a stream in the middle of a line.
                    return dict(json.loads(line.removeprefix("data:")))
                break
        raise httpx.ReadError("the stream broke off")

    async def _connect(self) -> NextLine:
        self._was_sent = True
        self._text.received = self._reasoning.received = ""
        self._response = response = await self._transport.send(self._request)
        if not response.headers.get("Content-Type", "").startswith("text/event-stream"):
            await self._transport.read_json(response)  # Raises the server's own error.
            raise self._transport.unexpected_reply(response)
        self._next_line = self._transport.lines(response)
        return self._next_line

    async def _finish(self, event: Json) -> None:
        self._is_over = True
        self.reply = Reply._from_json(
            {name: value for name, value in event.items() if name != "done"}
        )
        with suppress(httpx.RequestError):  # Drain the response, so that its connection is reused.
            while self._next_line and await self._next_line() is not None:
                pass
        await self._disconnect()
        warn_about(event)
        if not self._has_caught_up():
            error = Diverged("The retried reply does not continue the text already received.")
            error.reply = self.reply
            raise error

    async def _disconnect(self) -> httpx.Response | None:
        response = self._response
        self._response = None
        self._next_line = None
        if response:
            await self._transport.release(response)
        return response

    def _cancel(self) -> None:
        """Try to cancel the turn. Uses a new connection, as the client may be closed by now."""
        if self._cancel_target is None:  # A stateless completion stops when it is disconnected.
            return
        endpoint = self._transport.endpoint
        has_arrived = self._next_line is not None
        body = {"turn": self._request.headers["Idempotency-Key"]}
        with httpx.Client(**endpoint.http_options) as http:
            for pause in _CANCEL_PAUSES:  # The cancel can overtake a turn that was just sent.
                time.sleep(pause)
                try:
                    request = endpoint.request(
                        "POST", self._cancel_target, body, timeout=_CANCEL_SECONDS
                    )
                    response = http.send(request)
                    if response.is_success and (has_arrived or response.json().get("cancelled")):
                        return
                except httpx.TimeoutException:
                    return
                except (httpx.RequestError, ValueError):
                    continue
