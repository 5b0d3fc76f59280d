"""Greedy decoding that also reports logprobs after `logit_bias`, which guidance's `select` needs.

The local engine is asked for this with temperature 1, the lowest `skew` and `post_sampling_probs`.
No upstream has `skew`. So the upstream decodes at temperature 0 and reports the model's raw
logprobs, and the bias is added to those here.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from sessions.engine.base import TokenLogprob, pack_top
from sessions.engine.sampling.logprobs import IMPOSSIBLE
from sessions.params.sampling import SamplingParams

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
    return [replace(each, packed_top=pack_top(each.top[: params.logprobs])) for each in converted]


def _biased(score: TokenLogprob, params: SamplingParams) -> TokenLogprob:
    """Exact if the upstream reported every biased token. Any other counts as unbiased."""
    assert score.logprob is not None
    known = dict(score.top) | {score.id: score.logprob}
    logits = {}
    for token, logprob in known.items():
        bias = params.logit_bias.get(token, 0)
        logits[token] = -math.inf if bias is False else logprob + bias

    terms = list(logits.values())
    unreported_mass = 1 - sum(map(math.exp, known.values()))
    if unreported_mass > 0:
        terms.append(math.log(unreported_mass))
    highest = max(terms)
    log_total = highest + math.log(sum(math.exp(term - highest) for term in terms))

    biased = {token: max(logit - log_total, IMPOSSIBLE) for token, logit in logits.items()}
    top = sorted(biased.items(), key=lambda pair: pair[1], reverse=True)
    return replace(score, logprob=biased[score.id], packed_top=pack_top(top))
