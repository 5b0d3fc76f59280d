"""Compiling a request's constraint or stop pattern into a grammar that is safe to run."""

import json
import signal
import subprocess
import sys
import threading
import time
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from sessions.engine.constraints import compile_worker
from sessions.errors import Busy, InvalidRequest
from sessions.sampling_params import SamplingParams

_COMPILE_PROCESSES = threading.Semaphore(2)
_COMPILE_ATTEMPTS = 2
# These signals mean that the grammar is at fault: the CPU timer, a stack overflow or a crash.
# Any other signal, such as the OOM killer's, came from outside, so the worker is run again.
_GRAMMAR_SIGNALS = {signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL}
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
    """The grammar of the request's constraint, if any. It is compiled once, in a child process.

    A lenient schema that fails to compile is tried again with fewer and fewer keywords.
    """
    if not (field := params.constraint):
        return None
    value = json.dumps(getattr(params, field))
    if not (field == "json_schema" and is_lenient(params.json_schema)):
        return _grammar(field, value)
    attempts: list[compile_worker.Skip] = ["nothing", "unenforceable"]
    if '"minProperties"' in value:  # It can compile and still be wrong: see `_without_keywords`.
        attempts.remove("nothing")
    for skip in attempts:
        grammar, problem = _compile(field, value, skip)
        if not problem:
            return grammar
    return _grammar(field, value, "costly")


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
    match = _grammar("stop_regex", json.dumps(pattern))
    ending = _grammar("stop_regex", json.dumps(f"(?s:.*)(?:{pattern})"))
    if new_matcher(byte_tokenizer(), match, "stop_regex").is_accepting():
        raise _unusable("stop_regex", "it matches the empty text")
    return match, ending


@lru_cache(maxsize=1)
def byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


def new_matcher(tokenizer: LLTokenizer, grammar: str, field: str) -> LLMatcher:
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


def _grammar(field: str, value: str, skip: compile_worker.Skip = "nothing") -> str:
    grammar, problem = _compile(field, value, skip)
    if problem:
        raise _unusable(field, problem)
    return grammar


@lru_cache(maxsize=256)
def _compile(field: str, value: str, skip: compile_worker.Skip) -> tuple[str, str]:
    """Compile the JSON text `value`. Returns the grammar, and an error message or ""."""
    command = [sys.executable, "-P", compile_worker.__file__]
    worker_input = f'["{field}", {value}, "{skip}"]'.encode()
    for _ in range(_COMPILE_ATTEMPTS):
        with _COMPILE_PROCESSES:
            result = subprocess.run(command, input=worker_input, capture_output=True)
        has_panicked = result.returncode == 0 and not result.stdout
        if has_panicked or -result.returncode in _GRAMMAR_SIGNALS:
            return "", "it is too large or too deeply nested to compile quickly. Simplify it"
        if result.returncode >= 0:
            result.check_returncode()
            grammar, problem = json.loads(result.stdout)
            return grammar, problem
    # Raise instead of returning an error message, which lru_cache would remember.
    raise Busy(f"The process that compiles {field} was killed. Send the request again.")
