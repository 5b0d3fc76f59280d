"""The tokenizer of a Hugging Face checkpoint."""

import json
import re
from collections.abc import Callable, Sequence

from tokenizers import Tokenizer as HfTokenizer

from sessions.model_files.checkpoint.files import Json
from sessions.model_files.checkpoint.tokenizer_files import TokenizerFiles, pipeline_steps
from sessions.tokenizer import AddedToken, Place, Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class CheckpointTokenizer(Tokenizer):
    """A `Tokenizer` that runs on the `tokenizers` library."""

    def __init__(self, source: TokenizerFiles, size: int, trained_context: int) -> None:
        """`size` is the width of the model's logits, which can differ from the token count."""
        tokenizer = source.tokenizer
        self._plain = {place: _plain_tokenizer(source, place) for place in Place}
        added = {i: t for i, t in tokenizer.get_added_tokens_decoder().items() if i < size}
        texts = map(tokenizer.id_to_token, range(size))
        to_bytes = _byte_reader(source)
        bos = source.special("bos_token")
        eos = source.special("eos_token")
        if leading := source.leading_tokens():
            bos = leading[0]
        super().__init__(
            pieces=[
                added[token].content.encode() if token in added else to_bytes(text or "")
                for token, text in enumerate(texts)
            ],
            added=[
                AddedToken(i, t.content, t.special, t.lstrip, t.rstrip) for i, t in added.items()
            ],
            end_tokens=(end for end in source.ends if end < size),
            bos=bos if bos is not None and bos < size else None,
            eos=eos if eos is not None and eos < size else None,
            wants_bos=bool(leading),
            chat_template=source.chat_template,
            trained_context=trained_context,
            tool_template=source.tool_template,
            recommended=source.recommended,
            suppressed=source.suppressed,
        )

    def _tokenize(self, text: str, place: Place) -> Sequence[int]:
        return list(self._plain[place].encode(text).ids)


def _plain_tokenizer(source: TokenizerFiles, place: Place) -> HfTokenizer:
    """A copy without added tokens, which adds a leading space only if text at `place` gets one."""

    def without_space(step: Json) -> Json:
        if step["type"] == "Metaspace":
            scheme = step.get("prepend_scheme", "always")
            if place is Place.AFTER_TEXT or (place is Place.AFTER_TOKEN and scheme == "first"):
                return step | {"prepend_scheme": "never"}
        if step["type"] == "ByteLevel" and place is Place.AFTER_TEXT:
            return step | {"add_prefix_space": False}
        return step

    normalizers = pipeline_steps(source.spec.get("normalizer"), "normalizers")
    if place is Place.AFTER_TEXT:
        normalizers = [step for step in normalizers if step["type"] != "Prepend"]
    pre_tokenizers = pipeline_steps(source.spec.get("pre_tokenizer"), "pretokenizers")
    spec = {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": list(map(without_space, pre_tokenizers)),
        },
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    plain = HfTokenizer.from_str(json.dumps(spec))
    plain.model = source.tokenizer.model  # Shared, not copied.
    return plain


def _byte_reader(source: TokenizerFiles) -> Callable[[str], bytes]:
    """A function from a vocabulary entry to its bytes, which may be a partial UTF-8 character."""
    steps = pipeline_steps(source.spec.get("decoder"), "decoders")
    steps += pipeline_steps(source.spec.get("pre_tokenizer"), "pretokenizers")
    if any(step["type"] == "ByteLevel" for step in steps):
        # Byte-level BPE writes printable bytes as themselves, and the others as U+0100 onwards.
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        hidden = [byte for byte in range(256) if byte not in printable]
        table = {256 + n: byte for n, byte in enumerate(hidden)}
        return lambda text: text.translate(table).encode("latin-1", errors="ignore")
    decoder = source.tokenizer.decoder

    def to_bytes(text: str) -> bytes:
        if byte := _BYTE_TOKEN.fullmatch(text):
            return bytes.fromhex(byte[1])
        # Decode after a dummy token, because decoders drop the first token's leading space.
        return (decoder.decode(["a", text])[1:] if decoder else text).encode()

    return to_bytes
