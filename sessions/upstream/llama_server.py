"""llama-server as the upstream."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import Any

from llguidance.gbnf_to_lark import is_lark_syntax

from sessions.engine.base import Request, TokenLogprob
from sessions.sampling_params import SamplingParams
from sessions.tokenizer import Tokenizer
from sessions.upstream import base
from sessions.upstream.base import Report, Sampled
from sessions.upstream.http import Json, UpstreamConnection

_SAME_NAME = (
    *("temperature", "top_p", "min_p", "top_n_sigma", "dynatemp_range", "dynatemp_exponent"),
    *("presence_penalty", "frequency_penalty", "xtc_probability", "xtc_threshold"),
    *("mirostat", "mirostat_tau", "mirostat_eta", "ignore_eos", "post_sampling_probs"),
)
_DRY = ("dry_multiplier", "dry_base", "dry_allowed_length", "dry_sequence_breakers")
# What llguidance enforces, and llama-server would skip without a word.
_SKIPPED_KEYWORDS = ("multipleOf", "patternProperties", "minProperties", "maxProperties")
_INTEGER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_FORMATS = ("date", "time", "date-time", "uuid")
_LONGEST_PIECE = 64


class LlamaServer:
    name, path, keeps_branches = "llama-server", "/completion", False

    def __init__(self, link: UpstreamConnection, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.context = int(link.call("/props")["default_generation_settings"]["n_ctx"])
        self._ids: dict[str, int] = {}
        for adapter in link.call("/lora-adapters"):
            name = PureWindowsPath(adapter["path"]).stem  # This takes either kind of slash.
            self._ids[f"{name}-{adapter['id']}" if name in self._ids else name] = adapter["id"]
        self.adapters = frozenset(self._ids)

    def tokenize(self, link: UpstreamConnection, text: str) -> list[int]:
        return list(link.call("/tokenize", {"content": text, "add_special": False})["tokens"])

    def body(self, request: Request, index: int) -> Json:
        """Without the stops: it would hold back the text from which `read` mends characters."""
        params, seed = request.params, base.seed_of(request, index)
        samplers = params.samplers_in_use()
        lacking = {name: name in samplers for name in ("tfs_z", "top_a")}
        scores_prompt = params.echo and params.logprobs is not None
        base.refuse(self.name, params, regex=params.regex, echo=scores_prompt, **lacking)

        def last(count: int) -> int:
            return count if 0 < count < self.context else self.context

        banned = dict.fromkeys(self._tokenizer.end_tokens if params.ignore_eos else (), False)
        body = {name: getattr(params, name) for name in _SAME_NAME} | {
            "prompt": list(request.prompt),
            "n_predict": params.max_length,
            "samplers": samplers,
            "top_k": min(params.top_k, len(self._tokenizer)),
            "typical_p": params.typical,
            "repeat_penalty": params.repetition_penalty,
            "repeat_last_n": last(params.repetition_range),
            "seed": -1 if seed is None else seed,
            "logit_bias": list((dict(params.logit_bias) | banned).items()),
            "n_probs": 0 if params.logprobs is None else max(params.logprobs, 1),
            "lora": [
                {"id": id, "scale": int(name == params.lora)} for name, id in self._ids.items()
            ],
            "response_fields": ["stop", "stop_type"],  # Or the last event repeats the prompt.
            **dict.fromkeys(("stream", "cache_prompt", "return_tokens", "return_progress"), True),
        }
        if "dry" in samplers:
            body |= {name: getattr(params, name) for name in _DRY}
            body["dry_penalty_last_n"] = last(params.dry_penalty_last_n)
        return body | self._constraint(params)

    def read(self, events: Iterator[Json], request: Request, report: Report) -> Iterator[Sampled]:
        count = 0
        for event in events:
            if event["stop"]:
                report.reason = "length" if event["stop_type"] == "limit" else "eos"
                return
            if progress := event.get("prompt_progress"):
                report.cached_tokens = progress["cache"]
                continue
            (token,), before, count = event["tokens"], count, event["tokens_predicted"]
            scores = [self._scored(s, request) for s in event.get("completion_probabilities", ())]
            # It sends no event for a token that ends inside a character.
            if left_out := count - before - 1:
                *mended, token = _mend(event["content"], left_out, token, self._tokenizer)
                yield from ((each, ()) for each in mended)
            yield token, scores

    def _constraint(self, params: SamplingParams) -> Json:
        value = base.constraint_of(params)
        if params.constraint == "choices":
            return {"grammar": f"root ::= {' | '.join(map(_literal, value))}"}
        if params.grammar and is_lark_syntax(value):  # Some builds go on without the grammar.
            raise base.unsupported(self.name, "grammar", "takes only GBNF")
        if params.json_schema and not params.json_schema.get("x-guidance", {}).get("lenient"):
            for keyword in _skipped(value):
                raise base.unsupported(self.name, "json_schema", f"would skip {keyword}")
        return {params.constraint: value} if params.constraint else {}

    def _scored(self, entry: Json, request: Request) -> TokenLogprob:
        def logprob(each: Json) -> float:
            if "logprob" in each:
                return float(each["logprob"])
            return math.log(each["prob"]) if each["prob"] else -math.inf

        rivals = ((r["id"], logprob(r)) for r in entry.get("top_logprobs") or entry["top_probs"])
        params = request.params
        return base.scored(entry["id"], logprob(entry), rivals, params, self._tokenizer)


def _literal(text: str) -> str:
    return '"{}"'.format(re.sub(r'["\\\x00-\x1f]', lambda c: f"\\x{ord(c[0]):02x}", text))


def _skipped(schema: Any) -> Iterator[str]:
    if isinstance(schema, list):
        for member in schema:
            yield from _skipped(member)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
                yield from _skipped(list(value.values()))
            elif key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
                yield from _skipped(value)
            elif (
                key in _SKIPPED_KEYWORDS
                or (key in _INTEGER_BOUNDS and "integer" not in schema.get("type", ""))
                or (key == "format" and value not in _FORMATS)
            ):
                yield f"its {key}"


def _mend(text: str, left_out: int, last: int, tokenizer: Tokenizer) -> list[int]:
    """The tokens of `text`: so many that each end inside a character, and then `last`."""
    data, ids = text.encode(), _partial_pieces(tokenizer)
    end = len(data) - len(tokenizer.pieces[last])
    ways: dict[int, list[int]] = {0: []}  # By where they have got to.
    for _ in range(left_out):
        ways = {
            to: [*tokens, ids[data[at:to]]]
            for at, tokens in ways.items()
            for to in range(at + 1, min(at + _LONGEST_PIECE, len(data)))
            if data[to] & 0xC0 == 0x80 and data[at:to] in ids
        }
    if end in ways and data[end:] == tokenizer.pieces[last]:
        return [*ways[end], last]
    # The bytes were no character, and arrive as U+FFFD. The text drops them, as the engine's does.
    return list(tokenizer.encode_plain(text.replace("\ufffd", ""))) or [last]


@lru_cache(maxsize=2)
def _partial_pieces(tokenizer: Tokenizer) -> dict[bytes, int]:
    return {piece: token for token, piece in enumerate(tokenizer.pieces) if not piece.isascii()}
