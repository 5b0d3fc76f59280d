"""Checks that llama.cpp tokenises sample texts exactly as the original tokenizer does."""

import random
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer

from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer
from sessions.errors import StartError
from sessions.model_files.checkpoint.files import UnsupportedFeature

PROBES = (
    "Hello, world! It's the dog's; they'RE here, I'd've said so.",
    " one leading space",
    "   three leading spaces, two trailing  ",
    "\nA list:\n\n1. first\n  2. second\r\n\r\n\t3)  third \n \n",
    "1 22 333 4444 55555 3.14159 1,000,000 x2 2x  7 ½ ² ٣٤٥ Ⅷ",
    "def f(x):\n    if x[0] >= 10:\n        return {'a': x**2}  # note\n",
    "https://example.org/a_b?c=d&e=%20#f <b>bold</b> ... --- ?!?! ````",
    "naïve café Ångström ÉCOLE straße e\u0301 ﬁ Ａ İı",
    "Привет, мир. Γειά σου. مرحبا שלום नमस्ते สวัสดี",
    "你好，世界。こんにちは 안녕하세요",
    "🙂 👩‍👩‍👧 🇳🇴 ❤️ 𝒳 \ufffd",
    "a\u00a0b\u2003c\u200bd\u2028e\u3000f \x1b[0m ▁g Ġh",
    *(f"a{' ' * length}b" for length in (2, 3, 4, 5, 8, 13, 17, 33)),
    "a" * 70,
)
_ADDED_TOKENS_PROBED = 2000
_RANDOM_PROBES = 200
# The characters that NFC turns into ASCII.
_LOOKALIKES = str.maketrans("K;`", "\u212a\u037e\u1fef")


def check_tokenisation(gguf: Path, reference: Tokenizer) -> None:
    try:
        tokenizer = LlamaTokenizer(gguf)
    except StartError as error:
        raise UnsupportedFeature(f"llama.cpp refuses its tokenizer ({error})") from error
    for text in _probes(reference):
        if tokenizer.encode(text) != reference.encode(text, add_special_tokens=False).ids:
            raise UnsupportedFeature(f"llama.cpp would tokenise {text!r} differently")


def _probes(reference: Tokenizer) -> Iterator[str]:
    yield from PROBES
    for token in list(reference.get_added_tokens_decoder().values())[:_ADDED_TOKENS_PROBED]:
        text = token.content
        yield f"{text}a{text} b {text}\n{text}{text}  c"
        # Normalising a user's text must not make an added token of it.
        yield unicodedata.normalize("NFD", text).translate(_LOOKALIKES)
    # Random token sequences exercise merges that the fixed texts miss.
    rng = random.Random(0)
    size = reference.get_vocab_size()
    for _ in range(_RANDOM_PROBES):
        yield reference.decode([rng.randrange(size) for _ in range(12)])
