"""The tokenizer of a GGUF file."""

import ctypes
import re
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp as llama

from sessions.backends.llama_cpp import library
from sessions.errors import StartError
from sessions.model_files.recommended import GGUF_KEYS, numbers_among
from sessions.tokenizer import AddedToken, Place, Tokenizer

PREPEND_SCHEME_KEY = "tokenizer.ggml.metaspace.prepend_scheme"
NFC_KEY = "tokenizer.ggml.normalizer.nfc"  # llama.cpp itself ignores it in a BPE tokenizer.
# Keys that our converter adds. GGUF holds only three end tokens. llama.cpp invents a missing BOS,
# and takes some ordinary tokens for special ones by their text, such as Qwen's `</s>`.
ADDED_TOKENS_KEY = "sessions.added_token_ids"
END_TOKENS_KEY = "sessions.end_token_ids"
HAS_BOS_KEY = "sessions.has_bos_token"

TOOL_TEMPLATE_KEY = "tokenizer.chat_template.tool_use"

_CONTROL = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
_ADDED = _CONTROL | llama.LLAMA_TOKEN_ATTR_USER_DEFINED

# Some pre-tokenizers recurse once per character of a word, and a long one overflows the stack.
_LONGEST_WORD = 4096
_OVERLONG_WORD = re.compile(rf"(?<!\S)\S{{{_LONGEST_WORD},}}|(?<!\s)\s{{{_LONGEST_WORD},}}")


class LlamaTokenizer(Tokenizer):
    """A `Tokenizer` that runs on llama.cpp.

    It owns `model`, the loaded file, which is freed when the tokenizer is garbage-collected.
    """

    def __init__(self, path: Path, params: llama.llama_model_params | None = None) -> None:
        """Without `params`, no weights are loaded."""
        if params is None:
            params = llama.llama_model_default_params()
            params.vocab_only = True
        self.model = model = library.open_model(path, params)
        weakref.finalize(self, llama.llama_model_free, model).atexit = False
        vocab: Any = llama.llama_model_get_vocab(model)
        self._vocab = vocab
        kind = llama.llama_vocab_type(vocab)
        if kind == llama.LLAMA_VOCAB_TYPE_NONE:
            raise StartError(f"{path} has no tokenizer. Use the GGUF file of a language model.")

        sentencepiece = kind in (llama.LLAMA_VOCAB_TYPE_SPM, llama.LLAMA_VOCAB_TYPE_UGM)
        self._scheme = library.metadata(model, PREPEND_SCHEME_KEY)
        self._adds_space = (
            sentencepiece
            and library.metadata(model, library.SPACE_PREFIX_KEY) != "false"
            and self._scheme != "never"
        )
        self._composes = library.metadata(model, NFC_KEY) == "true"
        ids = range(llama.llama_vocab_n_tokens(vocab))
        bos, eos = llama.llama_vocab_bos(vocab), llama.llama_vocab_eos(vocab)
        has_bos = bos in ids and library.metadata(model, HAS_BOS_KEY) != "false"
        may_be_special = _stated_ids(model, ADDED_TOKENS_KEY, ids) or ids
        ends = [token for token in may_be_special if llama.llama_vocab_is_eog(vocab, token)]
        super().__init__(
            pieces=_pieces(vocab, ids),
            added=_added_tokens(vocab, may_be_special),
            end_tokens=[*ends, *_stated_ids(model, END_TOKENS_KEY, ids)],
            bos=bos if has_bos else None,
            eos=eos if eos in ids else None,
            wants_bos=llama.llama_vocab_get_add_bos(vocab),
            chat_template=library.metadata(model, "tokenizer.chat_template"),
            trained_context=int(library.architecture_number(model, "context_length") or 0),
            tool_template=library.metadata(model, TOOL_TEMPLATE_KEY),
            recommended=numbers_among(
                {name: library.metadata(model, key) for name, key in GGUF_KEYS.items()}
            ),
            suppressed=_suppressed_tokens(vocab),
        )

    def _tokenize(self, text: str, place: Place) -> Sequence[int]:
        if self._composes and not text.isascii():
            text = _to_nfc(text)
        if text and self._needs_space(text, place):
            text = " " + text
        tokens: list[int] = []
        for part in safe_parts(text):
            data = part.encode()
            capacity = 3 * len(data) + 1  # A space can become the three bytes of "▁".
            buffer = (llama.llama_token * capacity)()
            count = llama.llama_tokenize(
                self._vocab, data, len(data), buffer, capacity, False, False
            )
            tokens += buffer[:count]
        return tokens

    def _needs_space(self, text: str, place: Place) -> bool:
        if not self._adds_space or place is Place.AFTER_TEXT:
            return False
        if self._scheme is None:
            return True
        # With a prepend scheme, follow transformers' rule, which llama.cpp does not implement.
        return not text.startswith((" ", "▁")) and (self._scheme != "first" or place is Place.START)


def safe_parts(text: str) -> list[str]:
    """Cut the text inside each word that is too long for llama.cpp's tokenizer."""
    cuts = [0]
    if len(text) > _LONGEST_WORD:
        for word in _OVERLONG_WORD.finditer(text):
            cuts += range(word.start() + _LONGEST_WORD, word.end(), _LONGEST_WORD)
    return [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)]


def _stated_ids(model: Any, key: str, valid: range) -> list[int]:
    words = (library.metadata(model, key) or "").split()
    return [int(word) for word in words if word.isdecimal() and int(word) in valid]


def _suppressed_tokens(vocab: Any) -> list[int]:
    count = ctypes.c_int32()
    tokens: Any = llama.llama_vocab_get_suppress_tokens(vocab, ctypes.pointer(count))
    return [tokens[at] for at in range(count.value)]


def _to_nfc(text: str) -> str:
    """Normalise with the original tokenizer's Unicode tables, which are older than Python's."""
    from tokenizers.normalizers import NFC

    return str(NFC().normalize_str(text))


def _pieces(vocab: Any, ids: range) -> list[bytes]:
    buffer = ctypes.create_string_buffer(256)
    pieces = []
    for token in ids:
        while (size := llama.llama_token_to_piece(vocab, token, buffer, len(buffer), 0, True)) < 0:
            buffer = ctypes.create_string_buffer(-size)
        pieces.append(buffer.raw[:size])
    return pieces


def _added_tokens(vocab: Any, ids: Sequence[int]) -> list[AddedToken]:
    return [
        AddedToken(
            token,
            llama.llama_vocab_get_text(vocab, token).decode(errors="replace"),
            control=bool(attributes & _CONTROL),
            strips_left=bool(attributes & llama.LLAMA_TOKEN_ATTR_LSTRIP),
            strips_right=bool(attributes & llama.LLAMA_TOKEN_ATTR_RSTRIP),
        )
        for token in ids
        if (attributes := llama.llama_vocab_get_attr(vocab, token)) & _ADDED
    ]
