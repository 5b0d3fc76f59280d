"""How likely a token was, and its rivals."""

import numpy as np

from sessions.backends.base import Logits
from sessions.engine.base import TokenLogprob, TopLogprob
from sessions.engine.sampling.filters import Candidates, top_indexes
from sessions.tokenizer import Tokenizer

IMPOSSIBLE = -9999.0  # JSON has no infinity.


def score(token: int, among: Candidates, count: int, tokenizer: Tokenizer) -> TokenLogprob:
    logits, ids = among.logits, among.ids
    highest = logits.max()
    total = float(highest + np.log(np.exp(logits - highest).sum(dtype=np.float64)))

    def likelihood(id: int) -> TopLogprob:
        logprob = min(max(IMPOSSIBLE, among.row.item(id) - total), 0.0)
        return {"id": id, "token": tokenizer.text_of(id), "logprob": logprob}

    top = ids[top_indexes(logits, count)].tolist() if count else []
    chosen = likelihood(token)
    return TokenLogprob(
        id=token, token=chosen["token"], logprob=chosen["logprob"], top=[*map(likelihood, top)]
    )


def score_prompt(
    tokens: list[int], rows: Logits, count: int, tokenizer: Tokenizer
) -> list[TokenLogprob]:
    """Each row holds the logits from which its token would have been drawn."""
    pairs = zip(tokens, rows, strict=True)
    return [score(token, Candidates(row), count, tokenizer) for token, row in pairs]


def unscored(token: int, tokenizer: Tokenizer) -> TokenLogprob:
    return TokenLogprob(id=token, token=tokenizer.text_of(token), logprob=None, top=[])
