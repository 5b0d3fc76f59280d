"""The work for one value does not grow faster than its size, on any API."""

import json
import re

from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import ValidationError

from sessions.config.settings import Settings
from sessions.errors import SessionsError
from sessions.params.validation import whole_characters
from sessions.tokenizer import ESCAPE_MARK, AddedToken, Tokenizer
from sessions.web.http.json_body import _marks_outside_strings
from tests.support.bodies import every_field

BAD_ENTRIES = [[True] * 50, [[]] * 50, [{"a": 1}] * 50, {str(n): [] for n in range(15)}]


def test_validation_stops_at_the_first_bad_entry_of_every_field():
    lists_seen = 0
    for model, name in every_field():
        for value in [*BAD_ENTRIES, {str(n): [] for n in range(50)}]:
            try:
                model.model_validate({name: value}, context=Settings())
            except ValidationError as error:
                assert error.error_count() < 20, (model, name)
                lists_seen += any(len(each["loc"]) > 1 for each in error.errors())
            except SessionsError:
                pass
    assert lists_seen > 10


PARTS = ["\\\\", '\\"', "u", "d83d", "\\ud83d", "\\uDE42", "\\u0041", "\ud83d!", "!\ude42", "é🙂"]


@given(st.lists(st.sampled_from(PARTS)))
@example(["\\\\", "u", "d83d", "\\uDE42"])
@example(["\\ud83d", "\\\\", "\\uDE42"])
def test_mending_json_text_equals_mending_its_value(parts):
    text = '"{}"'.format("".join(parts))
    expected = re.sub("[\ud800-\udfff]", "\ufffd", json.loads(text))
    assert json.loads(whole_characters(text)) == expected


TEXTS = st.text('"\\[{,é', max_size=4)
VALUES = st.recursive(
    TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner)
)


def item_count(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(item_count, value.values()))
    return 1 + sum(map(item_count, value)) if isinstance(value, list) else isinstance(value, str)


@given(VALUES, st.booleans())
def test_items_are_counted_as_a_parser_would(value, ensure_ascii):
    marks = _marks_outside_strings(json.dumps(value, ensure_ascii=ensure_ascii))
    assert len(marks.replace(b",", b"")) == item_count(value)


class _Tags(Tokenizer):
    def _tokenize(self, text, place):
        return []


@given(st.lists(st.sampled_from(["<", "[", "a", ">", "<think>", "<a[a>", "<a<", ESCAPE_MARK])))
def test_escaping_marks_each_opener_that_starts_no_harmless_token(parts):
    added = [AddedToken(0, "<s>", True), AddedToken(1, "[s]", True)]
    added += [AddedToken(2, "<a[a>", False), AddedToken(3, "<a<", False)]
    absent = dict.fromkeys(["bos", "eos", "wants_bos", "chat_template", "trained_context"])
    tokenizer = _Tags(pieces=[b"a"], added=added, end_tokens=[], **absent)
    text = "".join(parts)
    expected = re.sub(r"(?!<think>|<a\[a>|<a<)([<[])", rf"\1{ESCAPE_MARK}", text)
    assert tokenizer.escape(text) == expected
