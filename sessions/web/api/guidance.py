"""The API through which guidance drives text-generation-webui."""

from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import Field

from sessions.engine.base import CacheOwner, Finished, TokenLogprob
from sessions.params.sampling import Amount, CompletionCount, SamplingFields, SamplingParams
from sessions.params.types import Regex
from sessions.params.validation import Fields, Integer, aliases
from sessions.records import Reply
from sessions.reply.generate import ReplyPlan
from sessions.service import Service
from sessions.web.api.profiles import GUIDANCE
from sessions.web.api.tokenize import BoundedTokenizer, TokenIds
from sessions.web.http.context import current_request
from sessions.web.http.json_writer import LazyList
from sessions.web.http.routing import Route, runner_of
from sessions.web.http.streaming import Formatter, disconnect_check, json_reply, send_reply

_GREEDY_DRAW = {"temperature": 1, "top_p": 1, "skew": -100}
"""Picks the most likely token, like temperature 0, but keeps the other tokens' logprobs."""
_FINISH_REASONS = {"eos": "endoftext", "stop": "stop", "length": "length", "cancelled": "length"}


class CallBody(SamplingFields):
    """The body of /api/v1/call."""

    prompt: str
    n: CompletionCount = 1
    echo: bool = False
    max_length: Annotated[Integer, Field(ge=1, lt=2**63)] = aliases(
        GUIDANCE.defaults.max_length, "max_tokens", "max_new_tokens", "max_length"
    )
    temperature: Amount = GUIDANCE.defaults.temperature
    regex: Regex = aliases("", "pattern", "regex")

    def sampling_params(self) -> SamplingParams:
        params = super().sampling_params().replace(n=self.n, echo=self.echo, stream=False)
        if self.logprobs is not None and not self.temperature:
            return params.replace(**_GREEDY_DRAW)
        return params


class EncodeBody(Fields):
    """The body of /api/v1/encode."""

    text: str


class DecodeOptions(Fields):
    """The tokenizer options of /api/v1/decode."""

    skip_special_tokens: bool = False


class DecodeBody(Fields):
    """The body of /api/v1/decode."""

    tokens: TokenIds
    kwargs: DecodeOptions = DecodeOptions()


class GuidanceRoutes:
    """The routes under /api/v1, which serve the default model."""

    def __init__(self, service: Service) -> None:
        self._default = service.models.default
        self.routes = [
            Route("GET", "/api/v1/model", self.model),
            Route("POST", "/api/v1/encode", self.encode),
            Route("POST", "/api/v1/decode", self.decode),
            Route("POST", "/api/v1/call", self.call),
        ]

    def model(self) -> bytes:
        """guidance: get the model and its special tokens."""
        runner = runner_of(self._default)
        tokenizer = runner.model.tokenizer
        results = {
            "model_name": runner.model_name,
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

    def encode(self, body: EncodeBody) -> bytes:
        """guidance: tokenize text, without BOS."""
        tokens = BoundedTokenizer(runner_of(self._default).model).encode(
            [body.text], "text", add_bos=False
        )
        return json_reply({"results": [{"tokens": tokens}]})

    def decode(self, body: DecodeBody) -> bytes:
        """guidance: detokenize token ids."""
        model = runner_of(self._default).model
        tokenizer = model.tokenizer
        skipped = tokenizer.control if body.kwargs.skip_special_tokens else ()
        tokens = [id for id in body.tokens if id not in skipped]
        text = BoundedTokenizer(model).decode(tokens, "tokens")
        # A SentencePiece tokenizer adds a space before a text.
        added_space = tokenizer.decode(tokenizer.encode("a")).removesuffix("a")
        return json_reply({"results": [{"ids": text.removeprefix(added_space)}]})

    def call(self, body: CallBody) -> Iterator[bytes]:
        """guidance: complete text."""
        runner = runner_of(self._default)
        params = runner.params.resolve(body.sampling_params(), defaults=GUIDANCE.defaults)
        prompt = runner.prompts.for_text(body.prompt, add_bos=runner.model.tokenizer.wants_bos)
        plan = ReplyPlan([prompt], params, CacheOwner(current_request().owner))
        return send_reply(runner.run_stateless(plan, disconnect_check()), _GuidanceFormatter())


class _GuidanceFormatter(Formatter):
    """Writes the reply to /api/v1/call."""

    def whole(self, reply: Reply) -> Mapping[str, object]:
        """The choices are nested, because the client treats the outer `text` as the completion."""
        return {"choices": [{"text": {"choices": [*map(_choice, reply.completions)]}}]}


def _choice(finished: Finished) -> dict[str, object]:
    return {
        "text": finished.text,
        "finish_reason": _FINISH_REASONS[finished.reason],
        "stop_text": finished.stop_text,
        "logprobs": {"top_logprobs": LazyList(finished.logprobs, _top_by_text)},
    }


def _top_by_text(token: TokenLogprob) -> dict[str, float]:
    by_text: dict[str, float] = {}
    for id, logprob in token.top:
        # Tokens for parts of a character can have the same text. Keep the most likely one.
        by_text.setdefault(token.text_of(id), logprob)
    return by_text
