"""Ranking the messages of the recall index for a query: BM25, with speakers and dates."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from sessions.conversation.store.named_days import days_named
from sessions.conversation.store.recall_blocks import (
    HASH,
    MESSAGE,
    Block,
    hashes_of,
    name_term,
    speaker_term,
)
from sessions.conversation.store.terms import PREFIX_MARK, clipped_query, terms_of

Scores = NDArray[np.float32]
Numbers = NDArray[np.intp]

_K1 = 1.2
_B = 0.75
# What a term counts for in the messages around its own, from two before to two after. The next
# message gets most, since an answer seldom repeats the words of its question.
_CONTEXT = (0.15, 0.3, 1.0, 0.5, 0.3)
_PREFIX_WEIGHT = 0.35
_NAME_WEIGHT = 0.25  # Within a message, a speaker's name is mostly a greeting.
_DATE_WEIGHT = 1.5
_NAMED_SPEAKER_BOOST = 2.0
_ASKER_BOOST = 1.5
_MIN_SHARE_OF_BEST = 0.2  # Weaker matches are not worth their tokens.

_MAX_QUERY_TERMS = 96
_MAX_SCORED_TERMS = 32
_FIRST_SORTED = 256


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

    def of(self, term: str) -> tuple[Numbers, Numbers]:
        """The numbers of the messages that have `term`, and how often each has it."""
        column = self._columns[term]
        counts = self._counts[:, column]
        if not (total := counts.sum()):
            return counts[:0], counts[:0]
        at = np.repeat(self._firsts[:, column] - _offsets(counts), counts) + np.arange(total)
        numbers = np.repeat(self._bases, counts) + self._postings[at]
        first, end = numbers.searchsorted([0, len(self.messages)])
        numbers = numbers[first:end]
        # They are sorted already, so `np.unique` would waste time.
        runs = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
        return numbers[runs[:-1]], np.diff(runs)


def _offsets(sizes: Sequence[int] | Numbers) -> Numbers:
    return np.cumsum(sizes, dtype=np.intp) - np.asarray(sizes, np.intp)


def best_positions(
    blocks: Iterable[Block], start: int, end: int, text: str, speaker: str | None
) -> Iterator[int]:
    """The positions of the messages that match `text`, the best first. Of equals, the newest."""
    text = clipped_query(text)
    if not (terms := _query_terms(text)):
        return
    names = [name_term(term) for term in terms if not term.endswith(PREFIX_MARK)]
    asker = speaker_term(speaker or "")
    postings = Postings(blocks, start, end, [*terms, *names, asker])
    if not len(postings.messages):
        return
    named = {name: found for name in names if len(found := postings.of(name)[0])}

    def weight(term: str) -> float:
        if name_term(term) in named:
            return _NAME_WEIGHT
        return _PREFIX_WEIGHT if term.endswith(PREFIX_MARK) else 1

    scores = bm25(postings, {term: weight(term) for term in terms}, _CONTEXT)
    if days := days_named(text, int(postings.messages["day"].max())):
        is_on_day = np.isin(postings.messages["day"], days)
        scores[is_on_day] += _DATE_WEIGHT * _idf(len(scores), int(is_on_day.sum()))
    if named:
        scores[np.concatenate(list(named.values()))] *= _NAMED_SPEAKER_BOOST
    else:
        scores[postings.of(asker)[0]] *= _ASKER_BOOST
    for number in _best_first(scores):
        yield int(postings.messages["position"][number])


def bm25(postings: Postings, weights: Mapping[str, float], context: Sequence[float]) -> Scores:
    """Each message's score for the rarest of these terms. With `context=[1]` it is plain BM25."""
    total = len(postings.messages)
    lengths = postings.messages["length"].astype(np.float32)
    norms = _K1 * (1 - _B + _B * lengths / (lengths.mean() or 1))
    kernel = np.array(context, np.float32)
    found = [(weight, *postings.of(term)) for term, weight in weights.items()]
    rarest = sorted((each for each in found if len(each[1])), key=lambda each: len(each[1]))
    scores = np.zeros(total, np.float32)
    for weight, numbers, counts in rarest[:_MAX_SCORED_TERMS]:
        own = np.zeros(total, np.float32)
        own[numbers] = counts / norms[numbers]
        frequency = np.convolve(own, kernel)[len(kernel) // 2 :][:total]
        scores += weight * _idf(total, len(numbers)) * (_K1 + 1) * frequency / (frequency + 1)
    return scores


def _idf(total: int, matches: int) -> float:
    return max(math.log((total - matches + 0.5) / (matches + 0.5)), 1e-6)


def _query_terms(text: str) -> list[str]:
    terms = list(dict.fromkeys(terms_of(text)))
    if len(terms) > _MAX_QUERY_TERMS:
        del terms[_MAX_QUERY_TERMS // 2 : -_MAX_QUERY_TERMS // 2]
    return terms


def _best_first(scores: Scores) -> Iterator[int]:
    """Most callers stop early, so the best few are sorted before the rest."""
    found = np.flatnonzero(scores > _MIN_SHARE_OF_BEST * scores.max())[::-1]
    parts = [found]
    if len(found) > _FIRST_SORTED:
        is_early = scores[found] >= np.partition(scores[found], -_FIRST_SORTED)[-_FIRST_SORTED]
        parts = [found[is_early], found[~is_early]]
    for part in parts:
        yield from part[np.argsort(-scores[part], kind="stable")]
