"""Logprobs in OpenAI's two formats: parallel lists for text, and one list for messages."""

import codecs
from collections.abc import Sequence
from itertools import accumulate

from sessions.conversation.prompt.context_window import Prompt
from sessions.conversation.records import Json
from sessions.engine.base import Finished, TokenLogprob, TopLogprob
from sessions.tokenizer import Tokenizer


class TextLogprobs:
    """Formats one text completion's logprobs, keeping the text offset across stream chunks."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, *, echo: bool) -> None:
        self._pieces = tokenizer.pieces
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = len(prompt.text)
        if echo:
            # This is negative if the tokens start with BOS or a space that the text lacks.
            self._offset -= len(tokenizer.decode(prompt.tokens))
        self.count = 0
        """The number of tokens formatted so far."""

    def extend(self, logprobs: Sequence[TokenLogprob]) -> Json:
        """Format the next tokens. Offsets count characters from the start of the prompt."""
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

    def _top(self, token: TokenLogprob) -> Json | None:
        if token["logprob"] is None:
            return None
        top: dict[str, float | None] = {}
        for each in (*token["top"], token):  # If two tokens have the same text, keep the likelier.
            top.setdefault(_token_text(self._pieces[each["id"]]), each["logprob"])
        return top


def message_logprobs(logprobs: Sequence[TokenLogprob], tokenizer: Tokenizer) -> list[Json]:
    """The format of chat completions and responses."""

    def entry(each: TokenLogprob | TopLogprob) -> dict[str, object]:
        piece = tokenizer.pieces[each["id"]]
        return {"token": _token_text(piece), "bytes": list(piece), "logprob": each["logprob"]}

    return [entry(each) | {"top_logprobs": [*map(entry, each["top"])]} for each in logprobs]


def content_logprobs(finished: Finished, tokenizer: Tokenizer) -> Sequence[TokenLogprob]:
    """The reply's logprobs, without end tokens and tokens that start within the stop string."""
    logprobs = [each for each in finished.logprobs if each["id"] not in tokenizer.end_tokens]
    pieces = [tokenizer.pieces[each["id"]] for each in logprobs]
    stop_offset = b"".join(pieces).rfind((finished.stop_text or "").encode())
    if stop_offset < 0:
        return logprobs
    starts = accumulate(map(len, pieces), initial=0)
    return [each for each, start in zip(logprobs, starts, strict=False) if start < stop_offset]


def _token_text(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
