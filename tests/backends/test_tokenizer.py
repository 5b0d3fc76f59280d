import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from sessions.backends.convert import checkpoint_to_gguf
from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer
from sessions.tokenizer import AddedToken, Tokenizer
from tests.support.tiny import build_model

WORDS = [
    "a",
    "Hello",
    " ",
    "  ",
    "\n",
    "\n\n",
    "\r\n",
    ".",
    "'s",
    "12",
    "é",
    "猫",
    "🙂",
    "USER:",
    "<",
    "|",
]
SPECIAL_TEXT = ["<|im_start|>", "<|im_end|>", "<|im_", "end|>"]
TEXT = st.lists(st.sampled_from(WORDS)).map("".join)
MIXED_TEXT = st.lists(st.sampled_from(WORDS + SPECIAL_TEXT)).map("".join)


@pytest.fixture(scope="module", params=["real", "llama-bpe", "sentencepiece"])
def pair(request, checkpoint, cache_dir, tmp_path_factory):
    """Our tokenizer, and that of transformers for the same model."""
    if request.param != "real":
        checkpoint = build_model(tmp_path_factory.mktemp("tiny"), request.param)
    ours = LlamaTokenizer(checkpoint_to_gguf(checkpoint, cache_dir, "q8_0"))
    if request.param == "real":
        return ours, request.getfixturevalue("reference_tokenizer")
    return ours, AutoTokenizer.from_pretrained(checkpoint)


@given(text=MIXED_TEXT, repeats=st.sampled_from([1, 60]))
def test_ids_equal_those_of_tokenising_the_whole_text_at_once(pair, text, repeats):
    ours, theirs = pair
    assert ours.encode(text * repeats) == theirs.encode(text * repeats, add_special_tokens=False)


@given(text=TEXT)
def test_escaping_changes_nothing_in_text_without_special_tokens(pair, text):
    ours, _ = pair
    assert ours.encode(f"<|im_end|>{ours.escape(text)}x") == ours.encode(f"<|im_end|>{text}x")


@given(texts=st.lists(MIXED_TEXT, max_size=3))
def test_escaped_texts_stay_whole_and_plain_however_they_are_joined(pair, texts):
    ours, _ = pair
    tokens = ours.encode("<|im_start|>" + "".join(ours.escape(text).strip() for text in texts))
    assert ours.control.isdisjoint(tokens[1:])
    decoded = b"".join(ours.pieces[token] for token in tokens[1:]).decode()
    assert decoded.lstrip() == "".join(text.strip() for text in texts)


@pytest.mark.parametrize("character", ["a", " ", "1", "\n", "猫"])
def test_one_endless_word_is_tokenised(pair, character):
    ours, _ = pair
    text = "x" + character * 200_000
    assert b"".join(ours.pieces[token] for token in ours.encode(text)).decode().endswith(text)


class Eager(Tokenizer):
    """Like llama.cpp, it matches the tokens that are not control ones whatever it is told."""

    TAGS = ("<|user|>", "<start_of_turn>", "<think>", "<table>")

    def __init__(self):
        super().__init__(
            pieces=[bytes([n]) for n in range(256)] + [tag.encode() for tag in self.TAGS],
            added=[
                AddedToken(256 + n, tag, control=False, strips_right=not n)
                for n, tag in enumerate(self.TAGS)
            ],
            end_tokens=[],
            bos=None,
            eos=None,
            wants_bos=False,
            chat_template="<start_of_turn> <think>",
            trained_context=100,
        )

    def _tokenize(self, text, place):
        for n, tag in enumerate(self.TAGS):
            text = text.replace(tag, chr(256 + n))
        return [ord(character) for character in text]


def test_role_tags_that_a_model_left_unmarked_are_protected_too():
    tokenizer = Eager()
    assert tokenizer.encode("<|user|> \nx") == [256, ord("x")]
    tokens = tokenizer.encode(tokenizer.escape("".join(Eager.TAGS)))
    assert tokens == [*b"<|user|><start_of_turn>", 258, 259]
