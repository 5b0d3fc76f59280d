from hypothesis import given
from hypothesis import strategies as st

from sessions.engine.kv_cache.prefix_index import (
    KEY_LENGTH,
    CacheEntry,
    PrefixIndex,
    shared_tokens,
    spell,
)

LABELS = st.builds(
    lambda key, tokens: key * KEY_LENGTH + spell(tokens),
    st.sampled_from("ab"),
    st.lists(st.sampled_from([0, 1, 0xD83D, 0xDE00, 262_143]), min_size=1, max_size=6),
)


@given(st.lists(LABELS, max_size=30), LABELS)
def test_the_nearest_entries_hold_the_best_match_and_the_longest_whole_prefix(labels, label):
    index = PrefixIndex(cap=100)
    for each in labels:
        index.add(CacheEntry(each, 1))
    nearest = [entry.label for entry in index.nearest(label)]
    for each in labels:
        same = max(n for n in range(len(each) + 1) if each[:n] == label[:n])
        assert shared_tokens(each, label) == max(same - KEY_LENGTH, 0)

    def best(among):
        whole = (len(each) for each in among if label.startswith(each))
        return max((shared_tokens(e, label) for e in among), default=0), max(whole, default=0)

    assert best(nearest) == best(labels)


def test_each_token_is_one_character_even_among_the_surrogates():
    tokens = [0, 0xD83D, 0xDE00, 262_143]
    assert [*map(ord, spell(tokens))] == tokens
