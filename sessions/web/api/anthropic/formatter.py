"""Replies in the format of Anthropic's messages, whole or as stream events."""

import secrets
from collections.abc import Iterator

from sessions.engine.base import Delta
from sessions.errors import SessionsError
from sessions.prompt.tools.syntax import parse_json
from sessions.records import Json, Reply
from sessions.reply.plan import Plan
from sessions.web.api.anthropic.body import MessagesBody
from sessions.web.http.context import current_request
from sessions.web.http.framing import Event, NamedEvent
from sessions.web.http.streaming import Formatter

_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


class MessageFormatter(Formatter):
    def __init__(self, body: MessagesBody, model: str) -> None:
        self._body = body
        id = f"msg_{secrets.token_hex(12)}"
        self._head = {"id": id, "type": "message", "role": "assistant", "model": model}
        self._index = -1
        """Of the newest block in the stream."""
        self._open_type: str | None = None

    def start(self, plan: Plan) -> None:
        self._prompt_tokens = plan.prompts[0].size

    def whole(self, reply: Reply) -> Json:
        done = reply.finished
        blocks = [_thought(done.reasoning)] if done.reasoning and self._body.thinks else []
        if done.text or not done.tool_calls:
            blocks.append(_text(done.text))
        blocks += map(_tool_use, done.tool_calls)
        return {**self._head, "content": blocks, **self._ending(reply), "usage": _usage(reply)}

    def delta(self, delta: Delta) -> Iterator[Event]:
        if delta.reasoning and self._body.thinks:
            yield from self._add(_thought(""), "thinking_delta", thinking=delta.reasoning)
        if delta.text:
            yield from self._add(_text(""), "text_delta", text=delta.text)
        if call := delta.tool_call:
            block, arguments = {**_tool_use(call), "input": {}}, call["function"]["arguments"]
            yield from self._add(block, "input_json_delta", partial_json=arguments)
            yield from self._close()

    def last(self, reply: Reply) -> Iterator[Event]:
        if not (reply.finished.text or reply.finished.tool_calls):
            yield from self._open(_text(""))
        yield from self._close()
        yield _event("message_delta", delta=self._ending(reply), usage=_usage(reply))
        yield _event("message_stop")

    def failure(self, error: SessionsError) -> Iterator[Event]:
        yield NamedEvent("error", current_request().api.error_body(error))

    def _ending(self, reply: Reply) -> Json:
        done = reply.finished
        if done.reason == "stop" and done.stop_text in self._body.stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": done.stop_text}
        return {"stop_reason": _STOP_REASONS.get(done.reason, "end_turn"), "stop_sequence": None}

    def _add(self, empty: Json, type: str, **piece: str) -> Iterator[Event]:
        if self._open_type != empty["type"]:
            yield from self._open(empty)
        yield _event("content_block_delta", index=self._index, delta={"type": type, **piece})

    def _open(self, block: Json) -> Iterator[Event]:
        if self._index < 0:  # Only now, so that an earlier error gets its HTTP status.
            usage = {"input_tokens": self._prompt_tokens, "output_tokens": 0}
            ending = dict.fromkeys(("stop_reason", "stop_sequence"))
            yield _event(
                "message_start", message={**self._head, "content": [], **ending, "usage": usage}
            )
        yield from self._close()
        self._index, self._open_type = self._index + 1, block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _close(self) -> Iterator[Event]:
        if self._open_type:
            self._open_type = None
            yield _event("content_block_stop", index=self._index)


def _event(type: str, /, **fields: object) -> Event:
    return NamedEvent(type, {"type": type, **fields})


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _thought(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _tool_use(call: Json) -> Json:
    name, arguments = call["function"]["name"], parse_json(call["function"]["arguments"])
    return {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


def _usage(reply: Reply) -> Json:
    cached = reply.finished.cached_tokens
    return {
        "input_tokens": reply.prompt_tokens - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.finished.tokens,
    }
