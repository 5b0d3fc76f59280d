"""The API through which guidance drives text-generation-webui."""

from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import Field

from sessions.caller import Caller
from sessions.engine.base import Finished, TokenLogprob
from sessions.models.names import Choice
from sessions.params.sampling import Amount, CompletionCount, SamplingFields, SamplingParams
from sessions.params.types import Regex
from sessions.params.validation import Fields, Integer, aliases
from sessions.prompt.context_window import Prompt
from sessions.records import Reply
from sessions.reply.params import ApiDefaults
from sessions.reply.plan import Profile
from sessions.service import Service
from sessions.web.api.tokenize import BoundedTokenizer, TokenIds
from sessions.web.http.api import Api
from sessions.web.http.json_writer import LazyList
from sessions.web.http.routing import Route
from sessions.web.http.streaming import Formatter, json_reply, send_reply

_DEFAULTS = SamplingParams(
    max_length=1000,
    temperature=0,
    top_k=0,
    top_p=1,
    repetition_penalty=1,
    # guidance's `select` biases its options and reads their logprobs, so the bias must count.
    post_sampling_probs=True,
)
_GREEDY_DRAW = {"temperature": 1, "top_p": 1, "skew": -100}
"""Picks the most likely token, like temperature 0, but keeps the other tokens' logprobs."""
_FINISH_REASONS = {"eos": "endoftext", "stop": "stop", "length": "length", "cancelled": "length"}


class CallBody(SamplingFields):
    """The body of /api/v1/call."""

    prompt: str
    n: CompletionCount = 1
    echo: bool = False
    max_length: Annotated[Integer, Field(ge=1, lt=2**63)] = aliases(
        _DEFAULTS.max_length, "max_tokens", "max_new_tokens", "max_length"
    )
    temperature: Amount = _DEFAULTS.temperature
    regex: Regex = aliases("", "pattern", "regex")

    def sampling_params(self) -> SamplingParams:
        params = super().sampling_params().replace(n=self.n, echo=self.echo, stream=False)
        if self.logprobs is not None and not self.temperature:
            return params.replace(**_GREEDY_DRAW)
        return params

    def to_prompt(self, profile: Profile, params: SamplingParams) -> list[Prompt]:
        return [profile.prompts.for_text(self.prompt)]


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
        self._pool = service.pool
        self._stateless = service.stateless
        self.routes = [
            Route("GET", "/api/v1/model", self.model),
            Route("POST", "/api/v1/encode", self.encode),
            Route("POST", "/api/v1/decode", self.decode),
            Route("POST", "/api/v1/call", self.call),
        ]

    def model(self, caller: Caller) -> bytes:
        """guidance: get the model and its special tokens."""
        profile = self._profile(caller)
        tokenizer = profile.info.tokenizer
        results = {
            "model_name": profile.name,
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

    def encode(self, body: EncodeBody, caller: Caller) -> bytes:
        """guidance: tokenize text, without BOS."""
        tokens = BoundedTokenizer(self._profile(caller).info).encode(
            [body.text], "text", add_bos=False
        )
        return json_reply({"results": [{"tokens": tokens}]})

    def decode(self, body: DecodeBody, caller: Caller) -> bytes:
        """guidance: detokenize token ids."""
        model = self._profile(caller).info
        tokenizer = model.tokenizer
        skipped = tokenizer.control if body.kwargs.skip_special_tokens else ()
        tokens = [id for id in body.tokens if id not in skipped]
        text = BoundedTokenizer(model).decode(tokens, "tokens")
        # A SentencePiece tokenizer adds a space before a text.
        added_space = tokenizer.decode(tokenizer.encode("a")).removesuffix("a")
        return json_reply({"results": [{"ids": text.removeprefix(added_space)}]})

    def call(self, body: CallBody, caller: Caller) -> Iterator[bytes]:
        """guidance: complete text."""
        defaults = ApiDefaults(_DEFAULTS, replace_all=True)
        events = self._stateless.reply(Choice(self._default), body, defaults, caller)
        return send_reply(events, _GuidanceFormatter())

    def _profile(self, caller: Caller) -> Profile:
        return self._pool.profile(self._default, caller.cancellation())


GUIDANCE = Api(
    route_groups=(GuidanceRoutes,),
    paths=("/api/v1/",),
    field_names={"regex": "pattern", "query": "prompt"},
)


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
