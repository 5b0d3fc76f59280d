"""One generated reply, followed across retries and cancelled if its reader leaves."""

import json
import time
from contextlib import suppress

import httpx

from sessions.client._errors import Diverged, SessionsError, Unavailable, from_json
from sessions.client._records import Json, Reply
from sessions.client._wire import NextLine, Patience, Wire

_CANCEL_SECONDS = 5
_CANCEL_PAUSES = (0, 0.1, 0.3)


class Turn:
    """Always streamed: the server's pings then tell a long wait from a lost connection."""

    def __init__(self, wire: Wire, target: str, body: Json, cancel_target: str | None) -> None:
        self._wire, self._cancel_target = wire, cancel_target
        self._request = wire.server.request("POST", target, body | {"stream": True})
        self._patience = Patience(wire)
        self._response: httpx.Response | None = None
        self._next_line: NextLine | None = None
        self._given = ""  # What the reader has had.
        self._received = ""  # What this try has brought.
        self._was_sent = self._is_over = False
        self.reply: Reply | None = None

    async def whole(self) -> Reply:
        with suppress(Diverged):  # Nobody has seen the first text.
            while await self.next_text() is not None:
                pass
        assert self.reply
        return self.reply

    async def next_text(self) -> str | None:
        """Text that the reader has not had, or None at the end."""
        try:
            while not self._is_over:
                try:
                    if text := await self._advance():
                        return text
                except (httpx.RequestError, Unavailable) as error:
                    response = await self._hang_up()
                    if not self._is_over:
                        await self._patience.wait(error, response)
        except SessionsError:
            self._is_over = True
            await self._hang_up()
            raise
        except BaseException:
            await self.abandon()
            raise
        return None

    async def abandon(self) -> None:
        may_run, self._is_over = self._was_sent and not self._is_over, True
        try:
            if may_run:
                await self._wire.see_through(self._cancel)
        finally:
            await self._hang_up()

    async def _advance(self) -> str:
        event = await self._next_event()
        if "error" in event:
            raise from_json(event)
        if event.get("done"):
            await self._end(event)
        elif (delta := event.get("delta")) and not event.get("index"):  # The first completion's.
            self._received += str(delta)
            if len(self._received) > len(self._given) and self._received.startswith(self._given):
                text, self._given = self._received[len(self._given) :], self._received
                self._patience = Patience(self._wire)  # Progress: the next outage is a new one.
                return text
        return ""

    async def _next_event(self) -> Json:
        next_line = self._next_line or await self._connect()
        while (line := await next_line()) is not None:
            if line.startswith("data:"):
                with suppress(ValueError):  # A proxy may end a stream in the middle of a line.
                    return dict(json.loads(line.removeprefix("data:")))
                break
        raise httpx.ReadError("the stream broke off")

    async def _connect(self) -> NextLine:
        self._was_sent, self._received = True, ""
        self._response = response = await self._wire.send(self._request)
        if not response.headers.get("Content-Type", "").startswith("text/event-stream"):
            await self._wire.read_json(response)  # Raises the server's own error.
            raise self._wire.foreign(response)
        self._next_line = self._wire.lines(response)
        return self._next_line

    async def _end(self, event: Json) -> None:
        self._is_over = True
        self.reply = Reply._read({name: value for name, value in event.items() if name != "done"})
        with suppress(httpx.RequestError):  # Read to its end, the connection can be used again.
            while self._next_line and await self._next_line() is not None:
                pass
        await self._hang_up()
        if not self._received.startswith(self._given):
            error = Diverged("The retried reply does not go on from the text already given.")
            error.reply = self.reply
            raise error

    async def _hang_up(self) -> httpx.Response | None:
        response, self._response, self._next_line = self._response, None, None
        if response:
            await self._wire.release(response)
        return response

    def _cancel(self) -> None:
        """On its own connection, as the client may be closed by now. It raises nothing."""
        if self._cancel_target is None:  # A completion ends with its connection.
            return
        server, has_arrived = self._wire.server, self._next_line is not None
        body = {"turn": self._request.headers["Idempotency-Key"]}
        with httpx.Client(**server.http_options) as http:
            for pause in _CANCEL_PAUSES:  # The cancel can overtake a turn that was just sent.
                time.sleep(pause)
                try:
                    request = server.request("POST", self._cancel_target, body, _CANCEL_SECONDS)
                    response = http.send(request)
                    if response.is_success and (has_arrived or response.json().get("cancelled")):
                        return
                except httpx.TimeoutException:
                    return
                except (httpx.RequestError, ValueError):
                    continue
