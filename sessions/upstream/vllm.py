"""vLLM, or its router, as the upstream."""

from collections.abc import Iterator

from sessions.engine.base import Request, TokenLogprob
from sessions.engine.sampling import logprobs
from sessions.hashing import digest
from sessions.sampling_params import LLAMA_SAMPLERS, SAMPLERS, SamplingParams
from sessions.tokenizer import Tokenizer
from sessions.upstream import base
from sessions.upstream.base import Report, Sampled
from sessions.upstream.http import Json, UpstreamConnection

_ORDER = ("penalties", "temperature", "min_p", "top_k", "top_p")
_LACKING = {
    **{"dry": "dry_multiplier", "typ_p": "typical", "xtc": "xtc_probability"},
    **{name: name for name in ("top_n_sigma", "top_a", "tfs_z")},
}
_CONSTRAINTS = {"json_schema": "json", "regex": "regex", "grammar": "grammar", "choices": "choice"}
_BAN = -100.0  # It clamps a bias to this.
_MOST_STOPS = 4


class Vllm:
    name, path, keeps_branches = "vLLM", "/v1/completions", True

    def __init__(self, models: list[Json], tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        base = next(model for model in models if not model.get("parent"))
        self._base, self.context = base["id"], int(base["max_model_len"])
        self.adapters = frozenset(model["id"] for model in models if model.get("parent"))

    def tokenize(self, link: UpstreamConnection, text: str) -> list[int]:
        asked = {"model": self._base, "prompt": text, "add_special_tokens": False}
        return list(link.call("/tokenize", asked)["tokens"])

    def body(self, request: Request, index: int) -> Json:
        params, ends = request.params, sorted(self._tokenizer.end_tokens)
        bias = {
            token: _BAN if value is False else value for token, value in params.logit_bias.items()
        }
        body = self._sampling(params) | {
            "model": params.lora or self._base,
            "prompt": list(request.prompt),
            "max_tokens": params.max_length,
            "seed": base.seed_of(request, index),
            # Its own ignore_eos only goes on past an end token.
            "logit_bias": bias | dict.fromkeys(ends if params.ignore_eos else (), _BAN) or None,
            # `Output` finds the stops. But only a reply that vLLM ends itself has its usage.
            "stop": [stop for stop in params.stop if isinstance(stop, str)][-_MOST_STOPS:],
            "stop_token_ids": ends + [stop for stop in params.stop if isinstance(stop, int)],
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
                    return  # It has aborted.
                if reason:
                    is_text = isinstance(choice.get("stop_reason"), str)
                    report.reason = "length" if reason == "length" else "stop" if is_text else "eos"
                    usage = next(events, event).get("usage") or {}
                    details = usage.get("prompt_tokens_details") or {}
                    report.cached_tokens = details.get("cached_tokens") or 0
                tokens, scores = choice["token_ids"], self._scores(choice, request.params)
                start, echoed = 0, max(len(scores) - len(tokens), 0)  # The prompt's come first.
                for end, token in enumerate(tokens, echoed + 1):
                    yield token, scores[start:end]
                    start = end
                if reason:
                    return

    def _sampling(self, params: SamplingParams) -> Json:
        """Every value is sent, as vLLM's defaults are the model's generation_config.json."""
        used = params.samplers_in_use()
        base.refuse(
            self.name,
            params,
            mirostat=params.mirostat,
            dynatemp_range=params.dynatemp_range,
            repetition_range=params.repetition_range > 0 and "penalties" in used,
            post_sampling_probs=params.post_sampling_probs and params.logprobs is not None,
            **{field: sampler in used for sampler, field in _LACKING.items()},
        )
        is_chosen = tuple(params.samplers) not in (SAMPLERS, LLAMA_SAMPLERS)
        if is_chosen and used != sorted(used, key=_ORDER.index):
            problem = f"has only the order {', '.join(_ORDER)}"
            raise base.unsupported(self.name, "samplers", problem)
        neutral = {"temperature": 1.0, "min_p": 0.0, "top_k": 0, "top_p": 1.0}
        values = {
            name: getattr(params, name) if name in used else off for name, off in neutral.items()
        }
        penalties = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
        values |= (
            {name: getattr(params, name) for name in penalties}
            if "penalties" in used
            else penalties
        )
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
            rivals = ((id_of(rival), value) for rival, value in top.items())
            return base.scored(id_of(name), logprob, rivals, params, self._tokenizer)

        if not (given := choice.get("logprobs")):
            return []
        return list(map(score, given["tokens"], given["token_logprobs"], given["top_logprobs"]))
