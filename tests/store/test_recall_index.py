import random
import sqlite3
from contextlib import closing

import pytest

from sessions.records import ConversationId, Message
from sessions.store.message_rows import MAX_POSITION, MIN_POSITION
from sessions.store.search import ranking, recall_blocks, recall_index
from sessions.store.search.ranking import Search
from sessions.store.search.recall_blocks import hashes_of
from sessions.store.search.terms import terms_of
from sessions.store.sqlite import database
from tests.support.database import folder_bytes, query

WORDS = ["cat", "dog", "fox", "owl", "river", "garden", "letter", "window", "bridge", "猫", "кот"]
FILLER = ["Some filler."] * 5


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(recall_blocks, "_BLOCK_MESSAGES", 4)


def ranked(store, name, text, speaker=None, start=MIN_POSITION, end=MAX_POSITION):
    with store.history(name) as history:
        row_id = history.conversation.id
        return list(recall_index.ranked(history._db, row_id, start, end, Search(text, speaker)))


def best(store, lines, text, speaker=None):
    """The best match among `lines`, which are too far apart to affect each other."""
    name = store.fill("a", [each for line in lines for each in (line, *FILLER)])
    return ranked(store, name, text, speaker)[0].content


def blocks(store):
    return query(store.path, "SELECT start_position, end_position FROM recall_blocks ORDER BY 1")


def sentence(rng):
    return " ".join(rng.choices(WORDS, range(1, len(WORDS) + 1), k=rng.randrange(7)))


def test_plain_scores_are_those_of_fts5(store):
    rng = random.Random(0)
    lines = [sentence(rng) for _ in range(200)]
    store.index_for_recall(name := store.fill("a", lines))

    def spelled(text):
        return [f"t{each}" for each in hashes_of(terms_of(text))]

    with closing(sqlite3.connect(":memory:")) as oracle, store.history(name) as history:
        oracle.execute("CREATE VIRTUAL TABLE lines USING fts5 (text)")
        rows = [(" ".join(spelled(line)),) for line in lines[10:190]]
        oracle.executemany("INSERT INTO lines VALUES (?)", rows)
        for text in ("cat", "dog river", "owl bridges 猫 unknown"):
            sql = "SELECT rowid - 1, -bm25(lines) FROM lines WHERE lines MATCH ?"
            expected = dict(oracle.execute(sql, (" OR ".join(spelled(text)),)))
            stored = recall_blocks.read(history._db, history.conversation.id, 10, 190)
            postings = ranking.Postings(stored, terms_of(text))
            scores = ranking.bm25(postings, dict.fromkeys(terms_of(text), 1), [1])
            found = {number: score for number, score in enumerate(scores) if score}
            assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("fact", "other", "text"),
    [
        ("We adopted two cats.", "We sold the car.", "What is my cat called?"),
        ("Ich füttere die Katzen.", "Ich fahre das Auto.", "Wie heißt meine Katze?"),
        ("Tengo dos perras.", "Tengo un coche.", "¿Cómo se llama mi perro?"),
        ("Я купил кошку.", "Я купил машину.", "Как зовут моих кошек? А кошка?"),
        ("我养了一只猫。", "我买了一辆车。", "我的猫叫什么？"),
        ("うちの猫はタマです。", "うちの車は赤です。", "私の猫の名前は？"),
        ("우리 개는 바둑이야.", "우리 차는 빨개.", "내 개가 뭐야?"),
        ("ฉันเลี้ยงแมวสีส้ม", "ฉันขับรถสีแดง", "แมวของฉันชื่ออะไร"),
        ("मेरे पास दो बिल्लियाँ हैं।", "मेरे पास गाड़ी है।", "मेरी बिल्ली का नाम क्या है?"),
        ("اشتريت القطة أمس", "اشتريت السيارة أمس", "ما اسم قطتي؟"),
    ],
)
def test_a_fact_is_found_in_many_languages(store, fact, other, text):
    assert best(store, [other, fact, other], text) == fact


def test_common_or_unknown_words_find_nothing(store):
    name = store.fill("a", ["Hi!", "Ok, thanks.", "My cat is Tom.", ""])
    for text in ("hi", "ok thanks", "", "quokka", '" OR * \0'):
        assert ranked(store, name, text) == []
    assert ranked(store, name, "cat", start=50) == []


def test_the_only_message_of_a_range_is_found_whole(store):
    name = store.fill("a", [Message("user", "NUL \0 and a cat", metadata={"a": 1})])
    assert ranked(store, name, "cat") == store.messages(name)


