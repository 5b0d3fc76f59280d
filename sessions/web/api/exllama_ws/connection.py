"""The actions of ExLlamaV2's websocket protocol, for one connection."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

from websockets.exceptions import ConnectionClosed
from websockets.protocol import State
from websockets.sync.server import ServerConnection

from sessions.conversation.locks import ClientGone, Ticket
from sessions.conversation.records import Reply
from sessions.engine.base import CacheOwner, Delta, Request
from sessions.errors import ConversationBusy
from sessions.service import Service
from sessions.web.api.exllama_ws import messages
from sessions.web.api.exllama_ws.messages import Envelope, Estimate, Infer, Json, Trim
from sessions.web.api.exllama_ws.trimming import Texts
from sessions.web.http.context import RequestContext
from sessions.web.http.errors import status_of
from sessions.web.http.json_body import parse_json
from sessions.web.http.streaming import encode, explained

Record = Callable[[str, int, RequestContext], None]
"""Logs and counts an action with the HTTP status that it would have had."""


@dataclass
class _Exchange:
    context: RequestContext
    head: Json
    """What each of its messages starts with."""
    action: str = "-"
    stream_full: bool = False


class Unfinished:
    """The `infer`s of all connections, in order of arrival."""

    def __init__(self) -> None:
        self._callers: dict[Ticket, Caller] = {}
        self._lock = threading.Lock()

    def add(self, ticket: Ticket, caller: "Caller") -> None:
        with self._lock:
            self._callers[ticket] = caller

    def remove(self, ticket: Ticket) -> None:
        with self._lock:
            del self._callers[ticket]

    def stop(self, caller: "Caller") -> None:
        """The caller's own, or else its key's oldest: the one that the original would run."""
        with self._lock:
            same_key = [t for t, other in self._callers.items() if other.owner == caller.owner]
            own = [ticket for ticket in same_key if self._callers[ticket] is caller]
        if first := next((ticket for ticket in own or same_key if not ticket.gone()), None):
            first.cancelled.set()


class Caller:
    """Its `infer`s run in order, each on a thread, so that other actions are answered meanwhile."""

    def __init__(
        self,
        connection: ServerConnection,
        owner: str,
        service: Service,
        unfinished: Unfinished,
        record: Record,
    ) -> None:
        self._connection, self.owner = connection, owner
        self._settings, self._completions = service.settings, service.completions
        self._texts = Texts(service.completions.model)
        self._unfinished, self._record = unfinished, record
        self._sending = threading.RLock()
        self._threads: list[threading.Thread] = []

    def serve(self) -> None:
        with suppress(ConnectionClosed):
            while not self._is_gone():
                self._answer(self._connection.recv(decode=False))

    def close(self) -> None:
        """Says that the service is stopping, once each `infer` has had its last message."""
        for thread in self._threads:
            thread.join()
        self._connection.close(1001, "The service is stopping.")

    def _answer(self, raw: bytes) -> None:
        exchange, settings = (
            _Exchange(RequestContext(owner=self.owner), {"action": None}),
            self._settings,
        )
        result: Json | Exception = {}
        try:
            body = parse_json(raw, settings.max_nesting)
            exchange.head |= messages.echoed(body, settings)
            exchange.action = Envelope.parse(body, settings).action
            match exchange.action:
                case "estimate_token":
                    result = {"num_tokens": self._texts.count(Estimate.parse(body, settings).text)}
                case "lefttrim_token":
                    trim = Trim.parse(body, settings)
                    result = {"trimmed_text": self._texts.trimmed(trim.text, trim.trimmed_length)}
                case "stop":
                    with self._sending:  # Its reply comes before that of what it interrupts.
                        self._unfinished.stop(self)
                        return self._finish(exchange, result)
                case "infer":
                    return self._queue(exchange, Infer.parse(body, settings))
        except Exception as error:
            result = error
        return self._finish(exchange, result)

    def _queue(self, exchange: _Exchange, infer: Infer) -> None:
        params = infer.params(self._completions.defaults, self._settings)
        prompt = self._texts.prompt(infer.custom_bos, infer.text, infer.max_new_tokens)
        place = ExitStack()
        try:
            ticket = place.enter_context(self._completions.turns.join(self, self._is_gone))
        except ConversationBusy as error:
            raise ConversationBusy(str(error).replace("conversation", "connection")) from None
        self._unfinished.add(ticket, self)
        place.callback(self._unfinished.remove, ticket)
        exchange.head["util_text"], exchange.stream_full = prompt.text, infer.stream_full
        source = CacheOwner(self.owner)
        request = Request(prompt.tokens, params, source, ticket.abandoned, ticket.cancelled)
        thread = threading.Thread(target=self._run, args=(exchange, request, ticket, place))
        try:
            thread.start()
        except RuntimeError:  # The system has no thread left.
            place.close()
            raise
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _run(self, exchange: _Exchange, request: Request, ticket: Ticket, place: ExitStack) -> None:
        result: Json | Exception
        try:
            exchange.context.reply = self._generate(exchange, request, ticket)
            result = messages.full(exchange.context.reply.finished)
        except Exception as error:
            result = error
        # The place is free before the client hears so, yet the next one's text comes after.
        with self._sending:
            place.close()
            self._finish(exchange, result)

    def _generate(self, exchange: _Exchange, request: Request, ticket: Ticket) -> Reply:
        for _ in ticket.wait():
            pass
        ticket.check_client()
        text = ""
        with closing(self._completions.generate(request, ticket)) as events:
            while True:
                try:
                    event = next(events)
                except StopIteration as end:
                    reply: Reply = end.value
                    return reply
                if isinstance(event, Delta) and event.text:
                    text += event.text
                    so_far = {"response": text} if exchange.stream_full else {}
                    self._send(exchange, messages.chunk(event.text) | so_far)

    def _finish(self, exchange: _Exchange, result: Json | Exception) -> None:
        status = 200
        if isinstance(result, Exception):
            error = explained(result)
            status, exchange.context.error = status_of(error), error.code
            result = messages.failure(error)
        with suppress(ClientGone):
            self._send(exchange, result)
        self._record(exchange.action, status, exchange.context)

    def _send(self, exchange: _Exchange, message: Json) -> None:
        try:
            with self._sending:
                self._connection.send(encode(exchange.head | message), text=True)
        except ConnectionClosed:
            raise ClientGone from None

    def _is_gone(self) -> bool:
        return self._connection.state is not State.OPEN
