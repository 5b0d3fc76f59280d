"""The native routes that start a conversation or generate."""

from collections.abc import Iterator, Mapping
from uuid import uuid4

from bottle import response

from sessions.conversation.prompts import Query
from sessions.conversation.receipts import Once
from sessions.conversation.records import Reply
from sessions.errors import UnknownConversation
from sessions.fields import GenerationFields
from sessions.service import Service
from sessions.web.exchange import address, read, read_change, reply_to, with_ignored
from sessions.web.openapi import Route
from sessions.web.requests import ChatBody, CompleteBody, PromptBody, RegenerateBody
from sessions.web.responses import answer, client_watch, error_reply
from sessions.web.visits import visit


class NativeRoutes:
    def __init__(self, service: Service) -> None:
        self._settings, self._conversations = service.settings, service.conversations
        self.routes = [
            Route("PUT", "/prompt", self.put_prompt, PromptBody, changes=True),
            Route("POST", "/chat", self.chat, ChatBody, changes=True),
            Route("POST", "/complete", self.complete, CompleteBody),
            Route("POST", "/sessions/{uuid}/regenerate", self.again, RegenerateBody, changes=True),
        ]

    def put_prompt(self) -> bytes:
        """Create, replace or resume a conversation."""
        body, once = read_change(PromptBody, self._settings)
        uuid = str(uuid4()) if body.uuid is None else body.uuid
        put = self._conversations.put(address(uuid), body.setup(), client_watch(), once)
        return reply_to(body, {"message": "Prompt set", **put._asdict()})

    def chat(self) -> Iterator[bytes]:
        """Add a turn to a conversation."""
        body, once = read_change(ChatBody, self._settings)
        return self._turn(body.uuid, body.asked(), body, once)

    def again(self, uuid: str) -> Iterator[bytes]:
        """Replace the last reply."""
        body, once = read_change(RegenerateBody, self._settings)
        return self._turn(uuid, Query(None, body.context, again=True), body, once)

    def complete(self) -> Iterator[bytes]:
        """Continue raw text, and store nothing."""
        body = read(CompleteBody, self._settings)
        events = self._conversations.complete(
            body.query,
            body.given(),
            client_watch(),
            add_bos=body.add_bos,
            encode_special=body.encode_special,
            owner=visit().owner,
        )
        return answer(
            events, lambda reply: with_ignored(body, _generated(reply)), stream=bool(body.stream)
        )

    def _turn(
        self, uuid: str | int, query: Query, body: GenerationFields, once: Once | None
    ) -> Iterator[bytes]:
        def describe(reply: Reply) -> Mapping[str, object]:
            turn = {k: getattr(reply, k) for k in ("dropped_messages", "query_id", "reply_id")}
            return with_ignored(body, {"uuid": uuid, **_generated(reply), **turn})

        def fail(error: Exception) -> bytes:
            reply = error_reply(error)
            if self._settings.legacy and not query.again and isinstance(error, UnknownConversation):
                response.status = 200
            return reply

        events = self._conversations.chat(address(uuid), query, body.given(), client_watch(), once)
        return answer(events, describe, stream=bool(body.stream), fail=fail, detached=bool(once))


def _generated(reply: Reply) -> dict[str, object]:
    finished = reply.finished
    return {
        "text": finished.text,
        "tokens": finished.tokens,
        "ctx": reply.prompt_tokens + finished.tokens,
        "rate": round(finished.tokens / finished.seconds, 2),
        "model": reply.model,
        "type": reply.kind,
        "finish_reason": finished.reason,
        "stop_text": finished.stop_text,
        "prompt_tokens": reply.prompt_tokens,
        "cached_tokens": finished.cached_tokens,
    }
