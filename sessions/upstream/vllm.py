"""The upstream API of vLLM and its router."""

from collections.abc import Iterator

from sessions.engine.base import FinishReason, Request, TokenLogprob
from sessions.engine.sampling import logprobs
from sessions.hashing import digest
from sessions.params.sampling import LLAMA_SAMPLERS, SAMPLERS, SamplingParams
from sessions.tokenizer import Tokenizer
from sessions.upstream import base
from sessions.upstream.base import Report, Sampled
from sessions.upstream.http import Json, UpstreamConnection

_ORDER = ("penalties", "temperature", "min_p", "top_k", "top_p")
# The samplers that vLLM lacks, each with the field that enables it.
_UNSUPPORTED_SAMPLERS = {
    **{"dry": "dry_multiplier", "typ_p": "typical", "xtc": "xtc_probability"},
    **{name: name for name in ("top_n_sigma", "top_a", "tfs_z")},
}
_CONSTRAINTS = {"json_schema": "json", "regex": "regex", "grammar": "grammar", "choices": "choice"}
_BAN = -100.0  # vLLM clamps a logit bias to this.
_MAX_STOPS = 4


class Vllm:
    """The `UpstreamApi` for vLLM's OpenAI-compatible completions endpoint."""

    name = "vLLM"
    path = "/v1/completions"
    caches_branches = True
    may_defer_constraints = True
    max_top_logprobs = 20  # The default of its --max-logprobs.

    def __init__(self, models: list[Json], tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        base_model = next(model for model in models if not model.get("parent"))
        self._base_model = base_model["id"]
        self.context = int(base_model["max_model_len"])
        self.adapters = frozenset(model["id"] for model in models if model.get("parent"))

    def tokenize(self, connection: UpstreamConnection, text: str) -> list[int]:
        body = {"model": self._base_model, "prompt": text, "add_special_tokens": False}
        return list(connection.call("/tokenize", body)["tokens"])

    def body(self, request: Request, index: int) -> Json:
        params = request.params
        end_tokens = sorted(self._tokenizer.end_tokens)
        # vLLM's own ignore_eos would still sample end tokens.
        biased = params.bias(self._tokenizer).items()
        bias = {token: _BAN if value is False else value for token, value in biased}
        body = self._sampling(params) | {
            "model": params.lora or self._base_model,
            "prompt": list(request.prompt),
            "max_tokens": params.max_length,
            "seed": base.seed_of(request, index),
            "logit_bias": bias or None,
            # `Output` finds the stops too, but vLLM reports usage only for a reply that it ends.
            "stop": [stop for stop in params.stop if isinstance(stop, str)][-_MAX_STOPS:],
            "stop_token_ids": end_tokens + [stop for stop in params.stop if isinstance(stop, int)],
            "logprobs": params.logprobs,
            "echo": params.echo and params.logprobs is not None,
            "cache_salt": digest(request.cache_owner.owner),
            "stream_options": {"include_usage": True},
            **dict.fromkeys(("stream", "return_token_ids", "return_tokens_as_token_ids"), True),
        }
        if params.constraint:
            body["structured_outputs"] = {
                _CONSTRAINTS[params.constraint]: base.constraint_of(params)
            }
        return {name: value for name, value in body.items() if value is not None}

    def read(self, events: Iterator[Json], request: Request, report: Report) -> Iterator[Sampled]:
        for event in events:
            for choice in event["choices"]:
                reason = choice.get("finish_reason")
                if reason not in (None, "stop", "length"):
                    return  # vLLM has aborted the request.
                if reason:
                    report.reason = _finish_reason(choice)
                    usage = next(events, event).get("usage") or {}
                    details = usage.get("prompt_tokens_details") or {}
                    report.cached_tokens = details.get("cached_tokens") or 0
                tokens = choice["token_ids"]
                scores = self._scores(choice, request.params)
                echoed = max(len(scores) - len(tokens), 0)  # The prompt's logprobs come first.
                start = 0
                for end, token in enumerate(tokens, echoed + 1):
                    yield token, scores[start:end]
                    start = end
                if reason:
                    return

    def _sampling(self, params: SamplingParams) -> Json:
        """Every value is sent, as vLLM's defaults are the model's generation_config.json."""
        used = params.samplers_in_use()
        base.reject_unsupported(
            self.name,
            params,
            mirostat=params.mirostat,
            dynatemp_range=params.dynatemp_range,
            repetition_range=params.repetition_range > 0 and "penalties" in used,
            post_sampling_probs=params.post_sampling_probs and params.logprobs is not None,
            **{field: sampler in used for sampler, field in _UNSUPPORTED_SAMPLERS.items()},
        )
        is_custom_order = tuple(params.samplers) not in (SAMPLERS, LLAMA_SAMPLERS)
        if is_custom_order and used != sorted(used, key=_ORDER.index):
            problem = f"has only the order {', '.join(_ORDER)}"
            raise base.unsupported(self.name, "samplers", problem)
        values = {"temperature": 1.0, "min_p": 0.0, "top_k": 0, "top_p": 1.0}
        values |= {name: getattr(params, name) for name in values if name in used}
        penalties = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
        if "penalties" in used:
            penalties = {name: getattr(params, name) for name in penalties}
        values |= penalties
        for field in ("temperature", "presence_penalty", "frequency_penalty"):
            if abs(values[field]) > 2:
                raise base.unsupported(self.name, field, "takes no value beyond 2")
        return values | {"top_k": min(values["top_k"], len(self._tokenizer))}

    def _scores(self, choice: Json, params: SamplingParams) -> list[TokenLogprob]:
        def id_of(name: str) -> int:
            return int(name.removeprefix("token_id:"))

        def score(name: str, logprob: float | None, top: dict[str, float]) -> TokenLogprob:
            if logprob is None:
                return logprobs.unscored(id_of(name), self._tokenizer)
            pairs = [(id_of(other), value) for other, value in top.items()]
            return base.token_logprob(id_of(name), logprob, pairs, params, self._tokenizer)

        if not (given := choice.get("logprobs")):
            return []
        return list(map(score, given["tokens"], given["token_logprobs"], given["top_logprobs"]))


def _finish_reason(choice: Json) -> FinishReason:
    if choice["finish_reason"] == "length":
        return "length"
    return "stop" if isinstance(choice.get("stop_reason"), str) else "eos"
