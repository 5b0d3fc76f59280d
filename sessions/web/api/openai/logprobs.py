"""Logprobs in OpenAI's two formats: parallel lists for text, and one list for messages."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from sessions.engine.base import Finished, TokenLogprob
from sessions.prompt.context_window import Prompt
from sessions.records import Json
from sessions.store.stored_reply import logprobs_from_json, logprobs_to_json
from sessions.tokenizer import Tokenizer
from sessions.web.http.json_writer import LazyList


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
            self._offset += len(self._decoder.decode(self._pieces[each.id]))
        return {
            "tokens": LazyList(logprobs, lambda each: _token_text(self._pieces[each.id])),
            "token_logprobs": LazyList(logprobs, lambda each: each.logprob),
            "top_logprobs": LazyList(logprobs, self._top),
            "text_offset": offsets,
        }

    def _top(self, token: TokenLogprob) -> Json | None:
        if token.logprob is None:
            return None
        top: dict[str, float] = {}
        for id, logprob in (*token.top, (token.id, token.logprob)):
            # If two tokens have the same text, keep the likelier.
            top.setdefault(_token_text(self._pieces[id]), logprob)
        return top


def message_logprobs(
    logprobs: Sequence[TokenLogprob], tokenizer: Tokenizer
) -> LazyList[TokenLogprob]:
    """The format of chat completions and responses."""
    return LazyList(logprobs, partial(_message_entry, tokenizer.pieces.__getitem__))


def pack_message_logprobs(logprobs: Sequence[TokenLogprob], tokenizer: Tokenizer) -> Json:
    """The form for storage. This API gives a token's bytes, so those are kept, as Latin-1."""

    def text_of(id: int) -> str:
        return tokenizer.pieces[id].decode("latin-1")

    return logprobs_to_json([replace(each, text_of=text_of) for each in logprobs])


def unpack_message_logprobs(packed: Json) -> LazyList[TokenLogprob]:
    def entry(token: TokenLogprob) -> Json:
        return _message_entry(lambda id: token.text_of(id).encode("latin-1"), token)

    return LazyList(logprobs_from_json(packed), entry)


def _message_entry(piece_of: Callable[[int], bytes], token: TokenLogprob) -> Json:
    def entry(id: int, logprob: float | None) -> dict[str, object]:
        piece = piece_of(id)
        return {"token": _token_text(piece), "bytes": list(piece), "logprob": logprob}

    return entry(token.id, token.logprob) | {"top_logprobs": [entry(*each) for each in token.top]}


def content_logprobs(finished: Finished, tokenizer: Tokenizer) -> Sequence[TokenLogprob]:
    """The reply's logprobs, without end tokens and tokens that start within the stop string."""
    logprobs = [each for each in finished.logprobs if each.id not in tokenizer.end_tokens]
    pieces = [tokenizer.pieces[each.id] for each in logprobs]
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
