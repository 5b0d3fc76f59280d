from hypothesis import given
from hypothesis import strategies as st

from sessions.engine.stops import Detokenizer, StopGate
from tests.support.scripted import IM_END, IM_START, ByteTokenizer

TOKENIZER = ByteTokenizer()
FEW_LETTERS = "ab\n猫"


def first_stop(text, stops):
    """The plain definition: read on until the text ends in a stop string."""
    for end in range(len(text) + 1):
        if hits := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            stop = max(hits, key=len)
            return text[: end - len(stop)], stop
    return text, None


@given(
    st.lists(st.text(FEW_LETTERS, max_size=4), max_size=12),
    st.lists(st.text(FEW_LETTERS, max_size=5), max_size=4),
)
def test_any_split_into_pieces_stops_where_the_whole_text_would(pieces, stops):
    gate, released = StopGate(stops), ""
    for piece in pieces:
        released += gate.feed(piece)
        assert not gate.held or any(stop.startswith(gate.held) for stop in stops)
        if gate.stopped_at:
            break
    assert (released + gate.held, gate.stopped_at) == first_stop("".join(pieces), stops)


@given(st.text(), st.data())
def test_decoding_gives_whole_characters_wherever_it_is_cut_off(text, data):
    encoded = text.encode()
    cut = data.draw(st.integers(0, len(encoded)))
    detokenizer = Detokenizer(TOKENIZER, [])
    decoded = "".join(detokenizer.feed(byte) for byte in encoded[:cut])
    assert text.startswith(decoded)
    assert len(text[: len(decoded) + 1].encode()) > cut or decoded == text


@given(st.binary())
def test_bytes_that_form_no_character_never_show(data):
    detokenizer = Detokenizer(TOKENIZER, [])
    assert "".join(map(detokenizer.feed, data)) == data.decode(errors="ignore")


def test_a_control_token_has_text_only_for_a_stop_string_that_holds_it():
    detokenizer = Detokenizer(TOKENIZER, ["<|im_start|>user"])
    assert [detokenizer.feed(token) for token in (IM_END, IM_START)] == ["", "<|im_start|>"]
