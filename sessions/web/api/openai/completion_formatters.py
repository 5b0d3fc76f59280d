"""Replies in the formats of OpenAI's text and chat completions, whole or streamed."""

import secrets
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sessions.engine.base import Delta, Finished, TokenLogprob
from sessions.plumbing import clock
from sessions.prompt.context_window import Prompt
from sessions.records import Json, Reply
from sessions.reply.plan import Plan
from sessions.web.api.openai.completion_bodies import ChoicesBody, TextCompletionBody
from sessions.web.api.openai.logprobs import TextLogprobs, content_logprobs, message_logprobs
from sessions.web.http.framing import Event
from sessions.web.http.streaming import Formatter, JsonBody, present

_FINISH_REASONS = {"eos": "stop", "cancelled": "stop"}


class _ChoicesFormatter(Formatter):
    """Writes the envelope around the choices. Subclasses write each choice's content."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: ChoicesBody, model: str) -> None:
        self._body = body
        id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._common_fields = {"id": id, "created": clock.unix_time(), "model": model}

    @abstractmethod
    def _choice(self, finished: Finished) -> Json:
        """A choice of a reply that is not streamed."""

    @abstractmethod
    def _chunk_choice(self, delta: Delta) -> Json:
        """The choice in a stream chunk."""

    @abstractmethod
    def _last_chunk_choice(self, finished: Finished) -> Json:
        """The choice in the stream chunk that has the finish reason."""

    def whole(self, reply: Reply) -> JsonBody:
        choices = [{**self._choice(each), **_finish_fields(each)} for each in reply.completions]
        usage = self._usage(reply)
        return self._common_fields | {
            "object": self.whole_object,
            "choices": choices,
            "usage": usage,
            **sources_field(reply),
        }

    def delta(self, delta: Delta) -> Iterator[Event]:
        yield self._chunk(
            [{"index": delta.index, "finish_reason": None, **self._chunk_choice(delta)}]
        )

    def last(self, reply: Reply) -> Iterator[Event]:
        for each in reply.completions:
            choice = {**self._last_chunk_choice(each), **_finish_fields(each)}
            yield {**self._chunk([choice]), **sources_field(reply)}
        if self._body.stream_options.include_usage:
            yield self._chunk([], self._usage(reply))
        yield b"data: [DONE]\n\n"

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> Json:
        chunk = self._common_fields | {"object": self.chunk_object, "choices": choices}
        if self._body.stream_options.include_usage:
            chunk["usage"] = usage
        return chunk

    def _usage(self, reply: Reply) -> Json:
        sampled = sum(each.tokens for each in reply.completions)
        first_of_each_prompt = reply.completions[:: self._body.n]
        cached = sum(each.cached_tokens for each in first_of_each_prompt)
        return {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": sampled,
            "total_tokens": reply.prompt_tokens + sampled,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def sources_field(reply: Reply) -> dict[str, object]:
    return present(sources=[passage._asdict() for passage in reply.sources])


def _finish_fields(finished: Finished) -> dict[str, object]:
    reason = _FINISH_REASONS.get(finished.reason, finished.reason)
    return {"index": finished.index, "finish_reason": reason}


class TextFormatter(_ChoicesFormatter):
    """Writes a /v1/completions reply.

    The logprobs include the end token, because evaluation harnesses remove a known number of
    sampled tokens from the end.
    """

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: TextCompletionBody, model: str) -> None:
        super().__init__(body, model)
        self._echoes = body.echo
        self._prompts: Sequence[Prompt] = ()
        self._logprobs: list[TextLogprobs] = []
        """One for each completion, if the request asks for logprobs."""
        self._characters_sent: Counter[int] = Counter()

    def start(self, plan: Plan) -> None:
        self._prompts = plan.prompts
        if self._body.logprobs is not None:
            self._logprobs = [
                TextLogprobs(plan.profile.info.tokenizer, prompt, echo=self._echoes)
                for prompt in plan.prompts
                for _ in range(self._body.n)
            ]

    def whole(self, reply: Reply) -> JsonBody:
        return super().whole(self._as_asked(reply))

    def last(self, reply: Reply) -> Iterator[Event]:
        return super().last(self._as_asked(reply))

    def _as_asked(self, reply: Reply) -> Reply:
        """`max_tokens: 0` only scores the prompt, but the engine always samples one token."""
        if self._body.max_length != 0:
            return reply
        first, *others = (
            replace(
                each,
                text=self._prompts[each.index // self._body.n].text if self._echoes else "",
                tokens=0,
                reason="length",
                logprobs=each.logprobs[:-1],
            )
            for each in reply.completions
        )
        return replace(reply, finished=first, others=others)

    def delta(self, delta: Delta) -> Iterator[Event]:
        if self._body.max_length != 0:  # Otherwise the engine's one token is not part of the reply.
            yield from super().delta(delta)

    def _chunk_choice(self, delta: Delta) -> Json:
        self._characters_sent[delta.index] += len(delta.text)
        logprobs = self._logprobs[delta.index].extend(delta.logprobs) if self._logprobs else None
        return {"text": delta.text, "logprobs": logprobs}

    def _choice(self, finished: Finished) -> Json:
        """The text and logprobs that have not been streamed, which may be all of them."""
        index = finished.index
        text = finished.text[self._characters_sent[index] :]
        logprobs = finished.logprobs[self._logprobs[index].count :] if self._logprobs else ()
        return self._chunk_choice(Delta(text, index, (), logprobs))

    _last_chunk_choice = _choice


class ChatFormatter(_ChoicesFormatter):
    """Writes a /v1/chat/completions reply."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChoicesBody, model: str) -> None:
        super().__init__(body, model)
        self._role_sent: set[int] = set()
        self._calls_sent: Counter[int] = Counter()

    def start(self, plan: Plan) -> None:
        self._tokenizer = plan.profile.info.tokenizer
        self._wants_logprobs = plan.params.logprobs is not None

    def delta(self, delta: Delta) -> Iterator[Event]:
        yield from self._role_chunk(delta.index)
        yield from super().delta(delta)

    def last(self, reply: Reply) -> Iterator[Event]:
        for each in reply.completions:
            yield from self._role_chunk(each.index)
        yield from super().last(reply)

    def _role_chunk(self, index: int) -> Iterator[Event]:
        """The chunk that opens a choice, unless it has been sent."""
        if index not in self._role_sent:
            self._role_sent.add(index)
            role = {"role": "assistant", "content": ""}
            yield self._chunk([{"index": index, "finish_reason": None, "delta": role}])

    def _choice(self, finished: Finished) -> Json:
        content = None if finished.tool_calls and not finished.text else finished.text
        message = {"role": "assistant", "content": content, "refusal": None}
        more = present(
            reasoning_content=finished.reasoning, tool_calls=finished.tool_calls, name=finished.name
        )
        logprobs = self._logprobs(content_logprobs(finished, self._tokenizer))
        return {"message": message | more, "logprobs": logprobs}

    def _chunk_choice(self, delta: Delta) -> Json:
        calls = []
        if delta.tool_call:
            calls.append({"index": self._calls_sent[delta.index], **delta.tool_call})
            self._calls_sent[delta.index] += 1
        piece = present(content=delta.text, reasoning_content=delta.reasoning, tool_calls=calls)
        return {"delta": piece, "logprobs": self._logprobs(delta.logprobs)}

    def _last_chunk_choice(self, finished: Finished) -> Json:
        return {"delta": present(name=finished.name), "logprobs": None}

    def _logprobs(self, logprobs: Sequence[TokenLogprob]) -> Json | None:
        if not self._wants_logprobs:
            return None
        return {"content": message_logprobs(logprobs, self._tokenizer), "refusal": None}
