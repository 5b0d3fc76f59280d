from sessions.store.search.block_cache import BlockCache


def test_the_blocks_used_longest_ago_make_room():
    cache = BlockCache(max_bytes=8)
    block = (b"ab", b"cd")
    for block_id in (1, 2, 2):
        cache.add(block_id, block)
    assert cache.get(1) == block
    cache.add(3, block)
    assert [cache.get(block_id) for block_id in (1, 2, 3)] == [block, None, block]
    cache.add(4, (b"far too long",))
    assert cache.get(4) is None
    cache.add(5, block)
    cache.clear()
    assert cache.get(5) is None