def test_an_answer_is_found_by_the_words_of_its_question(store):
    name = store.fill("a", [*FILLER, "What is your cat called?", "Tom.", *FILLER])
    assert [m.position for m in ranked(store, name, "cat")][:2] == [5, 6]


def test_the_newest_of_equal_matches_comes_first(store):
    assert best(store, ["Cat: Tom", "Cat: Max"], "cat") == "Cat: Max"


def test_weak_matches_are_left_out(store):
    name = store.fill("a", ["quokka", *FILLER, *["cat", "dog"] * 20])
    found = [message.content for message in ranked(store, name, "quokka cat")]
    assert found[0] == "quokka" and "cat" not in found


def test_a_named_speaker_is_preferred_and_otherwise_the_asker(store):
    lines = [Message("user", "My cat is Tom", "Ann Lee"), Message("user", "My cat is Max", "Bob")]
    assert best(store, lines, "my cat?", "Ann Lee") == "My cat is Tom"
    assert best(store, lines, "my cat?", "Bob") == "My cat is Max"
    assert best(store, lines, "Ann's cat?", "Bob") == "My cat is Tom"


def test_a_named_day_is_preferred(store):
    lines = [
        Message("user", f"We ate {food}", created=f"2023-05-0{day}T12:00:00.000000Z")
        for day, food in enumerate(["soup", "rice", "fish"], 1)
    ]
    assert best(store, lines, "What was it on 2 May?") == "We ate rice"


def test_many_matches_come_in_order(store, monkeypatch):
    rng = random.Random(0)
    name = store.fill("a", [sentence(rng) for _ in range(100)])
    expected = ranked(store, name, "dog fox")
    monkeypatch.setattr(ranking, "_FIRST_SORTED", 5)
    assert ranked(store, name, "dog fox") == expected and len(expected) > 5


def test_a_huge_message_is_found_by_its_start_also_with_a_huge_query(store):
    name = store.fill("a", ["quokka " + "é" * 200_000 + " wombat", *FILLER])
    store.index_for_recall(name)
    assert blocks(store)[0][1] == 1
    text = " ".join(f"w{number}" for number in range(50_000))
    assert ranked(store, name, f"{text} quokka")[0].position == 0
    assert ranked(store, name, "wombat") == []


def test_a_full_block_numbers_all_its_messages(store, monkeypatch):
    monkeypatch.undo()
    store.index_for_recall(name := store.fill("a", [f"w{number}" for number in range(600)]))
    assert len(blocks(store)) == 2
    for number in (0, 255, 256, 511, 599):
        assert ranked(store, name, f"w{number}")[0].position == number


def test_a_block_can_have_more_postings_than_two_bytes_count(store, monkeypatch):
    monkeypatch.setattr(recall_blocks, "_BLOCK_BYTES", 2**20)
    store.index_for_recall(name := store.fill("a", ["c " * 30_000] * 3 + WORDS))
    for start in (0, 2):
        assert ranked(store, name, "cat", start=start)[0].content == "cat"


@pytest.mark.parametrize("seed", range(3))
def test_results_depend_only_on_the_messages_in_the_range(store, monkeypatch, seed):
    rng = random.Random(seed)

    def messages(count):
        return [Message("user", sentence(rng), rng.choice(["Ann", None])) for _ in range(count)]

    def change(editor):
        present = editor.page(None, -1)
        some = rng.choice(present)
        match rng.randrange(6):
            case 0:
                editor.append(messages(rng.randrange(9)))
            case 1:
                editor.append(messages(2), editor.next_position() + 2**48)
            case 2:
                editor.append(messages(2), present[0].position - 5)
            case 3:
                editor.edit(some.id, {"content": sentence(rng)})
            case 4:
                editor.remove(editor.page(some.position, rng.randint(1, 5)))
            case 5 if some.position + 1 not in [message.position for message in present]:
                editor.append(messages(1), some.position + 1)

    name = store.fill("a", messages(50))
    store.index_for_recall(store.fill("a", messages(50), owner="other"))
    for _ in range(30):
        if rng.random() < 0.7:
            store.index_for_recall(name)
        store.change(name, change, None)
        present = store.messages(name)
        start, end = sorted(message.position for message in rng.sample(present, 2))
        for arguments in [(sentence(rng), "Ann"), (sentence(rng), None, start, end)]:
            found = ranked(store, name, *arguments)
            with monkeypatch.context() as patch:
                patch.setattr(recall_blocks, "VERSION", 0)  # Hides the stored blocks.
                assert ranked(store, name, *arguments) == found
        inside = [message for message in present if start <= message.position < end]
        alone = ranked(store, store.fill("alone", inside), *arguments[:2])
        assert [m.content for m in alone] == [m.content for m in found]
        assert set(found) <= set(inside)


