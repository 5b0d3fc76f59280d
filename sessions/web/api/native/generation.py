"""The native routes that start a conversation or generate."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from uuid import uuid4

from bottle import response

from sessions.conversation.prompt.builder import Query
from sessions.conversation.records import Reply
from sessions.conversation.store.idempotency import IdempotencyKey
from sessions.engine.base import Delta, Finished
from sessions.errors import SessionsError, UnknownConversation
from sessions.sampling_params import SamplingFields
from sessions.service import Service
from sessions.web.api.native.bodies import ChatBody, CompleteBody, PromptBody, RegenerateBody
from sessions.web.http.context import current_request
from sessions.web.http.routing import conversation_id, read, read_change, reply_to, with_ignored
from sessions.web.http.streaming import Event, Formatter, answer, client_watch, error_reply
from sessions.web.openapi import Route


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
        body, idempotency_key = read_change(PromptBody, self._settings)
        uuid = str(uuid4()) if body.uuid is None else body.uuid
        put = self._conversations.put(
            conversation_id(uuid), body.setup(), client_watch(), idempotency_key
        )
        return reply_to(body, {"message": "Prompt set", **put._asdict()})

    def chat(self) -> Iterator[bytes]:
        """Add a turn to a conversation."""
        body, idempotency_key = read_change(ChatBody, self._settings)
        return self._turn(body.uuid, body.asked(), body, idempotency_key)

    def again(self, uuid: str) -> Iterator[bytes]:
        """Replace the last reply."""
        body, idempotency_key = read_change(RegenerateBody, self._settings)
        return self._turn(uuid, body.asked(), body, idempotency_key)

    def complete(self) -> Iterator[bytes]:
        """Continue raw text, and store nothing."""
        body = read(CompleteBody, self._settings)
        completions = self._conversations.completions
        params = completions.defaults.resolve(body.given(), {"n": body.n, "echo": body.echo})
        prompt = completions.builder.raw(
            body.query, add_bos=body.add_bos, encode_special=body.encode_special
        )
        events = completions.complete(prompt, params, current_request().owner, client_watch())
        return answer(events, _Native(body, indexed=body.n > 1), stream=params.stream)

    def _turn(
        self,
        uuid: str | int,
        query: Query,
        body: SamplingFields,
        idempotency_key: IdempotencyKey | None,
    ) -> Iterator[bytes]:
        def fail(error: Exception) -> bytes:
            reply = error_reply(error)
            if self._settings.legacy and not query.again and isinstance(error, UnknownConversation):
                response.status = 200
            return reply

        events = self._conversations.chat(
            conversation_id(uuid), query, body.given(), client_watch(), idempotency_key
        )
        return answer(
            events,
            _Native(body, uuid),
            stream=bool(body.stream),
            fail=fail,
            detached=bool(idempotency_key),
        )


@dataclass(frozen=True)
class _Native(Formatter):
    body: SamplingFields
    uuid: str | int | None = None
    indexed: bool = False

    def whole(self, reply: Reply) -> Mapping[str, object]:
        finished = reply.finished
        result = _completion(finished) | {
            "ctx": reply.prompt_tokens + finished.tokens,
            "rate": round(finished.tokens / finished.seconds, 2),
            "model": reply.model,
            "type": reply.kind,
            "prompt_tokens": reply.prompt_tokens,
            "cached_tokens": finished.cached_tokens,
        }
        if reply.others:
            result["completions"] = [_completion(each) for each in reply.completions]
        if self.uuid is not None:
            turn = {k: getattr(reply, k) for k in ("dropped_messages", "query_id", "reply_id")}
            result = {"uuid": self.uuid, **result, **turn}
        return with_ignored(self.body, result)

    def delta(self, delta: Delta) -> Iterable[Event]:
        index = {"index": delta.index} if self.indexed else {}
        return [
            {"delta": delta.text, **index, **_present(delta, "logprobs", "reasoning", "tool_call")}
        ]

    def last(self, reply: Reply) -> Iterable[Event]:
        return [{**self.whole(reply), "done": True}]

    def failure(self, error: SessionsError) -> Iterable[Event]:
        return [{**error.as_json(), "done": True}]


def _completion(finished: Finished) -> dict[str, object]:
    return {
        "text": finished.text,
        "tokens": finished.tokens,
        "finish_reason": finished.reason,
        "stop_text": finished.stop_text,
        **_present(finished, "logprobs", "reasoning", "tool_calls"),
    }


def _present(event: Delta | Finished, *names: str) -> dict[str, object]:
    return {name: value for name in names if (value := getattr(event, name))}
