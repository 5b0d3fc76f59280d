"""The native routes that start a conversation or generate a reply."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from uuid import uuid4

from bottle import response

from sessions.caller import Caller
from sessions.conversation.turns import Turn
from sessions.engine.base import Delta, Finished, TokenLogprob
from sessions.errors import SessionsError, UnknownConversation
from sessions.models.names import Choice
from sessions.params.sampling import SamplingFields
from sessions.records import Json, Passage, Reply
from sessions.reply.params import NATIVE
from sessions.service import Service
from sessions.web.api.native.bodies import (
    ChatBody,
    CompleteBody,
    ContinueBody,
    PromptBody,
    RegenerateBody,
)
from sessions.web.http.framing import Event
from sessions.web.http.json_writer import LazyList
from sessions.web.http.routing import KeyedCaller, Route
from sessions.web.http.streaming import (
    Formatter,
    error_reply,
    present,
    reply_to,
    send_reply,
    with_ignored,
)


class GenerationRoutes:
    """PUT /prompt, and the native routes that run the model."""

    def __init__(self, service: Service) -> None:
        self._is_legacy = service.settings.legacy
        self._conversations = service.conversations
        self._turns = service.turns
        self._stateless = service.stateless
        self._models = service.models
        self.routes = [
            Route("PUT", "/prompt", self.put_prompt),
            Route("POST", "/chat", self.chat),
            Route("POST", "/complete", self.complete),
            Route("POST", "/sessions/{uuid}/regenerate", self.regenerate),
            Route("POST", "/sessions/{uuid}/continue", self.continue_reply),
        ]

    def put_prompt(self, body: PromptBody, caller: KeyedCaller) -> bytes:
        """Create, replace or resume a conversation."""
        uuid = str(uuid4()) if body.uuid is None else body.uuid
        put = self._conversations.put(
            caller.conversation(uuid), body.setup(), caller, body.precondition()
        )
        return reply_to(body, {"message": "Prompt set", "uuid": put.uuid, "created": put.created})

    def chat(self, body: ChatBody, caller: KeyedCaller) -> Iterator[bytes]:
        """Add a user message to a conversation and generate the reply."""
        return self._turn(body.uuid, body, caller)

    def regenerate(self, uuid: str, body: RegenerateBody, caller: KeyedCaller) -> Iterator[bytes]:
        """Generate the last reply again, replacing it."""
        return self._turn(uuid, body, caller)

    def continue_reply(self, uuid: str, body: ContinueBody, caller: KeyedCaller) -> Iterator[bytes]:
        """Extend the last reply in place."""
        return self._turn(uuid, body, caller)

    def complete(self, body: CompleteBody, caller: Caller) -> Iterator[bytes]:
        """Complete raw text without storing anything."""
        choice = Choice(self._models.for_turn(body.model))
        events = self._stateless.reply(choice, body, NATIVE, caller)
        return send_reply(events, _NativeFormatter(body, shows_index=body.n > 1))

    def _turn(self, uuid: str | int, body: ContinueBody, caller: KeyedCaller) -> Iterator[bytes]:
        def on_error(error: Exception) -> bytes:
            reply = error_reply(error)
            is_chat = isinstance(body, ChatBody)
            if self._is_legacy and is_chat and isinstance(error, UnknownConversation):
                response.status = 200
            return reply

        turn = Turn(
            caller.conversation(uuid), body.as_query(), body.sampling_params(), body.precondition()
        )
        return send_reply(
            self._turns.chat(turn, caller),
            _NativeFormatter(body, uuid),
            stream=body.stream,
            on_error=on_error,
            outlives_client=caller.idempotency_key is not None,
        )


@dataclass(frozen=True)
class _NativeFormatter(Formatter):
    """Writes a reply in the native format. `uuid` is None for /complete."""

    body: SamplingFields
    uuid: str | int | None = None
    shows_index: bool = False

    def whole(self, reply: Reply) -> Mapping[str, object]:
        finished = reply.finished
        result = _completion(finished) | {
            "ctx": reply.prompt_tokens + finished.tokens,
            "rate": round(finished.tokens_per_second, 2),
            "model": reply.model,
            "type": reply.kind,
            "prompt_tokens": reply.prompt_tokens,
            "cached_tokens": finished.cached_tokens,
        }
        if reply.others:
            result["completions"] = [_completion(each) for each in reply.completions]
        if self.uuid is not None:
            result = {
                "uuid": self.uuid,
                **result,
                "dropped_messages": reply.dropped_messages,
                **retrieved_fields(reply.recalled, reply.recalled_elsewhere, reply.sources),
                "query_id": reply.query_id,
                "reply_id": reply.reply_id,
            }
        if reply.content is not None:
            result["content"] = reply.content
        return with_ignored(self.body, result)

    def delta(self, delta: Delta) -> Iterable[Event]:
        index = {"index": delta.index} if self.shows_index else {}
        logprobs = LazyList(delta.logprobs, _logprob_entry)
        more = present(logprobs=logprobs, reasoning=delta.reasoning, tool_call=delta.tool_call)
        return [{"delta": delta.text, **index, **more}]

    def last(self, reply: Reply) -> Iterable[Event]:
        return [{**self.whole(reply), "done": True}]

    def failure(self, error: SessionsError) -> Iterable[Event]:
        return [{**error.as_json(), "done": True}]


def retrieved_fields(
    recalled: Sequence[int], elsewhere: Sequence[Json], sources: Sequence[Passage]
) -> dict[str, object]:
    passages = [passage._asdict() for passage in sources]
    return {"recalled": list(recalled), **present(recalled_elsewhere=elsewhere, sources=passages)}


def _completion(finished: Finished) -> dict[str, object]:
    return {
        "text": finished.text,
        "tokens": finished.tokens,
        "finish_reason": finished.reason,
        "stop_text": finished.stop_text,
        **present(
            logprobs=LazyList(finished.logprobs, _logprob_entry),
            reasoning=finished.reasoning,
            tool_calls=finished.tool_calls,
            name=finished.name,
            warning=finished.warning,
        ),
    }


def _logprob_entry(token: TokenLogprob) -> dict[str, object]:
    def entry(id: int, logprob: float | None) -> dict[str, object]:
        return {"id": id, "token": token.text_of(id), "logprob": logprob}

    return entry(token.id, token.logprob) | {"top": [entry(*each) for each in token.top]}
