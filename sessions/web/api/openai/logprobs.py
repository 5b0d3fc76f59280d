"""Log probabilities in OpenAI's two shapes: a table for text, and a list for messages."""

import codecs
from collections.abc import Sequence
from itertools import accumulate

from sessions.conversation.prompt.context_window import Prompt
from sessions.conversation.records import Json
from sessions.engine.base import Finished, TokenLogprob, TopLogprob
from sessions.tokenizer import Tokenizer


class Table:
    """One completion's tokens, in as many parts as they come in."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, *, echo: bool) -> None:
        self._pieces = tokenizer.pieces
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # Below 0 by what the tokens have before the text: BOS, or an added space.
        self._offset = len(prompt.text) - echo * len(tokenizer.decode(prompt.tokens))
        self.count = 0

    def extend(self, scored: Sequence[TokenLogprob]) -> Json:
        """Offsets count characters from the prompt's start."""
        self.count += len(scored)
        offsets = []
        for each in scored:
            offsets.append(max(self._offset, 0))
            self._offset += len(self._decoder.decode(self._pieces[each["id"]]))
        return {
            "tokens": [_name(self._pieces[each["id"]]) for each in scored],
            "token_logprobs": [each["logprob"] for each in scored],
            "top_logprobs": [*map(self._top, scored)],
            "text_offset": offsets,
        }

    def _top(self, scored: TokenLogprob) -> Json | None:
        if scored["logprob"] is None:
            return None
        top: dict[str, float | None] = {}
        for each in (*scored["top"], scored):  # Of two tokens with one text, the likelier counts.
            top.setdefault(_name(self._pieces[each["id"]]), each["logprob"])
        return top


def listed(scored: Sequence[TokenLogprob], tokenizer: Tokenizer) -> list[Json]:
    def entry(each: TokenLogprob | TopLogprob) -> dict[str, object]:
        piece = tokenizer.pieces[each["id"]]
        return {"token": _name(piece), "bytes": list(piece), "logprob": each["logprob"]}

    return [entry(each) | {"top_logprobs": [*map(entry, each["top"])]} for each in scored]


def before_ending(finished: Finished, tokenizer: Tokenizer) -> Sequence[TokenLogprob]:
    """Without the end token, and the tokens that have nothing but a stop."""
    scored = [each for each in finished.logprobs if each["id"] not in tokenizer.end_tokens]
    pieces = [tokenizer.pieces[each["id"]] for each in scored]
    stop = b"".join(pieces).rfind((finished.stop_text or "").encode())
    starts = accumulate(map(len, pieces), initial=0)
    return [each for each, at in zip(scored, starts, strict=False) if not 0 <= stop <= at]


def _name(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
