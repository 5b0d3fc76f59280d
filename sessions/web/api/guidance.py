"""The API through which guidance drives text-generation-webui."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from sessions.conversation.records import Reply
from sessions.engine.base import Finished
from sessions.errors import InvalidRequest
from sessions.sampling_params import CompletionCount, Regex, SamplingFields
from sessions.service import Service
from sessions.validation import Fields, Integer
from sessions.web.api.tokenize import Ids, Tokens
from sessions.web.http.context import current_request
from sessions.web.http.routing import read
from sessions.web.http.streaming import Formatter, answer, client_watch, json_reply
from sessions.web.openapi import Route

_DEFAULTS = {"max_length": 1000, "temperature": 0, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
_GREEDY_DRAW = {"temperature": 1, "top_p": 1, "skew": -100}
"""Takes the likeliest token as a temperature of 0 does, but leaves the others their chances."""
_REASONS = {"eos": "endoftext", "stop": "stop", "length": "length", "cancelled": "length"}
_OWN_NAMES = {"regex": "pattern", "query": "prompt"}


class CallBody(SamplingFields):
    prompt: str
    n: CompletionCount = 1
    echo: bool = False
    max_length: Annotated[Integer, Field(ge=1, lt=2**63)] | None = Field(
        None, validation_alias=AliasChoices("max_tokens", "max_new_tokens", "max_length")
    )
    regex: Regex | None = Field(None, validation_alias=AliasChoices("pattern", "regex"))

    def translated(self) -> dict[str, Any]:
        """guidance's `select` biases its options and reads their logprobs, so the bias counts."""
        values = _DEFAULTS | self.given()
        if self.logprobs is not None and not self.temperature:
            values |= _GREEDY_DRAW
        return values | {
            "n": self.n,
            "echo": self.echo,
            "stream": False,
            "post_sampling_probs": True,
        }


class EncodeBody(Fields):
    text: str


class DecodeOptions(Fields):
    skip_special_tokens: bool = False


class DecodeBody(Fields):
    tokens: Ids
    kwargs: DecodeOptions = DecodeOptions()


class GuidanceRoutes:
    def __init__(self, service: Service) -> None:
        self._settings, self._completions = service.settings, service.completions
        self._tokenizer = tokenizer = service.completions.model.tokenizer
        self._tokens = Tokens(service.completions.model)
        self._added_space = tokenizer.decode(tokenizer.encode("a")).removesuffix("a")
        """What a SentencePiece tokenizer puts before a text."""
        self.routes = [
            Route("GET", "/api/v1/model", self.model),
            Route("POST", "/api/v1/encode", self.encode, EncodeBody),
            Route("POST", "/api/v1/decode", self.decode, DecodeBody),
            Route("POST", "/api/v1/call", self.call, CallBody),
        ]

    def model(self) -> bytes:
        """guidance: the model and its special tokens."""
        tokenizer = self._tokenizer
        results = {
            "model_name": self._completions.model_name,
            "vocab_size": len(tokenizer),
            "bos_token": tokenizer.text_of(tokenizer.bos) or None,
            "eos_token": tokenizer.text_of(tokenizer.eos) or None,
            "bos_token_id": tokenizer.bos,
            "eos_token_id": tokenizer.eos,
            "add_bos_token": tokenizer.wants_bos,
            "instruction_following": False,
            "instruction_template": None,
        }
        return json_reply({"results": results})

    def encode(self) -> bytes:
        """guidance: text as token ids, without BOS."""
        tokens = self._tokens.encode([read(EncodeBody, self._settings).text], "text", add_bos=False)
        return json_reply({"results": [{"tokens": tokens}]})

    def decode(self) -> bytes:
        """guidance: token ids as text."""
        body = read(DecodeBody, self._settings)
        skipped = self._tokenizer.control if body.kwargs.skip_special_tokens else ()
        text = self._tokens.decode([id for id in body.tokens if id not in skipped], "tokens")
        return json_reply({"results": [{"ids": text.removeprefix(self._added_space)}]})

    def call(self) -> Iterator[bytes]:
        """guidance: continue text."""
        body, completions = read(CallBody, self._settings), self._completions
        try:
            params = completions.defaults.resolve(body.translated(), native=False)
            prompt = completions.builder.raw(body.prompt, add_bos=self._tokenizer.wants_bos)
        except InvalidRequest as error:
            raise _under_own_name(error) from None
        events = completions.complete(prompt, params, current_request().owner, client_watch())
        return answer(events, _Guidance(), stream=False)


class _Guidance(Formatter):
    def whole(self, reply: Reply) -> Mapping[str, object]:
        """The client hands the outer `text` to guidance as the whole completion."""
        return {"choices": [{"text": {"choices": [*map(_choice, reply.completions)]}}]}


def _choice(finished: Finished) -> dict[str, object]:
    tops: list[dict[str, float]] = [{} for _ in finished.logprobs]
    for top, scored in zip(tops, finished.logprobs, strict=True):
        for rival in scored["top"]:
            top.setdefault(rival["token"], rival["logprob"])  # Parts of characters share a text.
    return {
        "text": finished.text,
        "finish_reason": _REASONS[finished.reason],
        "stop_text": finished.stop_text,
        "logprobs": {"top_logprobs": tops},
    }


def _under_own_name(error: InvalidRequest) -> InvalidRequest:
    field = str(error.details.get("field"))
    if name := _OWN_NAMES.get(field):
        return InvalidRequest(str(error).replace(field, name, 1), field=name)
    return error
