"""Ranking the messages of the recall index for a query, with BM25."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from sessions.conversation.store.recall_blocks import (
    HASH,
    MESSAGE,
    Block,
    hashes_of,
)
from sessions.conversation.store.terms import PREFIX_MARK, clipped_query, terms_of

Scores = NDArray[np.float32]
Numbers = NDArray[np.intp]

_K1 = 1.2
_B = 0.75
_MAX_TERMS = 32
_PREFIX_WEIGHT = 0.5
_CONTEXT = (0.15, 0.3, 1.0, 0.5, 0.25)


class Postings:
    """Where some terms occur in a range of messages, which are numbered from 0."""

    def __init__(self, blocks: Iterable[Block], start: int, end: int, terms: Sequence[str]) -> None:
        self._columns = {term: column for column, term in enumerate(terms)}
        wanted = hashes_of(terms)
        messages, postings, firsts, ends = [], [], [], []
        for block in blocks:
            hashes = np.frombuffer(block.hashes, HASH)
            firsts.append(hashes.searchsorted(wanted, "left"))
            ends.append(hashes.searchsorted(wanted, "right"))
            messages.append(block.messages)
            postings.append(block.postings)
        every = np.frombuffer(b"".join(messages), MESSAGE)
        skipped, stop = every["position"].searchsorted([start, end])
        self.messages = every[skipped:stop]
        self._postings = np.frombuffer(b"".join(postings), np.uint8)
        # These two have a row for each block and a column for each term.
        self._firsts = np.array(firsts, np.intp).reshape(-1, len(terms))
        self._counts = np.array(ends, np.intp).reshape(-1, len(terms)) - self._firsts
        self._firsts += _offsets([len(each) for each in postings])[:, None]
        self._bases = _offsets([len(each) // MESSAGE.itemsize for each in messages]) - skipped

    def of(self, term: str) -> Numbers:
        """The message's number for each occurrence of `term`, in order."""
        column = self._columns[term]
        counts = self._counts[:, column]
        at = np.repeat(self._firsts[:, column] - _offsets(counts), counts) + np.arange(counts.sum())
        numbers: Numbers = np.repeat(self._bases, counts) + self._postings[at]
        first, end = numbers.searchsorted([0, len(self.messages)])
        return numbers[first:end]


def _offsets(sizes: Sequence[int] | Numbers) -> Numbers:
    return np.cumsum(sizes, dtype=np.intp) - np.asarray(sizes, np.intp)


def best_positions(
    blocks: Iterable[Block], start: int, end: int, text: str, speaker: str | None
) -> Iterator[int]:
    """The positions of the messages that match `text`, the best first."""
    terms = list(dict.fromkeys(terms_of(clipped_query(text))))
    if not terms:
        return
    postings = Postings(blocks, start, end, terms)
    if not len(postings.messages):
        return
    weights = {term: _PREFIX_WEIGHT if term.endswith(PREFIX_MARK) else 1.0 for term in terms}
    scores = bm25(postings, weights, _CONTEXT)
    found = np.flatnonzero(scores)[::-1]
    for number in found[np.argsort(-scores[found], kind="stable")]:
        yield int(postings.messages["position"][number])


def bm25(postings: Postings, weights: dict[str, float], context: Sequence[float]) -> Scores:
    total = len(postings.messages)
    lengths = postings.messages["length"].astype(np.float32)
    norms = _K1 * (1 - _B + _B * lengths / (lengths.mean() or 1))
    scores = np.zeros(total, np.float32)
    for term, weight in list(weights.items())[:_MAX_TERMS]:
        counts = np.bincount(postings.of(term), minlength=total)
        matches = np.count_nonzero(counts)
        idf = max(math.log((total - matches + 0.5) / (matches + 0.5)), 1e-6)
        tf = np.convolve(counts / norms, context)[len(context) // 2 :][:total]
        scores += weight * idf * (_K1 + 1) * tf / (tf + 1)
    return scores
