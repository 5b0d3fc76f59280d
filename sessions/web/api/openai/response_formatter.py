"""A response, whole and as events. Its output is reasoning, then a message, then calls."""

import secrets
import time
from collections.abc import Iterator, Sequence
from itertools import count

from sessions.conversation.records import Json, Reply
from sessions.engine.base import Delta, TokenLogprob
from sessions.errors import SessionsError
from sessions.sampling_params import SamplingParams
from sessions.tokenizer import Tokenizer
from sessions.web.api.openai.logprobs import before_ending, listed
from sessions.web.api.openai.response_body import ResponseBody
from sessions.web.http.streaming import Event, Formatter, server_event

_TEXT_EVENTS = {"reasoning": "response.reasoning_text", "message": "response.output_text"}


class ResponseFormatter(Formatter):
    def __init__(
        self, body: ResponseBody, model: str, params: SamplingParams, tokenizer: Tokenizer
    ) -> None:
        self._tokenizer, self._token = tokenizer, secrets.token_hex(16)
        self.id = f"resp_{self._token}"
        self._begun = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": model,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "temperature": params.temperature,
            "top_p": params.top_p,
            **body.shown(),
        }
        self._ended: Json | None = None
        self._numbers = count()
        self._index = -1
        """Of the newest item in the stream."""
        self._open: str | None = None
        """The type of that item, while its text arrives."""
        self._texts: list[str] = []
        self._scored: list[TokenLogprob] = []
        self._scored_sent = 0

    def whole(self, reply: Reply) -> Json:
        """Made once, so that what is sent is what was stored."""
        self._ended = self._ended or self._describe(reply)
        return self._ended

    def delta(self, delta: Delta) -> Iterator[Event]:
        self._scored += delta.logprobs
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning)
        if delta.text:
            yield from self._write("message", delta.text)
        if delta.tool_call:
            item = _call_item(delta.tool_call)
            arguments, place = item["arguments"], {"item_id": item["id"]}
            yield from self._add({**item, "arguments": "", "status": "in_progress"})
            name = "response.function_call_arguments"
            yield self._about_item(f"{name}.delta", **place, delta=arguments)
            yield self._about_item(f"{name}.done", **place, name=item["name"], arguments=arguments)
            yield self._about_item("response.output_item.done", item=item)

    def last(self, reply: Reply) -> Iterator[Event]:
        response = self.whole(reply)
        if not (reply.finished.text or reply.finished.tool_calls):
            yield from self._write("message", "")
        yield from self._close(response["output"][-1])
        yield self._event(f"response.{response['status']}", response=response)

    def failure(self, error: SessionsError) -> Iterator[Event]:
        yield from self._begin()
        problem = {"code": error.code, "message": str(error), "param": None}
        yield self._event("error", **problem, error=problem)  # The package raises on the latter.
        failed = {"status": "failed", "error": problem | {"code": "server_error"}}
        yield self._event("response.failed", response=self._begun | failed)

    def _describe(self, reply: Reply) -> Json:
        finished = reply.finished
        is_cut = finished.reason in ("length", "cancelled")
        cut_details = {"reason": "max_output_tokens"} if finished.reason == "length" else None
        status = "incomplete" if is_cut else "completed"
        output = [self._item("reasoning", finished.reasoning)] if finished.reasoning else []
        if finished.text or not finished.tool_calls:
            scored = before_ending(finished, self._tokenizer)
            own_status = "completed" if finished.tool_calls else status
            output.append(self._item("message", finished.text, scored, own_status))
        thought = min(len(self._tokenizer.encode_plain(finished.reasoning)), finished.tokens)
        return self._begun | {
            "status": status,
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": cut_details,
            "output": [*output, *map(_call_item, finished.tool_calls)],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": finished.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": finished.tokens,
                "output_tokens_details": {"reasoning_tokens": thought},
                "total_tokens": reply.prompt_tokens + finished.tokens,
            },
        }

    def _item(
        self,
        type: str,
        text: str = "",
        scored: Sequence[TokenLogprob] = (),
        status: str = "completed",
    ) -> Json:
        if type == "reasoning":
            thought = {"type": "reasoning_text", "text": text}
            return {"id": f"rs_{self._token}", "type": type, "summary": [], "content": [thought]}
        logprobs = listed(scored, self._tokenizer)
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
        head = {"id": f"msg_{self._token}", "type": type, "role": "assistant", "status": status}
        return head | {"content": [part]}

    def _write(self, type: str, text: str) -> Iterator[Event]:
        empty = self._item(type, status="in_progress")
        if self._open != type:
            yield from self._add({**empty, "content": []})
            self._open, self._texts = type, []
            yield self._about_text("response.content_part.added", empty, part=empty["content"][0])
        if not text:
            return
        self._texts.append(text)
        more = {}
        if type == "message":
            more["logprobs"] = listed(self._scored[self._scored_sent :], self._tokenizer)
            self._scored_sent = len(self._scored)
        yield self._about_text(f"{_TEXT_EVENTS[type]}.delta", empty, delta=text, **more)

    def _add(self, item: Json) -> Iterator[Event]:
        yield from self._begin()
        yield from self._close()
        self._index += 1
        yield self._about_item("response.output_item.added", item=item)

    def _close(self, item: Json | None = None) -> Iterator[Event]:
        if self._open is None:
            return
        item = item or self._item(self._open, "".join(self._texts), self._scored)
        self._open, (part,) = None, item["content"]
        said = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield self._about_text(f"{_TEXT_EVENTS[item['type']]}.done", item, **said)
        yield self._about_text("response.content_part.done", item, part=part)
        yield self._about_item("response.output_item.done", item=item)

    def _begin(self) -> Iterator[Event]:
        """As late as can be, since until then an error still has its HTTP status."""
        if self._index < 0:
            yield self._event("response.created", response=self._begun)
            yield self._event("response.in_progress", response=self._begun)

    def _about_text(self, type: str, item: Json, /, **fields: object) -> bytes:
        return self._about_item(type, item_id=item["id"], content_index=0, **fields)

    def _about_item(self, type: str, /, **fields: object) -> bytes:
        return self._event(type, output_index=self._index, **fields)

    def _event(self, type: str, /, **fields: object) -> bytes:
        event = {"type": type, "sequence_number": next(self._numbers), **fields}
        return b"event: %s\n%s" % (type.encode(), server_event(event))


def _call_item(call: Json) -> Json:
    ids = {"id": f"fc_{call['id']}", "call_id": call["id"]}
    return {**ids, "type": "function_call", "status": "completed", **call["function"]}
