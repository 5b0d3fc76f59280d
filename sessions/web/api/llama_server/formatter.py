"""The reply to /completion, in llama-server's format."""

import codecs
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from sessions.engine.base import Delta, Finished, TokenLogprob
from sessions.records import Reply
from sessions.reply.plan import Plan
from sessions.web.api.llama_server.bodies import CompletionBody
from sessions.web.http.framing import Event
from sessions.web.http.json_writer import LazyList
from sessions.web.http.streaming import Formatter, JsonBody

_STOP_TYPES = {"eos": "eos", "stop": "word", "length": "limit", "cancelled": "none"}


class CompletionFormatter(Formatter):
    """Writes a /completion reply, whole or as stream events."""

    def __init__(self, body: CompletionBody) -> None:
        self._body = body
        self._tokens_sent: Counter[int] = Counter()
        """The number of tokens streamed so far, by completion index."""

    def start(self, plan: Plan) -> None:
        self._prompt = plan.prompts[0].tokens
        self._tokenizer = plan.profile.info.tokenizer
        self._context = plan.profile.info.context

    def whole(self, reply: Reply) -> JsonBody:
        results: list[Mapping[str, object]] = []
        for each in reply.completions:
            logprobs = each.logprobs
            if stop_tokens := self._tokenizer.encode_plain(each.stop_text or ""):
                logprobs = logprobs[: -len(stop_tokens)]
            results.append(
                self._final_event(reply, each)
                | {"content": each.text, "tokens": each.ids if self._body.return_tokens else []}
                | self._probabilities(logprobs)
            )
        return results if reply.others else results[0]

    def delta(self, delta: Delta) -> Iterable[Event]:
        self._tokens_sent[delta.index] += len(delta.ids)
        event = {
            "index": delta.index,
            "content": delta.text,
            "tokens": delta.ids,
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": self._tokens_sent[delta.index],
            "tokens_evaluated": len(self._prompt),
        }
        return [event | self._probabilities(delta.logprobs)]

    def last(self, reply: Reply) -> Iterator[Event]:
        for each in reply.completions:
            sent = self._tokens_sent[each.index]
            if unsent := each.ids[sent:]:  # The end token, or the tokens of a stop string.
                yield from self.delta(Delta("", each.index, unsent, each.logprobs[sent:]))
            yield self._final_event(reply, each)

    def _final_event(self, reply: Reply, finished: Finished) -> dict[str, object]:
        context_used = len(self._prompt) + finished.tokens
        return {
            "index": finished.index,
            "content": "",
            "tokens": [],
            "id_slot": -1,
            "stop": True,
            "model": reply.model,
            "tokens_predicted": finished.tokens,
            "tokens_evaluated": len(self._prompt),
            "generation_settings": self._body.generation_settings(),
            "prompt": self._tokenizer.decode(self._prompt),
            "has_new_line": "\n" in finished.text,
            "truncated": finished.reason == "length" and context_used >= self._context,
            "stop_type": _STOP_TYPES[finished.reason],
            "stopping_word": finished.stop_text or "",
            "tokens_cached": context_used - 1,
            "timings": _timings(finished, len(self._prompt)),
        }

    def _probabilities(self, logprobs: Sequence[TokenLogprob]) -> dict[str, object]:
        entries = LazyList(logprobs, self._position_entry)
        return {"completion_probabilities": entries} if entries else {}

    def _position_entry(self, token: TokenLogprob) -> dict[str, object]:
        name = "top_probs" if self._body.post_sampling_probs else "top_logprobs"
        top = [self._token_entry(*each) for each in token.top]
        return self._token_entry(token.id, token.logprob or 0.0) | {name: top}

    def _token_entry(self, id: int, logprob: float) -> dict[str, object]:
        piece = b"" if id in self._tokenizer.control else self._tokenizer.pieces[id]
        text, _ = codecs.utf_8_decode(piece, "replace", False)  # Omits an incomplete character.
        entry: dict[str, object] = {"id": id, "token": text, "bytes": list(piece)}
        if self._body.post_sampling_probs:
            return entry | {"prob": math.exp(logprob)}
        return entry | {"logprob": logprob}


def _timings(finished: Finished, prompt_tokens: int) -> dict[str, float]:
    prefill_seconds = min(finished.first_text_seconds or math.inf, finished.seconds)
    timings: dict[str, float] = {"cache_n": finished.cached_tokens}
    for phase, count, seconds in (
        ("prompt", prompt_tokens - finished.cached_tokens, prefill_seconds),
        ("predicted", finished.tokens, finished.seconds - prefill_seconds),
    ):
        timings |= {
            f"{phase}_n": count,
            f"{phase}_ms": round(1000 * seconds, 3),
            f"{phase}_per_token_ms": round(1000 * seconds / count, 3) if count else 0.0,
            f"{phase}_per_second": round(count / seconds, 3) if seconds else 0.0,
        }
    return timings