def test_nothing_is_stored_until_asked_and_then_only_once(store):
    name = store.fill("a", ["cat"] * 10)
    ranked(store, name, "cat")
    assert blocks(store) == []
    before = query(store.path, "SELECT * FROM conversations")
    store.index_for_recall(name)
    store._file.empty_log()
    store.index_for_recall(name)
    assert blocks(store) == [(MIN_POSITION, 4), (4, 8)] and store._file._log.size == 0
    assert query(store.path, "SELECT * FROM conversations") == before


def test_a_change_drops_only_the_block_of_its_message(store):
    store.index_for_recall(name := store.fill("a", ["cat"] * 12))
    store.change(name, lambda e: e.edit(e.page(0, 1)[0].id, {"metadata": 1}), None)
    store.change(name, lambda e: e.append([Message("user", "dog")]), None)
    store.change(name, lambda e: e.remove(e.page(4, 1)), None)
    assert blocks(store) == [(MIN_POSITION, 4), (8, 12)]
    store.index_for_recall(name)
    assert blocks(store) == [(MIN_POSITION, 4), (4, 8), (8, 12)]


def test_blocks_of_another_analyser_are_replaced(store, monkeypatch):
    store.index_for_recall(name := store.fill("a", ["cat"] * 12))
    monkeypatch.setattr(recall_blocks, "VERSION", 0)
    monkeypatch.setattr(recall_blocks, "_BLOCK_MESSAGES", 5)
    store.index_for_recall(name)
    assert query(store.path, "SELECT analyser, end_position FROM recall_blocks ORDER BY 2") == [
        (0, 5),
        (0, 10),
    ]


@pytest.mark.parametrize("removal", ["edit", "message", "conversation"])
def test_removed_text_leaves_no_block_in_the_files(store, removal):
    store.index_for_recall(name := store.fill("a", ["quokka", *FILLER]))
    [(trace,)] = query(store.path, "SELECT hashes FROM recall_blocks")
    assert hashes_of(["quokka"]).tobytes() in trace
    assert store._file.empty_log() and trace in folder_bytes(store.path.parent)
    if removal == "edit":
        store.change(name, lambda e: e.edit(e.page(0, 1)[0].id, {"content": "No."}), None)
    elif removal == "message":
        store.change(name, lambda e: e.remove(e.page(0, 1)), None)
    else:
        store.delete(name)
    assert store._file.empty_log() and trace not in folder_bytes(store.path.parent)


def test_a_block_is_not_stored_if_its_messages_changed_meanwhile(store, monkeypatch):
    name = store.fill("a", ["quokka", *["cat"] * 7])
    build = recall_blocks.build

    def build_and_edit(rows):
        store.change(name, lambda e: e.edit(e.page(0, 1)[0].id, {"content": "No."}), None)
        return build(rows)

    monkeypatch.setattr(recall_blocks, "build", build_and_edit)
    store.index_for_recall(name)
    assert blocks(store) == [(4, 8)]


def test_indexing_stops_when_asked_and_keeps_its_work(store):
    name = store.fill("a", ["cat"] * 40)
    answers = iter([False, False])
    store.index_for_recall(name, lambda: next(answers, True))
    assert len(blocks(store)) == 2


def test_indexing_a_missing_conversation_does_nothing(store):
    store.index_for_recall(ConversationId("missing"))


def test_indexing_does_not_queue_behind_another_programs_lock(store, monkeypatch):
    name = store.fill("a", ["cat", *FILLER])
    monkeypatch.setattr("sessions.store.sqlite.database._SHORT_WAIT_SECONDS", 0)
    monkeypatch.setattr(database, "_WAIT_SECONDS", 10_000)  # Waiting would time the test out.
    with closing(sqlite3.connect(store.path)) as other:
        other.execute("BEGIN IMMEDIATE")
        store.index_for_recall(name)
        assert blocks(store) == [] and ranked(store, name, "cat")


def test_a_full_disk_only_leaves_blocks_missing(store):
    name = store.fill("a", ["cat " * 8000] * 8)
    for db in store._file._idle:
        db.execute("PRAGMA max_page_count = 1")
    store.index_for_recall(name)
    assert blocks(store) == [] and len(ranked(store, name, "cat")) == 8
