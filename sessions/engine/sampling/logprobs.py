"""Computing a token's logprob and the top logprobs at its position."""

import numpy as np

from sessions.backends.base import Logits
from sessions.engine.base import TokenLogprob, TopLogprob
from sessions.engine.sampling.filters import Candidates, top_indexes
from sessions.tokenizer import Tokenizer

IMPOSSIBLE = -9999.0
"""The logprob reported for a probability of 0, because JSON has no infinity."""


def score(token: int, candidates: Candidates, count: int, tokenizer: Tokenizer) -> TokenLogprob:
    """The logprob of `token` within the candidates, with the `count` most likely of them."""
    logits, ids = candidates.logits, candidates.ids
    highest = logits.max()
    log_total = float(highest + np.log(np.exp(logits - highest).sum(dtype=np.float64)))

    def entry(id: int) -> TopLogprob:
        logprob = min(max(IMPOSSIBLE, candidates.row.item(id) - log_total), 0.0)
        return {"id": id, "token": tokenizer.text_of(id), "logprob": logprob}

    top = ids[top_indexes(logits, count)].tolist() if count else []
    chosen = entry(token)
    return TokenLogprob(
        id=token, token=chosen["token"], logprob=chosen["logprob"], top=[*map(entry, top)]
    )


def score_prompt(
    tokens: list[int], rows: Logits, count: int, tokenizer: Tokenizer
) -> list[TokenLogprob]:
    """Score each token against its row of logits, which comes from the position before it."""
    pairs = zip(tokens, rows, strict=True)
    return [score(token, Candidates(row), count, tokenizer) for token, row in pairs]


def unscored(token: int, tokenizer: Tokenizer) -> TokenLogprob:
    """The entry for a prompt's first token, which has no logits before it."""
    return TokenLogprob(id=token, token=tokenizer.text_of(token), logprob=None, top=[])
