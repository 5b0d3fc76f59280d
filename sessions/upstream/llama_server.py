"""The upstream API of llama.cpp's llama-server."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import Any

from llguidance.gbnf_to_lark import is_lark_syntax

from sessions.engine.base import Request, TokenLogprob
from sessions.engine.constraints.grammar import is_lenient
from sessions.params.sampling import SamplingParams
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
# JSON Schema keywords that llguidance enforces and llama-server silently ignores.
_IGNORED_KEYWORDS = ("multipleOf", "patternProperties", "minProperties", "maxProperties")
_INTEGER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_FORMATS = ("date", "time", "date-time", "uuid")
_MAX_PIECE_BYTES = 64


class LlamaServer:
    """The `UpstreamApi` for llama-server's native /completion endpoint."""

    name = "llama-server"
    path = "/completion"
    caches_branches = False
    may_defer_constraints = False
    max_top_logprobs = 1000

    def __init__(self, connection: UpstreamConnection, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.context = int(connection.call("/props")["default_generation_settings"]["n_ctx"])
        self._adapter_ids: dict[str, int] = {}
        for adapter in connection.call("/lora-adapters"):
            name = PureWindowsPath(adapter["path"]).stem  # This takes either kind of slash.
            if name in self._adapter_ids:
                name = f"{name}-{adapter['id']}"
            self._adapter_ids[name] = adapter["id"]
        self.adapters = frozenset(self._adapter_ids)

    def tokenize(self, connection: UpstreamConnection, text: str) -> list[int]:
        return list(connection.call("/tokenize", {"content": text, "add_special": False})["tokens"])

    def body(self, request: Request, index: int) -> Json:
        """Stop strings are not sent: the server would hold back text that `read` needs."""
        params = request.params
        seed = base.seed_of(request, index)
        samplers = params.samplers_in_use()
        unsupported = {name: name in samplers for name in ("tfs_z", "top_a")}
        scores_prompt = params.echo and params.logprobs is not None
        base.reject_unsupported(
            self.name, params, regex=params.regex, echo=scores_prompt, **unsupported
        )

        def window(count: int) -> int:
            """Our 0 and -1 mean the whole context. Some builds refuse -1."""
            return count if 0 < count < self.context else self.context

        body = {name: getattr(params, name) for name in _SAME_NAME} | {
            "prompt": list(request.prompt),
            "n_predict": params.max_length,
            "samplers": samplers,
            "top_k": min(params.top_k, len(self._tokenizer)),
            "typical_p": params.typical,
            "repeat_penalty": params.repetition_penalty,
            "repeat_last_n": window(params.repetition_range),
            "seed": -1 if seed is None else seed,
            "logit_bias": list(params.bias(self._tokenizer).items()),
            "n_probs": 0 if params.logprobs is None else max(params.logprobs, 1),
            "lora": [
                {"id": id, "scale": int(name == params.lora)}
                for name, id in self._adapter_ids.items()
            ],
            "response_fields": ["stop", "stop_type"],  # Or the last event repeats the prompt.
            **dict.fromkeys(("stream", "cache_prompt", "return_tokens", "return_progress"), True),
        }
        if "dry" in samplers:
            body |= {name: getattr(params, name) for name in _DRY}
            body["dry_penalty_last_n"] = window(params.dry_penalty_last_n)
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
            [token] = event["tokens"]
            left_out = event["tokens_predicted"] - count - 1
            count = event["tokens_predicted"]
            scores = [
                self._token_logprob(s, request) for s in event.get("completion_probabilities", ())
            ]
            if left_out:  # The server sends no event for a token that ends inside a character.
                *recovered, token = _recover_tokens(
                    event["content"], left_out, token, self._tokenizer
                )
                for each in recovered:
                    yield each, ()
            yield token, scores

    def _constraint(self, params: SamplingParams) -> Json:
        value = base.constraint_of(params)
        if params.constraint == "choices":
            return {"grammar": f"root ::= {' | '.join(map(_gbnf_literal, value))}"}
        if params.grammar and is_lark_syntax(value):  # Some builds would ignore it silently.
            raise base.unsupported(self.name, "grammar", "takes only GBNF")
        is_strict_schema = params.json_schema and not is_lenient(params.json_schema)
        if is_strict_schema and (keyword := next(_ignored_keywords(value), None)):
            raise base.unsupported(self.name, "json_schema", f"would skip {keyword}")
        if params.constraint == "json_schema":
            value = _without_key_patterns(value)
        return {params.constraint: value} if params.constraint else {}

    def _token_logprob(self, entry: Json, request: Request) -> TokenLogprob:
        def logprob(each: Json) -> float:
            if "logprob" in each:
                return float(each["logprob"])
            return math.log(each["prob"]) if each["prob"] else -math.inf

        alternatives = entry.get("top_logprobs") or entry["top_probs"]
        top = [(each["id"], logprob(each)) for each in alternatives]
        return base.token_logprob(entry["id"], logprob(entry), top, request.params, self._tokenizer)


def _gbnf_literal(text: str) -> str:
    return '"{}"'.format(re.sub(r'["\\\x00-\x1f]', lambda c: f"\\x{ord(c[0]):02x}", text))


def _without_key_patterns(schema: Any) -> Any:
    """llama-server skips `patternProperties`, so it must not forbid the keys that they allow."""
    if isinstance(schema, list):
        return [*map(_without_key_patterns, schema)]
    if not isinstance(schema, dict):
        return schema
    if "patternProperties" in schema and "type" in schema:
        return schema | {"additionalProperties": True}
    return {key: _without_key_patterns(value) for key, value in schema.items()}


def _ignored_keywords(schema: Any) -> Iterator[str]:
    """The keywords in a schema that llama-server would ignore."""
    if isinstance(schema, list):
        for member in schema:
            yield from _ignored_keywords(member)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
                yield from _ignored_keywords(list(value.values()))
            elif key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
                yield from _ignored_keywords(value)
            elif (
                key in _IGNORED_KEYWORDS
                or (key in _INTEGER_BOUNDS and "integer" not in schema.get("type", ""))
                or (key == "format" and value not in _FORMATS)
            ):
                yield f"its {key}"


def _recover_tokens(text: str, left_out: int, last: int, tokenizer: Tokenizer) -> list[int]:
    """Split `text` into `left_out` tokens that each end inside a character, followed by `last`."""
    data = text.encode()
    ids = _non_ascii_pieces(tokenizer)
    end = len(data) - len(tokenizer.pieces[last])
    splits: dict[int, list[int]] = {0: []}  # Candidate splits, by the byte offset they reach.
    for _ in range(left_out):
        splits = {
            to: [*tokens, ids[data[at:to]]]
            for at, tokens in splits.items()
            for to in range(at + 1, min(at + _MAX_PIECE_BYTES, len(data)))
            if data[to] & 0xC0 == 0x80 and data[at:to] in ids
        }
    if end in splits and data[end:] == tokenizer.pieces[last]:
        return [*splits[end], last]
    # The bytes were invalid UTF-8 and arrived as U+FFFD. Drop them, as the local engine does.
    return list(tokenizer.encode_plain(text.replace("\ufffd", ""))) or [last]


@lru_cache(maxsize=2)
def _non_ascii_pieces(tokenizer: Tokenizer) -> dict[bytes, int]:
    return {piece: token for token, piece in enumerate(tokenizer.pieces) if not piece.isascii()}
