"""Greedy decoding that also reports logprobs after `logit_bias`, which guidance's `select` needs.

The local engine is asked for this with temperature 1, the lowest `skew` and `post_sampling_probs`.
No upstream has `skew`. So the upstream decodes at temperature 0 and reports the model's raw
logprobs, and the bias is added to those here.
"""

import math
from collections.abc import Sequence

from sessions.engine.base import TokenLogprob, TopLogprob
from sessions.engine.sampling.logprobs import IMPOSSIBLE
from sessions.sampling_params import SamplingParams

_GREEDY_SKEW = -100


def is_requested(params: SamplingParams) -> bool:
    return params.skew == _GREEDY_SKEW and params.temperature == 1 and params.post_sampling_probs


def upstream_params(params: SamplingParams, max_top_logprobs: int) -> SamplingParams:
    """The parameters to send instead. A bias needs many raw logprobs, to find its tokens among."""
    logprobs = params.logprobs
    if logprobs is not None and params.logit_bias:
        logprobs = max(logprobs, max_top_logprobs)
    return params.replace(
        skew=0,
        temperature=0,
        dynatemp_range=0,
        samplers=list(dict.fromkeys([*params.samplers, "temperature"])),
        post_sampling_probs=False,
        logprobs=logprobs,
    )


def apply_bias(scores: Sequence[TokenLogprob], params: SamplingParams) -> list[TokenLogprob]:
    """Convert a token's raw scores. Any before the last are the echoed prompt's, and stay raw."""
    converted = list(scores)
    if converted and params.logit_bias:
        converted[-1] = _biased(converted[-1], params)
    for score in converted:
        del score["top"][params.logprobs :]
    return converted


def _biased(score: TokenLogprob, params: SamplingParams) -> TokenLogprob:
    """Exact if the upstream reported every biased token. Any other counts as unbiased."""
    assert score["logprob"] is not None
    sampled = TopLogprob(id=score["id"], token=score["token"], logprob=score["logprob"])
    known = {each["id"]: each for each in [*score["top"], sampled]}
    logits = {}
    for token, each in known.items():
        bias = params.logit_bias.get(token, 0)
        logits[token] = -math.inf if bias is False else each["logprob"] + bias

    terms = list(logits.values())
    unreported_mass = 1 - sum(math.exp(each["logprob"]) for each in known.values())
    if unreported_mass > 0:
        terms.append(math.log(unreported_mass))
    highest = max(terms)
    log_total = highest + math.log(sum(math.exp(term - highest) for term in terms))

    for token, each in known.items():
        each["logprob"] = max(logits[token] - log_total, IMPOSSIBLE)
    top = sorted(known.values(), key=lambda each: each["logprob"], reverse=True)
    return TokenLogprob(id=score["id"], token=score["token"], logprob=sampled["logprob"], top=top)
