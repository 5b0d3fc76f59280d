"""The actions of ExLlamaV2's websocket protocol, for one connection."""

import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field

from websockets.exceptions import ConnectionClosed
from websockets.protocol import State
from websockets.sync.server import ServerConnection

from sessions.caller import Caller
from sessions.conversation.queue.places import Place
from sessions.engine.base import Delta
from sessions.engine.cancellation import CancelReason
from sessions.errors import ClientDisconnected
from sessions.models.names import Choice
from sessions.records import Reply
from sessions.reply.events import ReplyEvents, Started
from sessions.service import Service
from sessions.web.api.exllama_ws import messages
from sessions.web.api.exllama_ws.messages import (
    Envelope,
    EstimateMessage,
    InferMessage,
    Json,
    TrimMessage,
)
from sessions.web.api.exllama_ws.trimming import TextTrimmer
from sessions.web.http.context import RequestContext
from sessions.web.http.errors import public_error, status_of
from sessions.web.http.json_body import parse_json
from sessions.web.http.streaming import encode

Record = Callable[[str, int, RequestContext], None]
"""Logs and counts an action, with the HTTP status that it would have had."""


@dataclass
class _Exchange:
    """One message from the client, with the replies to it."""

    context: RequestContext
    echoed: Json = field(default_factory=lambda: {"action": None})
    """The fields that each reply starts with."""
    action: str = "-"
    stream_full: bool = False


class RunningInfers:
    """The unfinished `infer` actions of all connections, in order of arrival."""

    def __init__(self) -> None:
        self._connections: dict[Place, Connection] = {}
        self._mutex = threading.Lock()

    def add(self, place: Place, connection: "Connection") -> None:
        with self._mutex:
            self._connections[place] = connection

    def remove(self, place: Place) -> None:
        with self._mutex:
            del self._connections[place]

    def stop(self, connection: "Connection") -> None:
        """Stop the connection's oldest `infer`, or else the oldest of the same API key.

        ExLlamaV2's server runs one at a time, and its clients send `stop` on a second connection.
        """
        with self._mutex:
            running = [(k, v) for k, v in self._connections.items() if not k.released.is_set()]
        own = [place for place, other in running if other is connection]
        same_key = [place for place, other in running if other.owner == connection.owner]
        for place in own or same_key:
            if place.cancellation.poll() is not CancelReason.ABANDONED:
                place.cancellation.cancel(CancelReason.REQUESTED)
                return


class Connection:
    """Serves one websocket. Each `infer` has a thread, so other actions are answered meanwhile."""

    def __init__(
        self,
        socket: ServerConnection,
        owner: str,
        service: Service,
        running: RunningInfers,
        record: Record,
    ) -> None:
        self._socket = socket
        self.owner = owner
        self._settings = service.settings
        self._service = service
        self._caller = Caller(owner, self._is_disconnected)
        self._running = running
        self._record = record
        self._sending = threading.RLock()
        self._last_infer: threading.Thread | None = None

    def serve(self) -> None:
        with suppress(ConnectionClosed):
            while not self._is_disconnected():
                self._handle(self._socket.recv(decode=False))

    def close(self) -> None:
        """Tell the client that the service is stopping, after each `infer`'s last message."""
        if self._last_infer:
            self._last_infer.join()
        self._socket.close(1001, "The service is stopping.")

    @property
    def _trimmer(self) -> TextTrimmer:
        model = self._service.models.default
        return TextTrimmer(self._service.pool.profile(model, self._caller.cancellation()).info)

    def _handle(self, raw: bytes) -> None:
        exchange = _Exchange(RequestContext(owner=self.owner))
        settings = self._settings
        result: Json | Exception = {}
        try:
            body = parse_json(raw, settings)
            exchange.echoed |= messages.echoed(body, settings)
            exchange.action = Envelope.parse(body, settings).action
            match exchange.action:
                case "estimate_token":
                    result = {
                        "num_tokens": self._trimmer.count(
                            EstimateMessage.parse(body, settings).text
                        )
                    }
                case "lefttrim_token":
                    trim = TrimMessage.parse(body, settings)
                    result = {"trimmed_text": self._trimmer.trimmed(trim.text, trim.trimmed_length)}
                case "stop":
                    with self._sending:  # Answer `stop` before the `infer` that it interrupts.
                        self._running.stop(self)
                        return self._finish(exchange, result)
                case "infer":
                    return self._start_infer(exchange, InferMessage.parse(body, settings))
        except Exception as error:
            result = error
        return self._finish(exchange, result)

    def _start_infer(self, exchange: _Exchange, infer: InferMessage) -> None:
        # Join the queue on this thread, so that the connection's infers keep their order.
        place = self._service.queue.admit(self._caller, connection=self)
        self._running.add(place, self)
        exchange.stream_full = infer.stream_full
        choice = Choice(self._service.models.default)
        events = self._service.stateless.reply(
            choice, infer, messages.DEFAULTS, self._caller, place
        )
        thread = threading.Thread(
            target=self._infer, args=(exchange, events, place, self._last_infer)
        )
        try:
            thread.start()
        except RuntimeError:  # The system has no thread left.
            self._running.remove(place)
            place.release()
            raise
        self._last_infer = thread

    def _infer(
        self,
        exchange: _Exchange,
        events: ReplyEvents,
        place: Place,
        previous: threading.Thread | None,
    ) -> None:
        if previous:  # The previous infer gives up its place before it sends its last message.
            previous.join()
        result: Json | Exception = {}
        text = ""
        try:
            with closing(events):
                for event in events:
                    if isinstance(event, Delta) and event.text:
                        text += event.text
                        so_far = {"response": text} if exchange.stream_full else {}
                        self._send(exchange, messages.chunk(event.text) | so_far)
                    elif isinstance(event, Started):
                        exchange.echoed["util_text"] = event.plan.prompts[0].text
                    elif isinstance(event, Reply):
                        exchange.context.reply = event
                        result = messages.full(event.finished)
        except Exception as error:
            result = error
        self._running.remove(place)
        self._finish(exchange, result)

    def _finish(self, exchange: _Exchange, result: Json | Exception) -> None:
        status = 200
        if isinstance(result, Exception):
            error = public_error(result)
            status = status_of(error)
            exchange.context.error = error.code
            result = messages.failure(error)
        with suppress(ClientDisconnected):
            self._send(exchange, result)
        self._record(exchange.action, status, exchange.context)

    def _send(self, exchange: _Exchange, message: Json) -> None:
        try:
            with self._sending:
                self._socket.send(encode(exchange.echoed | message), text=True)
        except ConnectionClosed:
            raise ClientDisconnected from None

    def _is_disconnected(self) -> bool:
        return self._socket.state is not State.OPEN
