"""Replies in the format of OpenAI's Responses API, whole or as stream events."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from sessions.conversation.responses.items import call_item_id, item_id
from sessions.engine.base import Delta, TokenLogprob
from sessions.errors import SessionsError
from sessions.params.sampling import DEFAULT_PARAMS, SamplingParams
from sessions.plumbing import clock
from sessions.records import Json, Reply
from sessions.reply.plan import Plan
from sessions.stored_response import StoredResponse
from sessions.tokenizer import Tokenizer
from sessions.web.api.openai.logprobs import (
    content_logprobs,
    message_logprobs,
    pack_message_logprobs,
    unpack_message_logprobs,
)
from sessions.web.api.openai.response_body import ResponseBody
from sessions.web.http.framing import Event, NamedEvent
from sessions.web.http.streaming import Formatter

_TEXT_EVENTS = {"reasoning": "response.reasoning_text", "message": "response.output_text"}


class ResponseFormatter(Formatter):
    """Writes a response. Its output items are the reasoning, the message, then the tool calls."""

    def __init__(self, body: ResponseBody, model: str) -> None:
        self._body = body
        self._id_suffix = secrets.token_hex(16)
        self.id = f"resp_{self._id_suffix}"
        self._in_progress = {
            "id": self.id,
            "object": "response",
            "created_at": clock.unix_time(),
            "status": "in_progress",
            "model": model,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **_sampling(body.sampling_params()),
            **body.echoed_fields(),
        }
        self._final: Json | None = None
        self._sequence_numbers = count()
        self._output_index = -1
        """The index of the newest item in the stream."""
        self._open_type: str | None = None
        """The type of that item while its text is being streamed, and otherwise None."""
        self._texts: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._logprobs_sent = 0

    def start(self, plan: Plan) -> None:
        self._tokenizer = plan.profile.info.tokenizer
        self._in_progress |= _sampling(plan.params)

    def repeat(self, stored: StoredResponse | None, tokenizer: Tokenizer) -> None:
        """In place of `start`: write a retry's reply as the response that the first try stored."""
        self._tokenizer = tokenizer
        if stored:
            self.id, self._id_suffix = stored.id, stored.id.removeprefix("resp_")
            body = from_stored(stored.body)
            repeated = body.keys() & {"created_at", *_sampling(DEFAULT_PARAMS)}
            self._in_progress |= {"id": self.id, **{name: body[name] for name in repeated}}
            self._final = body if stored.has_output else None

    def whole(self, reply: Reply) -> Json:
        """The final response. It is built once, so the client gets exactly what was stored."""
        if self._final is None:
            self._final = self._final_response(reply)
        return self._final

    def stored(self, reply: Reply) -> StoredResponse:
        """The final response with its logprobs packed. `from_stored` is the inverse."""
        body = _convert_logprobs(
            self.whole(reply), lambda lazy: pack_message_logprobs(lazy.items, self._tokenizer) or []
        )
        return StoredResponse(self.id, None, body)

    def delta(self, delta: Delta) -> Iterator[Event]:
        if self._body.prewarms:
            return
        self._logprobs += delta.logprobs
        if delta.reasoning:
            yield from self._stream_text("reasoning", delta.reasoning)
        if delta.text:
            yield from self._stream_text("message", delta.text)
        if delta.tool_call:
            item = self._call_item(delta.tool_call)
            field = "input" if "input" in item else "arguments"
            yield from self._add_item({**item, field: "", "status": "in_progress"})
            name, whole = f"response.{item['type']}_{field}", {field: item[field]}
            yield self._item_event(f"{name}.delta", item_id=item["id"], delta=item[field])
            yield self._item_event(f"{name}.done", item_id=item["id"], name=item["name"], **whole)
            yield self._item_event("response.output_item.done", item=item)

    def last(self, reply: Reply) -> Iterator[Event]:
        response = self.whole(reply)
        if self._body.prewarms:
            yield from self._start_events()
        else:
            if not (reply.finished.text or reply.finished.tool_calls):
                yield from self._stream_text("message", "")
            yield from self._close_item(response["output"][-1])
        yield self._event(f"response.{response['status']}", response=response)

    def failure(self, error: SessionsError) -> Iterator[Event]:
        yield from self._start_events()
        problem = {"code": error.code, "message": str(error), "param": None}
        # The API specifies flat fields, but the openai package raises only on a nested `error`.
        yield self._event("error", **problem, error=problem)
        failed = {"status": "failed", "error": problem | {"code": "server_error"}}
        yield self._event("response.failed", response=self._in_progress | failed)

    def _final_response(self, reply: Reply) -> Json:
        finished = reply.finished
        if self._body.prewarms:
            finished = replace(finished, reason="eos", tokens=0, reasoning="", tool_calls=())
        is_cut = finished.reason in ("length", "cancelled")
        cut_details = {"reason": "max_output_tokens"} if finished.reason == "length" else None
        status = "incomplete" if is_cut else "completed"
        output = [self._item("reasoning", finished.reasoning)] if finished.reasoning else []
        if (finished.text or not finished.tool_calls) and not self._body.prewarms:
            logprobs = content_logprobs(finished, self._tokenizer)
            message_status = "completed" if finished.tool_calls else status
            output.append(self._item("message", finished.text, logprobs, message_status))
        reasoning_tokens = min(
            len(self._tokenizer.encode_plain(finished.reasoning)), finished.tokens
        )
        return self._in_progress | {
            "status": status,
            "completed_at": None if is_cut else clock.unix_time(),
            "incomplete_details": cut_details,
            "output": [*output, *map(self._call_item, finished.tool_calls)],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": finished.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": finished.tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                "total_tokens": reply.prompt_tokens + finished.tokens,
            },
        }

    def _item(
        self,
        type: str,
        text: str = "",
        logprobs: Sequence[TokenLogprob] = (),
        status: str = "completed",
    ) -> Json:
        if type == "reasoning":
            content = {"type": "reasoning_text", "text": text}
            return {
                "id": item_id("reasoning", self._id_suffix),
                "type": type,
                "summary": [],
                "content": [content],
            }
        entries = message_logprobs(logprobs, self._tokenizer)
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": entries}
        id = item_id("message", self._id_suffix)
        return {"id": id, "type": type, "role": "assistant", "status": status, "content": [part]}

    def _call_item(self, call: Json) -> Json:
        ids = {"id": call_item_id(self._id_suffix, call["id"]), "call_id": call["id"]}
        origin = self._body.origin_of(call["function"]["name"])
        return {**ids, "status": "completed", **origin.call_fields(call["function"]["arguments"])}

    def _stream_text(self, type: str, text: str) -> Iterator[Event]:
        """Stream text into an item of this type, opening one first if necessary."""
        empty = self._item(type, status="in_progress")
        if self._open_type != type:
            yield from self._add_item({**empty, "content": []})
            self._open_type = type
            self._texts = []
            yield self._content_event(
                "response.content_part.added", empty, part=empty["content"][0]
            )
        if not text:
            return
        self._texts.append(text)
        more = {}
        if type == "message":
            more["logprobs"] = message_logprobs(
                self._logprobs[self._logprobs_sent :], self._tokenizer
            )
            self._logprobs_sent = len(self._logprobs)
        yield self._content_event(f"{_TEXT_EVENTS[type]}.delta", empty, delta=text, **more)

    def _add_item(self, item: Json) -> Iterator[Event]:
        yield from self._start_events()
        yield from self._close_item()
        self._output_index += 1
        yield self._item_event("response.output_item.added", item=item)

    def _close_item(self, item: Json | None = None) -> Iterator[Event]:
        """End the open text item, if any. `item` is its final form, if that is known."""
        if self._open_type is None:
            return
        item = item or self._item(self._open_type, "".join(self._texts), self._logprobs)
        self._open_type = None
        [part] = item["content"]
        done_fields = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield self._content_event(f"{_TEXT_EVENTS[item['type']]}.done", item, **done_fields)
        yield self._content_event("response.content_part.done", item, part=part)
        yield self._item_event("response.output_item.done", item=item)

    def _start_events(self) -> Iterator[Event]:
        """Sent just before the first item, so that an earlier error gets its HTTP status."""
        if self._output_index < 0:
            yield self._event("response.created", response=self._in_progress)
            yield self._event("response.in_progress", response=self._in_progress)

    def _content_event(self, type: str, item: Json, /, **fields: object) -> Event:
        return self._item_event(type, item_id=item["id"], content_index=0, **fields)

    def _item_event(self, type: str, /, **fields: object) -> Event:
        return self._event(type, output_index=self._output_index, **fields)

    def _event(self, type: str, /, **fields: object) -> Event:
        event = {"type": type, "sequence_number": next(self._sequence_numbers), **fields}
        return NamedEvent(type, event)


def _sampling(params: SamplingParams) -> dict[str, object]:
    length = params.max_length if params.max_length > 0 else None
    return {"temperature": params.temperature, "top_p": params.top_p, "max_output_tokens": length}


def from_stored(response: Json) -> Json:
    """Earlier releases stored the logprobs as the list that is sent."""
    return _convert_logprobs(
        response, lambda kept: unpack_message_logprobs(kept) if isinstance(kept, dict) else kept
    )


def _convert_logprobs(response: Json, convert: Callable[[Any], object]) -> Json:
    """A copy with the message's logprobs converted. An imported response can have any shape."""

    def converted(item: Any) -> Any:
        match item:
            case {"content": [{"logprobs": logprobs} as part]}:
                return item | {"content": [{**part, "logprobs": convert(logprobs)}]}
        return item

    if not isinstance(output := response.get("output"), list):
        return response
    return {**response, "output": [*map(converted, output)]}
