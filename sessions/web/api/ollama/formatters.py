"""Replies in the formats of /api/chat and /api/generate."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import count

from sessions.engine.base import Delta, TokenLogprob
from sessions.prompt.tools.syntax import parse_json
from sessions.records import Json, Reply, timestamp
from sessions.reply.plan import Plan
from sessions.web.api.ollama.bodies import GenerateBody
from sessions.web.api.openai.completion_formatters import sources_field
from sessions.web.api.openai.logprobs import content_logprobs, message_logprobs
from sessions.web.http.framing import Event
from sessions.web.http.streaming import Formatter, present


def nanoseconds(seconds: float) -> int:
    """Never 0, as clients divide by it."""
    return max(round(seconds * 1e9), 1)


class OllamaFormatter(Formatter):
    def __init__(self, model: str) -> None:
        self._model, self._began = model, time.perf_counter()

    @abstractmethod
    def _content(self, text: str, thought: str, calls: Sequence[Json]) -> Json:
        """The fields that hold a reply, or a piece of it."""

    def start(self, plan: Plan) -> None:
        self._tokenizer = plan.profile.info.tokenizer
        self._load_seconds = time.perf_counter() - self._began

    def whole(self, reply: Reply) -> Json:
        done = reply.finished
        logprobs = content_logprobs(done, self._tokenizer)
        return {
            **self._piece(done.text, done.reasoning, done.tool_calls, logprobs),
            **self._end(reply),
        }

    def delta(self, delta: Delta) -> Iterator[Event]:
        calls = [delta.tool_call] if delta.tool_call else []
        yield self._piece(delta.text, delta.reasoning, calls, delta.logprobs)

    def last(self, reply: Reply) -> Iterator[Event]:
        yield {**self._piece(), **self._end(reply)}

    def without_reply(self, reason: str) -> Json:
        return {**self._piece(), "done": True, "done_reason": reason}

    def _piece(
        self,
        text: str = "",
        thought: str = "",
        calls: Sequence[Json] = (),
        logprobs: Sequence[TokenLogprob] = (),
    ) -> Json:
        piece = {
            "model": self._model,
            "created_at": timestamp(),
            **self._content(text, thought, calls),
        }
        scores = {"logprobs": message_logprobs(logprobs, self._tokenizer)} if logprobs else {}
        return {**piece, "done": False, **scores}

    def _end(self, reply: Reply) -> Json:
        done = reply.finished
        prefill_seconds = done.first_text_seconds or 0
        return {
            "done": True,
            "done_reason": "length" if done.reason == "length" else "stop",
            "total_duration": nanoseconds(time.perf_counter() - self._began),
            "load_duration": nanoseconds(self._load_seconds),
            "prompt_eval_count": reply.prompt_tokens,
            "prompt_eval_duration": nanoseconds(prefill_seconds),
            "eval_count": done.tokens,
            "eval_duration": nanoseconds(done.seconds - prefill_seconds),
            "cached_tokens": done.cached_tokens,
            "dropped_messages": reply.dropped_messages or 0,
            **sources_field(reply),
        }


class ChatFormatter(OllamaFormatter):
    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._call_numbers = count()

    def _content(self, text: str, thought: str, calls: Sequence[Json]) -> Json:
        more = present(thinking=thought, tool_calls=[*map(self._call, calls)])
        return {"message": {"role": "assistant", "content": text, **more}}

    def _call(self, call: Json) -> Json:
        name, arguments = call["function"]["name"], parse_json(call["function"]["arguments"])
        function = {"index": next(self._call_numbers), "name": name, "arguments": arguments}
        return {"id": call["id"], "function": function}


class GenerateFormatter(OllamaFormatter):
    def __init__(self, model: str, body: GenerateBody) -> None:
        super().__init__(model)
        self._body = body

    def _content(self, text: str, thought: str, calls: Sequence[Json]) -> Json:
        return {"response": text, **present(thinking=thought)}

    def _end(self, reply: Reply) -> Json:
        if self._body.raw:
            return super()._end(reply)
        context = self._body.next_context(reply.finished.text, reply.dropped_messages or 0)
        return {**super()._end(reply), "context": context}
