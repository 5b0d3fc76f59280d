"""Computing a token's logprob and the top logprobs at its position."""

import numpy as np

from sessions.backends.base import Logits
from sessions.engine.base import TokenLogprob, pack_top
from sessions.engine.sampling.filters import Candidates, top_indexes
from sessions.tokenizer import Tokenizer

IMPOSSIBLE = -9999.0
"""The logprob reported for a probability of 0, because JSON has no infinity."""


def score(token: int, candidates: Candidates, count: int, tokenizer: Tokenizer) -> TokenLogprob:
    """The logprob of `token` within the candidates, with the `count` most likely of them."""
    logits = candidates.logits
    highest = logits.max()
    log_total = float(highest + np.log(np.exp(logits - highest).sum(dtype=np.float64)))
    top_ids = candidates.ids[top_indexes(logits, count)].tolist() if count else []
    chosen = candidates.row[[token, *top_ids]].astype(np.float64)
    logprob, *top_logprobs = (chosen - log_total).clip(IMPOSSIBLE, 0).tolist()
    top = pack_top(zip(top_ids, top_logprobs, strict=True))
    return TokenLogprob(token, logprob, top, tokenizer.text_of)


def score_prompt(
    tokens: list[int], rows: Logits, count: int, tokenizer: Tokenizer
) -> list[TokenLogprob]:
    """Score each token against its row of logits, which comes from the position before it."""
    pairs = zip(tokens, rows, strict=True)
    return [score(token, Candidates(row), count, tokenizer) for token, row in pairs]


def unscored(token: int, tokenizer: Tokenizer) -> TokenLogprob:
    """The entry for a prompt's first token, which has no logits before it."""
    return TokenLogprob(token, None, b"", tokenizer.text_of)
