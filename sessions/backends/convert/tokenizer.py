"""Converts a checkpoint's tokenizer, special tokens and chat template to GGUF metadata."""

from pathlib import Path

from gguf import TokenType

from sessions.backends.convert import pipelines
from sessions.backends.convert.writer import Metadata
from sessions.backends.llama_cpp.tokenizer import (
    ADDED_TOKENS_KEY,
    END_TOKENS_KEY,
    HAS_BOS_KEY,
    TOOL_TEMPLATE_KEY,
)
from sessions.model_files.checkpoint.files import Json, UnsupportedFeature
from sessions.model_files.checkpoint.tokenizer_files import PLAIN_CLASSES, TokenizerFiles
from sessions.model_files.recommended import GGUF_KEYS

_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_NEVER_MERGED = -1e9


class SourceTokenizer:
    """A checkpoint's tokenizer, with its GGUF keys in `metadata`."""

    def __init__(self, folder: Path, config: Json, size: int) -> None:
        """`size` is the number of rows in the embedding table."""
        self._source = source = TokenizerFiles(folder, config)
        _check_settings(source.settings)
        spec = source.spec
        self.metadata = pipelines.recognise(spec)
        self.reference = source.tokenizer
        """The original tokenizer, which the converted one must agree with."""

        sentencepiece = self.metadata["tokenizer.ggml.model"] == "llama"
        tokens, types = self._tokens_and_types(size, sentencepiece)
        self.metadata |= {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
        merges = [m.split(" ") if isinstance(m, str) else m for m in spec["model"]["merges"]]
        if sentencepiece:
            self.metadata["tokenizer.ggml.scores"] = _scores(tokens, merges)
        else:
            self.metadata["tokenizer.ggml.merges"] = [" ".join(pair) for pair in merges]
        self.metadata |= self._eos_metadata(size) | self._bos_metadata()
        added = sorted(self.reference.get_added_tokens_decoder())
        self.metadata[ADDED_TOKENS_KEY] = " ".join(map(str, added))
        if source.chat_template:
            self.metadata["tokenizer.chat_template"] = source.chat_template
        if source.tool_template:
            self.metadata[TOOL_TEMPLATE_KEY] = source.tool_template
        self.metadata |= {GGUF_KEYS[name]: value for name, value in source.recommended.items()}
        if suppressed := [token for token in source.suppressed if 0 <= token < size]:
            self.metadata["tokenizer.ggml.suppress_tokens"] = suppressed
        if (unknown := source.special("unk_token")) is not None:
            self.metadata["tokenizer.ggml.unknown_token_id"] = unknown

    def _tokens_and_types(self, size: int, sentencepiece: bool) -> tuple[list[str], list[int]]:
        ids = self.reference.get_vocab()
        texts = {token: text for text, token in ids.items()}
        if max(texts) >= size:
            raise UnsupportedFeature(
                f"its tokenizer has the id {max(texts)}, and the model {size} tokens"
            )
        if len(texts) != len(ids) or any("\0" in text for text in ids):
            raise UnsupportedFeature(
                "its tokenizer has tokens that share an id or hold a null character"
            )
        if sentencepiece and not ids.keys() >= _BYTE_TOKENS:
            raise UnsupportedFeature("its tokenizer lacks some of the 256 byte tokens")
        added = self.reference.get_added_tokens_decoder()

        def kind(token: int) -> TokenType:
            if token not in texts:
                return TokenType.UNUSED
            if sentencepiece and texts[token] in _BYTE_TOKENS:
                return TokenType.BYTE
            if token in added:
                return TokenType.CONTROL if added[token].special else TokenType.USER_DEFINED
            return TokenType.NORMAL

        tokens = [texts.get(token, f"[padding row {token}]") for token in range(size)]
        if len(set(tokens)) != size:  # llama.cpp would abort.
            raise UnsupportedFeature("its tokenizer has two tokens with the same text")
        return tokens, [int(kind(token)) for token in range(size)]

    def _bos_metadata(self) -> Metadata:
        bos, leading = self._source.special("bos_token"), self._source.leading_tokens()
        if leading not in ([], [bos]):
            raise UnsupportedFeature(
                "its tokenizer starts each text with something other than its BOS"
            )
        return {
            "tokenizer.ggml.add_bos_token": bool(leading),
            # An EOS would end the prompt that is to be continued.
            "tokenizer.ggml.add_eos_token": False,
            **({HAS_BOS_KEY: False} if bos is None else {"tokenizer.ggml.bos_token_id": bos}),
        }

    def _eos_metadata(self, size: int) -> Metadata:
        ends = [end for end in self._source.ends if end < size]
        if not ends:
            raise UnsupportedFeature("it names no end token")
        # GGUF has keys for only three end tokens. Our own key lists all of them.
        keys = (f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom"))
        return dict(zip(keys, ends, strict=False)) | {END_TOKENS_KEY: " ".join(map(str, ends))}


def _check_settings(settings: Json) -> None:
    name = settings["tokenizer_class"]
    if settings.get("auto_map"):
        raise UnsupportedFeature("its tokenizer brings its own code (auto_map)")
    if name not in PLAIN_CLASSES:
        raise UnsupportedFeature(f"its tokenizer class is {name}")
    if settings.get("split_special_tokens"):
        raise UnsupportedFeature("its tokenizer uses split_special_tokens")
    if name in ("GPT2Tokenizer", "Qwen2Tokenizer") and settings.get("add_prefix_space"):
        raise UnsupportedFeature("its byte-level tokenizer uses add_prefix_space")


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """SentencePiece scores from BPE merges. llama.cpp merges the best-scored token first."""
    scores: dict[str, float] = {}
    for rank, pair in enumerate(merges):
        scores.setdefault("".join(pair), -float(rank))
    return [scores.get(token, _NEVER_MERGED) for token in tokens]
