"""The search's scan and its time limit. The routes' tests cover what matches."""

import random
import sqlite3
from contextlib import closing

import pytest

from sessions.errors import InvalidRequest
from sessions.store.search import listing

WORDS = ["Café", "cafe", "don't", "don", "T", "a_b", "a-b", "МИР", "мир,", "x1", "naïve", "b"]


def all_pages(store, words, count):
    """Follows the cursor as a client does. Returns the matches and the number of pages."""
    found, cursor, pages = [], None, 0
    while True:
        page, cursor = store.matching("default", count, cursor, words)
        found += page
        pages += 1
        if len(page) == count:
            cursor = page[-1].conversation.updated, page[-1].conversation.id
        if cursor is None:
            return found, pages


def test_it_finds_what_fts5_finds(store):
    rng = random.Random(0)
    with closing(sqlite3.connect(":memory:")) as oracle:
        oracle.execute("CREATE VIRTUAL TABLE t USING fts5 (text, uuid UNINDEXED)")
        for n in range(40):
            lines = [" ".join(rng.sample(WORDS, 3)) for _ in range(2)]
            store.fill(str(n), lines)
            store.fill(str(n), [" ".join(WORDS)], owner="another")
            oracle.executemany("INSERT INTO t VALUES (?, ?)", [(line, n) for line in lines])
        for _ in range(60):
            words = rng.sample(WORDS, rng.choice([1, 2]))
            phrases = " ".join(f'"{word}"' for word in words)
            expected = oracle.execute("SELECT DISTINCT uuid FROM t(?) ORDER BY 1 DESC", (phrases,))
            found, _ = all_pages(store, " ".join(words), 7)
            assert [(int(each.conversation.uuid),) for each in found] == expected.fetchall()


def test_a_page_that_runs_out_of_time_is_resumed_where_it_ended(store, monkeypatch):
    for n in range(9):
        store.fill(str(n), ["other" if n % 3 else "wanted"])
    clock = iter(range(0, 10**6, 100))
    monkeypatch.setattr(listing, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    found, pages = all_pages(store, "wanted", 100)
    assert [each.conversation.uuid for each in found] == ["6", "3", "0"] and pages >= 9


def test_a_scan_of_one_conversation_is_interrupted(store, monkeypatch):
    present = [f"w{n}" for n in range(200)]
    store.fill("slow", ["filler " * 1000 + " ".join(present)] * 500)
    with monkeypatch.context() as patch, pytest.raises(InvalidRequest, match="took over"):
        patch.setattr(listing, "_SECONDS_PER_PAGE", 0.01)
        store.matching("default", 1, None, " ".join([*present, "absent"]))
    assert store.matching("default", 1, None, "w7").found


def test_the_work_does_not_grow_with_another_keys_messages(store):
    def steps():
        counted = []
        with store._file.reading() as db:
            db.conn.set_progress_handler(lambda: counted.append(1), 1)
            listing.search(db, "default", 10, ("~", 0), ["shared"])
            db.conn.set_progress_handler(None, 1)
        return len(counted)

    store.fill("mine", ["shared"])
    alone = steps()
    store.fill("theirs", ["shared"] * 2000, owner="another")
    assert steps() < alone + 20


@pytest.mark.parametrize(
    "word, same, others",
    [
        ("दिन", "दिन", "दान दीन"),
        ("கல்", "கல்", "கால் கலை"),
        ("ไม้", "ต้นไม้ใหญ่", "ไม่"),
        ("がき", "わがきみ", "かき"),
        ("ガス", "ｶﾞｽ", "カス"),
        ("мой", "МОЙ", "мои"),
        ("שלום", "שָׁלוֹם", "ש ל ו ם"),
        ("كتب", "كَتَبَ", "ك ت ب"),
        ("한국", "\u1112\u1161\u11ab\u1100\u116e\u11a8", "항구"),
        ("strasse", "Straße", "stras se"),
        ("cafe", "ＣＡＦＥ\u0301", "caf e"),
    ],
)
def test_a_word_finds_its_other_spellings_and_no_other_word(store, word, same, others):
    store.fill("same", [f"Look: {same}!"])
    store.fill("others", [f"Look: {others}!"])
    assert [each.conversation.uuid for each in all_pages(store, word, 9)[0]] == ["same"]


@pytest.mark.parametrize("word, said", [("दिन", "दिन"), ("cafe", "CAFE\u0301"), ("🙂", "🙂")])
def test_the_excerpt_shows_the_match(store, word, said):
    store.fill("a", ["दान cafeteria " * 50 + said])
    assert all_pages(store, word, 9)[0][0].excerpt.endswith(said)
