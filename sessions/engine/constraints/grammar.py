"""Compiling a request's constraint or stop pattern into a grammar that is safe to run."""

import json
import time
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from sessions.engine.constraints.compile_queues import TOO_COSTLY, Compiled, compile_in_worker
from sessions.engine.constraints.compile_worker import Skip
from sessions.errors import InvalidRequest
from sessions.params.sampling import SamplingParams

MAX_COMPILE_SECONDS = 3
"""The CPU time for all tools of a request, or for the copies of a grammar in its completions."""

_MAX_PROBLEM_LENGTH = 400

# A matcher may take _SECONDS_PER_USE of CPU time for each token, on average. Its request fails once
# it is _MAX_OVERRUN_SECONDS behind that pace.
_SECONDS_PER_USE = 0.05
_MAX_OVERRUN_SECONDS = 0.5


class MatcherGuard:
    """A context manager for calls to llguidance matchers. It raises if they fail or are too slow.

    Matchers run on the engine thread, so a slow one would stall every other stream.
    """

    def __init__(self, field: str, *matchers: LLMatcher) -> None:
        self._field = field
        self._matchers = matchers
        self._entered_at = 0.0
        self._overrun = 0.0

    def __enter__(self) -> None:
        self._entered_at = time.thread_time()

    def __exit__(self, *_: object) -> None:
        for matcher in self._matchers:
            _check(matcher, self._field)
        spent = time.thread_time() - self._entered_at
        self._overrun = max(self._overrun + spent - _SECONDS_PER_USE, 0)
        if self._overrun > _MAX_OVERRUN_SECONDS:
            raise _unusable(self._field, "it takes too long to follow. Simplify it")


def constraint_grammar(params: SamplingParams) -> str | None:
    """The grammar of the request's constraint, if any. It is compiled once, in a worker process."""
    if not (field := params.constraint):
        return None
    return compiled(field, getattr(params, field), params.n).grammar


def compiled(field: str, value: Any, completions: int = 1) -> Compiled:
    """The result of the compile check for a request's field, or `InvalidRequest`."""
    result = _compile(field, json.dumps(value), field == "json_schema" and is_lenient(value))
    if result.problem:
        raise _unusable(field, result.problem)
    if result.seconds * completions > MAX_COMPILE_SECONDS:  # Each builds its own matcher.
        problem = f"compiling it for {completions} completions takes over {MAX_COMPILE_SECONDS} s"
        raise _unusable(field, f"{problem}. Simplify it, or lower n")
    return result


def is_lenient(schema: Any) -> bool:
    """Whether the schema asks that keywords which cannot be enforced are skipped, not refused."""
    options = schema.get("x-guidance")
    return isinstance(options, dict) and bool(options.get("lenient"))


def enforced_schema(params: SamplingParams) -> Any:
    """The request's JSON schema, without the keywords that failed to compile if it is lenient."""
    if not is_lenient(params.json_schema):
        return params.json_schema
    return json.loads(constraint_grammar(params) or "")["grammars"][0]["json_schema"]


def stop_grammars(params: SamplingParams) -> tuple[str, str] | None:
    """Two grammars for `stop_regex`: one for a match, and one for any text that ends in a match."""
    if not params.stop_regex:
        return None
    pattern = "|".join(f"(?:{each})" for each in params.stop_regex)
    match = compiled("stop_regex", pattern, params.n).grammar
    ending = compiled("stop_regex", f"(?s:.*)(?:{pattern})", params.n).grammar
    if new_matcher(byte_tokenizer(), match, "stop_regex").is_accepting():
        raise _unusable("stop_regex", "it matches the empty text")
    return match, ending


@lru_cache(maxsize=1)
def byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


def new_matcher(tokenizer: LLTokenizer, grammar: str, field: str) -> LLMatcher:
    # Not a cached matcher's `deep_copy`: copies share a lexer, whose states only ever add up.
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    _check(matcher, field)
    return matcher


def _check(matcher: LLMatcher, field: str) -> None:
    if matcher.is_error():
        raise _unusable(field, matcher.get_error())


def _unusable(field: str, problem: str) -> InvalidRequest:
    problem = problem.replace("NoExtensionBias", "no text can satisfy it")
    problem = " ".join(problem.replace("<non-verbose/>", "").split())[:_MAX_PROBLEM_LENGTH]
    return InvalidRequest.about(field, f"cannot be used: {problem.rstrip('.')}.")


@lru_cache(maxsize=512)
def _compile(field: str, value: str, lenient: bool) -> Compiled:
    """A lenient schema that fails to compile is tried again with fewer and fewer keywords."""
    attempts: list[Skip] = ["nothing", "unenforceable", "costly"] if lenient else ["nothing"]
    if lenient and '"minProperties"' in value:  # It can compile and still be wrong.
        attempts.remove("nothing")
    result = compile_in_worker(field, value, attempts[0])
    for skip in attempts[1:]:
        # Finding the unenforceable keywords compiles each one, so it cannot be any quicker.
        if result.problem and (skip, result.problem) != ("unenforceable", TOO_COSTLY):
            result = compile_in_worker(field, value, skip, spent=result.seconds)
    return result
