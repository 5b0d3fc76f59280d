"""Ranking for a query by BM25: messages with their speakers and dates, passages with meaning."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sessions import stop_words
from sessions.plumbing import clock
from sessions.store.search.named_days import times_named
from sessions.store.search.recall_blocks import (
    HASH,
    MESSAGE,
    Block,
    hashes_of,
    name_term,
    speaker_term,
)
from sessions.store.search.terms import PREFIX_MARK, clipped_query, terms_of

Scores = NDArray[np.float32]
Numbers = NDArray[np.intp]

_K1 = 1.2
_B = 0.75
# What a term counts for in the messages around its own, from two before to two after. The next
# message gets most, since an answer seldom repeats the words of its question.
_CONTEXT = (0.15, 0.3, 1.0, 0.5, 0.3)
_PASSAGE_CONTEXT = (0.1, 1.0, 0.1)
_WORDS_WEIGHT = 1.5  # Beside the meaning, whose best passage scores 1.
_PREFIX_WEIGHT = 0.35
_NAME_WEIGHT = 0.25  # Within a message, a speaker's name is mostly a greeting.
_DATE_WEIGHT = 1.5
_NAMED_SPEAKER_BOOST = 2.0
_ASKER_BOOST = 1.5
_MIN_SHARE_OF_BEST = 0.2  # Weaker matches are not worth their tokens.

_SMALL_TALK = frozenset(terms_of(stop_words.SMALL_TALK))
_MAX_QUERY_TERMS = 64
_MAX_SCORED_TERMS = 24
_MAX_SCORED_OCCURRENCES = 200_000
_FIRST_SORTED = 256


class Search(NamedTuple):
    text: str
    name: str | None = None
    """Of whoever asks."""
    timezone: str = ""
    """For the days that the text names."""
    for_recall: bool = False
    """Find nothing unless more than small talk matches."""
    speaker: str | None = None
    """Also search this speaker's lines in the bot's other shared rooms."""


class Postings:
    """Where some terms occur in a range of messages, which are numbered from 0."""

    def __init__(self, blocks: Iterable[Block], terms: Sequence[str]) -> None:
        wanted, columns = np.unique(hashes_of(terms), return_inverse=True)
        self._columns = dict(zip(terms, columns.tolist(), strict=True))
        # A term's postings end where those of the next possible hash start.
        keys = np.column_stack([wanted, wanted + 1]).ravel()
        messages = bytearray()
        bases, bounds = [], []
        self._postings: list[bytes] = []  # Not joined, which would copy megabytes.
        for block in blocks:
            at = np.frombuffer(block.hashes, HASH).searchsorted(keys)
            bounds.append(block.offset_array().take(at))
            bases.append(len(messages) // MESSAGE.itemsize)
            messages += block.messages
            self._postings.append(block.postings)
        self.messages = np.frombuffer(messages, MESSAGE)
        self._bases = np.array(bases, np.intp)
        # These have a row for each block and a column for each term.
        self._bounds = np.array(bounds, np.intp).reshape(-1, len(wanted), 2)
        self._counts = self._bounds[..., 1] - self._bounds[..., 0]
        self._totals = self._counts.sum(axis=0)

    def count(self, term: str) -> int:
        return int(self._totals[self._columns[term]])

    def of(self, term: str) -> Numbers:
        """The message's number for each occurrence of `term`."""
        column = self._columns[term]
        blocks = zip(self._postings, self._bounds[:, column].tolist(), strict=True)
        within_blocks = b"".join([postings[first:end] for postings, (first, end) in blocks])
        numbers = np.repeat(self._bases, self._counts[:, column])
        numbers += np.frombuffer(within_blocks, np.uint8)
        return numbers


