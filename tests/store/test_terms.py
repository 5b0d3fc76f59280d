from datetime import date

import pytest

from sessions.store.search.named_days import days_named
from sessions.store.search.terms import clipped_query, terms_of


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Painted cats", "painting CAT"),
        ("ＣＡＴ１", "cat1"),
        ("ｶﾞｽ", "ガス"),
        ("Straße", "STRASSE"),
        ("canción", "cancio\u0301nes"),
        ("Ёлка", "елку"),
        ("кошкой", "КОШКИ"),
        ("बिल्ली", "बिल्लियों"),
        ("القِطَّة", "قطتي"),
        ("Ann’s co\xadop", "ann coop"),
    ],
)
def test_forms_of_a_word_have_the_same_terms(one, other):
    assert terms_of(one) == terms_of(other) != []


@pytest.mark.parametrize(("one", "other"), [("ガス", "カス"), ("दिल", "दाल"), ("12345", "12346")])
def test_different_words_share_no_term(one, other):
    assert set(terms_of(one)).isdisjoint(terms_of(other))


@pytest.mark.parametrize(
    "text",
    [
        *("", " \0?!", "hi", "OK, thanks!", "Don't you?", "Hallo, danke", "¡Hola! ¿Cómo?"),
        *("Привет, спасибо", "你好，谢谢你", "ありがとうございます", "안녕하세요", "ขอบคุณครับ"),
        *("नमस्ते", "شكراً"),
    ],
)
def test_common_words_have_no_terms(text):
    assert terms_of(text) == []


def test_a_word_that_is_common_only_in_another_language_is_kept():
    assert all(terms_of(word) for word in ("die", "war", "hat", "son", "pan"))


def test_scripts_are_separated_without_spaces():
    assert {"cat", "猫", "タマ"} <= set(terms_of("Catsで猫のタマ"))


def test_every_character_gives_terms_that_can_be_encoded():
    text = " ".join(map(chr, range(0, 0x11000, 3)))
    assert "".join(terms_of(text)).encode()


def test_a_long_query_keeps_its_start_and_end():
    clipped = clipped_query("first " + "middle " * 100_000 + "last")
    assert clipped.startswith("first") and clipped.endswith("last") and len(clipped) < 3000


@pytest.mark.parametrize(
    ("text", "first", "count"),
    [
        ("on 8 May, 2023", "2023-05-08", 1),
        ("May 8th 2023?", "2023-05-08", 1),
        ("2023-05-08", "2023-05-08", 1),
        ("在2023年5月8日", "2023-05-08", 1),
        ("2023년 5월", "2023-05-01", 31),
        ("in Feb 2024", "2024-02-01", 29),
        ("the 8th of May", "1994-05-08", 31),
        ("in June", "1994-06-01", 31 * 30),
    ],
)
def test_days_are_found(text, first, count):
    days = days_named(text, date(2024, 1, 1).toordinal())
    assert (date.fromordinal(days[0]).isoformat(), len(days)) == (first, count)


@pytest.mark.parametrize(
    "text", ["You may march", "30 Feb", "2023-13-01", "0000-01-01", "99月", "3 mayors", "0 May"]
)
def test_other_text_names_no_day(text):
    assert days_named(text, date(2024, 1, 1).toordinal()) == []
