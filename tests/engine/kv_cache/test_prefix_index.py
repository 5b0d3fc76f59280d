from hypothesis import given
from hypothesis import strategies as st

from sessions.engine.kv_cache.checkpoints import latest
from sessions.engine.kv_cache.key import CacheKey
from sessions.engine.kv_cache.prefix_index import CacheEntry, PrefixIndex

KEYS = st.builds(
    CacheKey.of,
    st.sampled_from("ab"),
    st.lists(st.sampled_from([0, 1, 0xD83D, 0xDE00, 262_143]), min_size=1, max_size=6),
)


@given(KEYS, KEYS)
def test_the_common_prefix_counts_equal_leading_tokens_within_a_namespace(one, other):
    same = max(n for n in range(one.length + 1) if one.tokens()[:n] == other.tokens()[:n])
    assert one.common_prefix(other) == (same if one.namespace == other.namespace else 0)


@given(st.lists(KEYS, max_size=30), KEYS)
def test_the_nearest_entries_hold_the_best_match_and_the_longest_whole_prefix(keys, wanted):
    index = PrefixIndex(capacity=100)
    for key in keys:
        index.add(CacheEntry(key, 1))

    def best(among):
        shared = [key.common_prefix(wanted) for key in among]
        whole = [key.length for key in among if key.common_prefix(wanted) == key.length]
        return max(shared, default=0), max(whole, default=0)

    assert best([entry.key for entry in index.nearest(wanted)]) == best(keys)


def test_each_token_is_one_character_even_among_the_surrogates():
    tokens = [0, 0xD83D, 0xDE00, 262_143]
    assert CacheKey.of("a", tokens).tokens() == tokens


@given(st.lists(st.tuples(KEYS, st.sets(st.integers(1, 6))), max_size=30), KEYS)
def test_the_nearest_entries_hold_the_latest_usable_checkpoint(contents, wanted):
    index = PrefixIndex(capacity=100)
    entries = [
        CacheEntry(key, 1, checkpoints=[at for at in positions if at <= key.length])
        for key, positions in contents
    ]
    for entry in entries:
        index.add(entry)
    for entry in entries[::3]:
        index.remove(entry)

    def best(among):
        usable = [latest(each.checkpoints, each.key.common_prefix(wanted)) for each in among]
        return max(usable, default=0)

    assert best(index.nearest(wanted)) == best(index)