def best_positions(blocks: Iterable[Block], search: Search) -> Iterator[int]:
    """The positions of the messages that match, the best first. Of equals, the newest."""
    text = clipped_query(search.text)
    terms = _query_terms(text)
    names = [name_term(term) for term in terms if not term.endswith(PREFIX_MARK)]
    asker = speaker_term(search.name or "")
    postings = Postings(blocks, [*terms, *names, asker])
    if not len(postings.messages):
        return
    named = [name for name in names if postings.count(name)]

    def weight(term: str) -> float:
        if name_term(term) in named:
            return _NAME_WEIGHT
        return _PREFIX_WEIGHT if term.endswith(PREFIX_MARK) else 1

    bounds = times_named(text, clock.now().astimezone(clock.zone(search.timezone)))
    on_day = np.flatnonzero(np.searchsorted(bounds, postings.messages["time"], "right") % 2)
    informative = (term for term in terms if term not in _SMALL_TALK)
    if search.for_recall and not (on_day.size or any(map(postings.count, informative))):
        return
    scores = bm25(postings, {term: weight(term) for term in terms}, _CONTEXT)
    scores[on_day] += _DATE_WEIGHT * _idf(len(scores), on_day.size)
    if named:
        scores[np.concatenate([postings.of(name) for name in named])] *= _NAMED_SPEAKER_BOOST
    else:
        scores[postings.of(asker)] *= _ASKER_BOOST
    for number in _best_first(scores):
        yield int(postings.messages["position"][number])


def best_passages(
    blocks: Iterable[Block], text: str, similar: tuple[Numbers, Scores] | None
) -> Iterator[int]:
    """The positions of the passages that match, the best first.

    `similar` has some passages' positions, and the cosine of each with the query.
    """
    if not (
        terms := [term for term in _query_terms(clipped_query(text)) if term not in _SMALL_TALK]
    ):
        return
    postings = Postings(blocks, terms)
    if not (positions := postings.messages["position"]).size:
        return
    weights = {term: _PREFIX_WEIGHT if term.endswith(PREFIX_MARK) else 1 for term in terms}
    scores = bm25(postings, weights, _PASSAGE_CONTEXT)
    if similar:
        # A passage that matches few of the words must not count as much as one that has them all.
        matched = sum(weight for term, weight in weights.items() if postings.count(term))
        scores *= _WORDS_WEIGHT * matched / sum(weights.values()) / (scores.max() or 1)
        known, cosines = similar
        lead = np.maximum(cosines - cosines.mean(), 0) + 1e-6
        scores[positions.searchsorted(known)] += lead / lead.max()
    for number in _best_first(scores):
        yield int(positions[number])


def bm25(postings: Postings, weights: Mapping[str, float], context: Sequence[float]) -> Scores:
    """Each message's score for the rarest of these terms. With `context=[1]` it is plain BM25."""
    total = len(postings.messages)
    lengths = postings.messages["length"].astype(np.float32)
    shares = 1 / (_K1 * (1 - _B + _B * lengths / (lengths.mean() or 1)))
    kernel = np.array(context, np.float32)
    scores = np.zeros(total, np.float32)
    for term in _rarest(postings, weights):
        numbers = postings.of(term)
        own = np.zeros(total, np.float32)
        np.add.at(own, numbers, shares.take(numbers))
        idf = _idf(total, int(np.count_nonzero(own > 0)))
        frequency = np.convolve(own, kernel)[len(kernel) // 2 :][:total]
        # In place, since new arrays of this size cost more than the arithmetic.
        frequency /= np.add(frequency, 1, out=own)
        frequency *= weights[term] * idf * (_K1 + 1)
        scores += frequency
    return scores


def _rarest(postings: Postings, terms: Iterable[str]) -> Iterator[str]:
    """The terms that say most, as many as can be scored quickly."""
    occurrences = 0
    for term in sorted(filter(postings.count, terms), key=postings.count)[:_MAX_SCORED_TERMS]:
        yield term
        occurrences += postings.count(term)
        if occurrences > _MAX_SCORED_OCCURRENCES:
            return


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
