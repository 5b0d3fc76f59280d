"""Log probabilities in OpenAI's two shapes: a table for text, and a list for messages."""

import codecs
from collections.abc import Sequence
from itertools import accumulate

from sessions.conversation.prompt.context_window import Prompt
from sessions.conversation.records import Json
from sessions.engine.base import Finished, TokenLogprob, TopLogprob
from sessions.tokenizer import Tokenizer


class TextLogprobs:
    """One completion's tokens, in as many parts as they come in."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, *, echo: bool) -> None:
        self._pieces = tokenizer.pieces
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # Below 0 by what the tokens have before the text: BOS, or an added space.
        self._offset = len(prompt.text) - echo * len(tokenizer.decode(prompt.tokens))
        self.count = 0

    def extend(self, logprobs: Sequence[TokenLogprob]) -> Json:
        """Offsets count characters from the prompt's start."""
        self.count += len(logprobs)
        offsets = []
        for each in logprobs:
            offsets.append(max(self._offset, 0))
            self._offset += len(self._decoder.decode(self._pieces[each["id"]]))
        return {
            "tokens": [_token_text(self._pieces[each["id"]]) for each in logprobs],
            "token_logprobs": [each["logprob"] for each in logprobs],
            "top_logprobs": [*map(self._top, logprobs)],
            "text_offset": offsets,
        }

    def _top(self, logprobs: TokenLogprob) -> Json | None:
        if logprobs["logprob"] is None:
            return None
        top: dict[str, float | None] = {}
        for each in (*logprobs["top"], logprobs):  # Of two tokens with one text, the likelier counts.
            top.setdefault(_token_text(self._pieces[each["id"]]), each["logprob"])
        return top


def message_logprobs(logprobs: Sequence[TokenLogprob], tokenizer: Tokenizer) -> list[Json]:
    def entry(each: TokenLogprob | TopLogprob) -> dict[str, object]:
        piece = tokenizer.pieces[each["id"]]
        return {"token": _token_text(piece), "bytes": list(piece), "logprob": each["logprob"]}

    return [entry(each) | {"top_logprobs": [*map(entry, each["top"])]} for each in logprobs]


def content_logprobs(finished: Finished, tokenizer: Tokenizer) -> Sequence[TokenLogprob]:
    """Without the end token, and the tokens that have nothing but a stop."""
    logprobs = [each for each in finished.logprobs if each["id"] not in tokenizer.end_tokens]
    pieces = [tokenizer.pieces[each["id"]] for each in logprobs]
    stop = b"".join(pieces).rfind((finished.stop_text or "").encode())
    starts = accumulate(map(len, pieces), initial=0)
    return [each for each, at in zip(logprobs, starts, strict=False) if not 0 <= stop <= at]


def _token_text(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
